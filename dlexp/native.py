"""Machine instructions that numba has no words for."""

from typing import Any

import numba
from llvmlite import ir
from numba.core import cgutils
from numba.extending import intrinsic

compiled = numba.njit(nogil=True, cache=True, error_model="numpy")
LINE = 64
_BYTES, _I32 = ir.IntType(8).as_pointer(), ir.IntType(32)


@intrinsic
def prefetch(_: Any, address: Any) -> Any:
    """Start loading a cache line. Any address is safe."""

    def generate(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        kind = ir.FunctionType(ir.VoidType(), [_BYTES, _I32, _I32, _I32])
        function = cgutils.get_or_insert_function(builder.module, kind, "llvm.prefetch.p0")
        builder.call(function, [builder.inttoptr(args[0], _BYTES), _I32(0), _I32(2), _I32(1)])
        return context.get_dummy_value()

    return numba.void(numba.int64), generate


@intrinsic
def copy_bytes(_: Any, target: Any, source: Any, size: Any) -> Any:
    def generate(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        to, start = (builder.inttoptr(address, _BYTES) for address in args[:2])
        cgutils.raw_memcpy(builder, to, start, args[2], 1)
        return context.get_dummy_value()

    return numba.void(numba.int64, numba.int64, numba.int64), generate


@intrinsic
def stream_line(_: Any, target: Any, source: Any) -> Any:
    """Copy to an aligned line without reading it first. `fence` must follow the last."""

    def generate(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        line = ir.VectorType(ir.IntType(64), LINE // 8)
        to, start = (builder.inttoptr(address, line.as_pointer()) for address in args)
        store = builder.store(builder.load(start, align=1, typ=line), to, align=LINE)
        store.set_metadata("nontemporal", builder.module.add_metadata([_I32(1)]))
        return context.get_dummy_value()

    return numba.void(numba.int64, numba.int64), generate


@intrinsic
def fence(_: Any) -> Any:
    def generate(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        builder.fence("seq_cst")
        return context.get_dummy_value()

    return numba.void(), generate
