"""SIMD vectors of integers for numba intrinsics, for loops that LLVM does not vectorise itself."""

from collections.abc import Sequence
from typing import Any

from llvmlite import ir


class Lanes:
    """A SIMD vector of integers at compile time. Its methods emit LLVM instructions."""

    def __init__(self, builder: Any, value: Any) -> None:
        self.builder, self.value = builder, value

    @classmethod
    def load(cls, builder: Any, address: Any, bits: int, count: int) -> "Lanes":
        """Load `count` integers of `bits` bits each from an address, which need not be aligned."""
        kind = ir.VectorType(ir.IntType(bits), count)
        pointer = builder.inttoptr(address, kind.as_pointer())
        return cls(builder, builder.load(pointer, align=1, typ=kind))

    @classmethod
    def repeat(cls, builder: Any, number: Any, count: int) -> "Lanes":
        """Return the same number in each of `count` lanes."""
        empty = ir.VectorType(number.type, count)(None)
        first = cls(builder, builder.insert_element(empty, number, ir.IntType(32)(0)))
        return first.pick(first, [0] * count)

    def cast(self, how: str, bits: int) -> "Lanes":
        """Change the width of each lane. `how` names the LLVM cast: `sext`, `zext` or `trunc`."""
        kind = ir.VectorType(ir.IntType(bits), self.value.type.count)
        return Lanes(self.builder, getattr(self.builder, how)(self.value, kind))

    def _with(self, name: str, other: "Lanes | int") -> "Lanes":
        value = other.value if isinstance(other, Lanes) else self.value.type(other)
        return Lanes(self.builder, getattr(self.builder, name)(self.value, value))

    def __add__(self, other: "Lanes | int") -> "Lanes":
        return self._with("add", other)

    def __sub__(self, other: "Lanes | int") -> "Lanes":
        return self._with("sub", other)

    def __mul__(self, other: "Lanes | int") -> "Lanes":
        return self._with("mul", other)

    def __rshift__(self, bits: "Lanes | int") -> "Lanes":
        return self._with("ashr", bits)

    def pick(self, other: "Lanes", lanes: Sequence[int]) -> "Lanes":
        """Select lanes by index from this vector followed by `other`."""
        mask = ir.VectorType(ir.IntType(32), len(lanes))(list(lanes))
        return Lanes(self.builder, self.builder.shuffle_vector(self.value, other.value, mask))

    def clamped(self, low: int, high: int, bits: int) -> "Lanes":
        """Clip each lane to the range from `low` to `high`, and narrow it to `bits` bits."""
        builder, value = self.builder, self.value
        for beyond, bound in (("<", value.type(low)), (">", value.type(high))):
            value = builder.select(builder.icmp_signed(beyond, value, bound), bound, value)
        return Lanes(builder, value).cast("trunc", bits)

    def pair_sums(self, first: int, second: int) -> "Lanes":
        """Return `first * a + second * b` for each pair of int16 lanes (`pmaddwd` on x86)."""
        wide, count = self.cast("sext", 32), self.value.type.count
        terms = wide * Lanes(self.builder, wide.value.type([first, second] * (count // 2)))
        return terms.pick(terms, range(0, count, 2)) + terms.pick(terms, range(1, count, 2))

    def store(self, address: Any) -> None:
        self.builder.store(
            self.value, self.builder.inttoptr(address, self.value.type.as_pointer()), 1
        )
