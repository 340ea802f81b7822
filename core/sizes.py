"""Size arithmetic. Triton's own versions of these cost microseconds per call on the host."""


def ceil_div(a: int, b: int) -> int:
    return -(-a // b)


def power_of_two_from(n: int) -> int:
    return 1 << max(n - 1, 0).bit_length()
