"""Follows the model that a running engine has loaded, on its workers and in its scheduler."""
