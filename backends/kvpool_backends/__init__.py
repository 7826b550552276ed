"""The stores and devices that come with kvpool. The core finds each by its entry point, and imports none."""
