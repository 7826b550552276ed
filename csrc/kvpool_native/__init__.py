"""The compiled modules. They are not in `kvpool`, since a checkout in the working directory hides that."""
