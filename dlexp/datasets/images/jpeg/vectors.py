"""The inverse DCT and the colour conversion, in libjpeg's fixed-point arithmetic, on vectors."""

from collections.abc import Sequence
from typing import Any

import numba
from llvmlite import ir
from numba.extending import intrinsic

PIXELS = 16
"""That `to_rgb` converts at once."""
ORDER = (0, 4, 2, 6, 1, 3, 5, 7)
"""Frequencies whose terms are added first lie side by side."""
# The weights of frequencies 1, 3, 5 and 7: cosines times 2**13.5, as Loeffler's steps round them.
_ODD = (
    (11363, 9633, 6437, 2260),
    (9633, -2259, -11362, -6436),
    (6437, -11362, 2261, 9633),
    (2260, -6436, 9633, -11363),
)


def place(row: int, column: int) -> int:
    """Return where a coefficient lies in a block: rows and columns in `ORDER`, rows paired."""
    pair, second = divmod(ORDER.index(row), 2)
    return 16 * pair + 2 * ORDER.index(column) + second


class _Lanes:
    """Several integers, whose operators emit LLVM's instructions."""

    def __init__(self, builder: Any, value: Any) -> None:
        self.builder, self.value = builder, value

    @classmethod
    def load(cls, builder: Any, address: Any, bits: int, count: int) -> "_Lanes":
        kind = ir.VectorType(ir.IntType(bits), count)
        pointer = builder.inttoptr(address, kind.as_pointer())
        return cls(builder, builder.load(pointer, align=1, typ=kind))

    def cast(self, how: str, bits: int) -> "_Lanes":
        kind = ir.VectorType(ir.IntType(bits), self.value.type.count)
        return _Lanes(self.builder, getattr(self.builder, how)(self.value, kind))

    def _with(self, name: str, other: "_Lanes | int") -> "_Lanes":
        value = other.value if isinstance(other, _Lanes) else self.value.type(other)
        return _Lanes(self.builder, getattr(self.builder, name)(self.value, value))

    def __add__(self, other: "_Lanes | int") -> "_Lanes":
        return self._with("add", other)

    def __sub__(self, other: "_Lanes | int") -> "_Lanes":
        return self._with("sub", other)

    def __mul__(self, other: "_Lanes | int") -> "_Lanes":
        return self._with("mul", other)

    def __rshift__(self, bits: int) -> "_Lanes":
        return self._with("ashr", bits)

    def pick(self, other: "_Lanes", lanes: Sequence[int]) -> "_Lanes":
        mask = ir.VectorType(ir.IntType(32), len(lanes))(list(lanes))
        return _Lanes(self.builder, self.builder.shuffle_vector(self.value, other.value, mask))

    def clamped(self, low: int, high: int, bits: int) -> "_Lanes":
        builder, value = self.builder, self.value
        for beyond, bound in (("<", value.type(low)), (">", value.type(high))):
            value = builder.select(builder.icmp_signed(beyond, value, bound), bound, value)
        return _Lanes(builder, value).cast("trunc", bits)

    def pair_sums(self, first: int, second: int) -> "_Lanes":
        """Of int16 in pairs, each weighted. This is one instruction on x86."""
        wide, count = self.cast("sext", 32), self.value.type.count
        terms = wide * _Lanes(self.builder, wide.value.type([first, second] * (count // 2)))
        return terms.pick(terms, range(0, count, 2)) + terms.pick(terms, range(1, count, 2))

    def store(self, address: Any) -> None:
        self.builder.store(
            self.value, self.builder.inttoptr(address, self.value.type.as_pointer()), 1
        )


def _inverse(pairs: Sequence[_Lanes], offset: int, shift: int) -> _Lanes:
    """Eight transforms side by side, from the pairs of `ORDER`, to 8 x 8 int16."""
    plus, minus = (pairs[0].pair_sums(8192, sign * 8192) + offset for sign in (1, -1))
    outer, inner = pairs[1].pair_sums(10703, 4433), pairs[1].pair_sums(4433, -10704)
    even = [plus + outer, minus + inner, minus - inner, plus - outer]
    odd = [pairs[2].pair_sums(*row[:2]) + pairs[3].pair_sums(*row[2:]) for row in _ODD]
    both = list(zip(even, odd, strict=True))
    rows = [*((e + o) >> shift for e, o in both), *((e - o) >> shift for e, o in both[::-1])]
    for count in (16, 32, 64):
        rows = [a.pick(b, range(count)) for a, b in zip(rows[::2], rows[1::2], strict=True)]
    return rows[0].clamped(-32768, 32767, 16)


@intrinsic
def inverse_dct(_: Any, block: Any, quantiser: Any, target: Any, stride: Any) -> Any:
    """Dequantise a block, and write its inverse DCT (T.81 A.3.3) as 8 rows of 8 bytes.

    `block` and `quantiser` are addresses of 64 int16, laid out by `place`. It clears the block.
    It returns False for numbers that no picture gives, where libjpeg would overflow differently.
    """

    def generate(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        block, quantiser, target, stride = args
        scaled = _Lanes.load(builder, block, 16, 64) * _Lanes.load(builder, quantiser, 16, 64)
        _Lanes(builder, scaled.value.type(None)).store(block)
        rows = _inverse(
            [scaled.pick(scaled, range(n, n + 16)) for n in range(0, 64, 16)], 1 << 10, 11
        )
        pairs = [[8 * (n // 2) + 2 * pair + n % 2 for n in range(16)] for pair in range(4)]
        columns = _inverse([rows.pick(rows, lanes) for lanes in pairs], (1 << 17) + (128 << 18), 18)
        pixels = columns.clamped(0, 255, 8)
        pixels = pixels.pick(pixels, [n % 8 * 8 + n // 8 for n in range(64)])
        words = builder.bitcast(pixels.value, ir.VectorType(stride.type, 8))
        for row in range(8):
            word = _Lanes(builder, builder.extract_element(words, stride.type(row)))
            word.store(builder.add(target, builder.mul(stride, stride.type(row))))
        signs = builder.or_((scaled + 16384).value, (rows + 16384).value)
        beyond = builder.bitcast(builder.icmp_signed("<", signs, signs.type(0)), stride.type)
        return builder.icmp_signed("==", beyond, stride.type(0))

    return numba.boolean(*[numba.int64] * 4), generate


@intrinsic
def to_rgb(_: Any, luma: Any, blue: Any, red: Any, target: Any) -> Any:
    """Convert `PIXELS` samples at three addresses to interleaved RGB at a fourth."""

    def generate(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        y, cb, cr = (
            _Lanes.load(builder, address, 8, PIXELS).cast("zext", 32) for address in args[:3]
        )
        cb, cr = cb - 128, cr - 128
        r, g, b = (
            (y + ((part + 32768) >> 16)).clamped(0, 255, 8)
            for part in (cr * 91881, cb * -22554 - cr * 46802, cb * 116130)
        )
        lanes = [n // 3 + PIXELS * (n % 3) for n in range(3 * PIXELS)]
        r.pick(g, range(2 * PIXELS)).pick(b.pick(b, range(2 * PIXELS)), lanes).store(args[3])
        return context.get_dummy_value()

    return numba.void(*[numba.int64] * 4), generate
