"""Integer arithmetic that rounds up."""


def cdiv(dividend: int, divisor: int) -> int:
    """Returns the quotient, rounded up."""
    return -(-dividend // divisor)


def round_up(value: int, multiple: int) -> int:
    return cdiv(value, multiple) * multiple
