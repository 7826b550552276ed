"""Compares JSON data with what the release gave, and lets it have more."""


def assert_contains(found, expected, path="the data"):
    """`expected` is data, in which a type stands for any of its values. A mapping may have further keys."""
    if isinstance(expected, dict):
        assert isinstance(found, dict), f"{path} is {found!r}, and should be a mapping"
        for key, value in expected.items():
            assert key in found, f"{path} has no {key}"
            assert_contains(found[key], value, f"{path}.{key}")
    elif isinstance(expected, list):
        assert len(found) == len(expected), f"{path} is {found!r}, and should have {len(expected)} items"
        for index, pair in enumerate(zip(found, expected, strict=True)):
            assert_contains(*pair, f"{path}[{index}]")
    elif isinstance(expected, type):
        assert isinstance(found, expected), f"{path} is {found!r}, and should be of type {expected.__name__}"
    else:
        assert found == expected, f"{path} is {found!r}, and should be {expected!r}"
