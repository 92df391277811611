"""Whether this machine can compile the kernels."""

from functools import cache

from dlexp.errors import describe


@cache
def why_no_kernels() -> str:
    """Compile the kernels. Return the cause if this machine cannot, and else nothing."""
    try:
        from dlexp.imaging.running import compile_kernels

        compile_kernels()
    except Exception as error:
        return describe(error).splitlines()[0]
    return ""
