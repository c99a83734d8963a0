"""Fast integer division by a number that is fixed for the launch."""

from nbops.kernels.isa import Index, Struct, device_function, multiply_high


def ceil_div(dividend: int, divisor: int) -> int:
    return -(-dividend // divisor)


def round_up(size: int, multiple: int) -> int:
    return ceil_div(size, multiple) * multiple


class Divisor(Struct):
    """Granlund and Montgomery's round-up multiplier: exact for dividends below 2**31."""

    value: Index
    multiplier: Index
    shift: Index

    @classmethod
    def of(cls, value: int) -> "Divisor":
        shift = (value - 1).bit_length()
        return cls(value, 2**32 * (2**shift - value) // value + 1, shift)

    @device_function
    def divide(self, dividend: Index) -> tuple[Index, Index]:
        quotient = (multiply_high(dividend, self.multiplier) + dividend) >> self.shift
        return quotient, dividend - quotient * self.value
