"""Walks an operator's arguments. torch's pytree does the same, and would double the time of a step."""


def replace_each(kind, change, value):
    """Returns `value` with `change(item)` for each instance of `kind` in its lists, tuples and dicts."""
    if isinstance(value, kind):
        return change(value)
    if type(value) is dict:
        return {name: replace_each(kind, change, item) for name, item in value.items()}
    if type(value) in (list, tuple):
        return type(value)([replace_each(kind, change, item) for item in value])
    return value


def leaves(value):
    if isinstance(value, dict):
        value = list(value.values())
    return [leaf for item in value for leaf in leaves(item)] if isinstance(value, list | tuple) else [value]
