"""Errors whose message is meant for the user, and is shown without a traceback."""

import errno
import os
import shutil
import sysconfig
from collections.abc import Iterator
from contextlib import contextmanager
from importlib.util import find_spec

_NO_ROOM = (errno.ENOSPC, errno.EDQUOT, errno.EFBIG)
_ELSEWHERE = "Free some space, or set hydra.run.dir (hydra.sweep.dir for a sweep)."


class DlexpError(Exception):
    """A run cannot go on. The message names the cause and, where there is one, the remedy."""


class UsageError(DlexpError):
    """The command or its config is wrong. Exit status 2."""


class IncompatibleOptions(UsageError):
    """Options that are each valid do not go together. A sweep skips such a job."""


class SampleError(DlexpError):
    """One sample is missing or unreadable. The only kind that `on_error=skip` passes over."""


class Unsupported(SampleError):
    """A sample may well be intact, but it is over a limit or in a form that dlexp does not read.

    `on_error=skip` passes over it too. No message advises that, because good data would be lost.
    """


class BadFiles(UsageError, SampleError):
    """Files that cannot be indexed. Under `on_error=skip`, the data is listed without them."""

    def __init__(self, reasons: dict[str, str]) -> None:
        super().__init__(reasons)
        self.reasons = reasons
        """A sentence for each key."""

    def __str__(self) -> str:
        first, *others = self.reasons.values()
        return f"{first} {len(others):,} more file(s) are bad." if others else first


class UnsupportedFiles(BadFiles, Unsupported):
    """Files that cannot be indexed and may well be intact, so no message advises skipping them."""


class StallError(DlexpError):
    """Nothing arrived within `stall_timeout_s`."""

    @classmethod
    def after(cls, seconds: float, waiting_for: str) -> "StallError":
        return cls(
            f"No progress for {seconds:.3g} s while waiting for {waiting_for}. "
            "If it is only slow, raise stall_timeout_s."
        )

    @classmethod
    def starting(cls, seconds: float, waiting_for: str) -> "StallError":
        return cls(
            f"Start-up was still waiting for {waiting_for} after {seconds:.3g} s. "
            "If it is only slow, raise startup_timeout_s."
        )


class Overdue(BaseException):
    """Interrupts a call that has waited too long. No `except Exception` may take it for a fault."""

    waiting_for = ""
    """Set on the way out by whoever knows."""


class CannotWrite(DlexpError):
    """A disk is full, or a folder is read-only."""


@contextmanager
def writing(place: object, remedy: str = _ELSEWHERE) -> Iterator[None]:
    """Turn the system's refusal to write into a sentence with the remedy."""
    try:
        yield
    except OSError as error:
        cause = error.strerror or "the disk seems to be full"  # NumPy's gives only byte counts
        raise CannotWrite(f"Cannot write {place}: {cause}. {remedy}") from None


def is_full_disk(error: BaseException) -> bool:
    return isinstance(error, OSError) and error.errno in _NO_ROOM


_KINDS = {"impossible": IncompatibleOptions, "usage": UsageError, "run": DlexpError}


def kind_of(error: BaseException) -> str:
    """What of its class must survive the way to another process or node."""
    return next((name for name, kind in _KINDS.items() if isinstance(error, kind)), "run")


def of_kind(kind: str, message: str) -> DlexpError:
    return _KINDS[kind](message)


def require(extra: str, *modules: str) -> None:
    """Refuse an option whose extra is not installed, without importing anything."""
    if absent := next((name for name in modules if find_spec(name) is None), None):
        raise UsageError(
            f"{absent} is not installed. In a checkout, run `make setup`. Elsewhere, "
            f"run: pip install 'dlexp[{extra}]'"
        )


def require_c_compiler(what: str) -> None:
    """Triton builds a launcher for each kernel, when that first runs."""
    compiler = os.environ.get("CC") or shutil.which("gcc") or shutil.which("clang")
    if not (compiler and os.path.exists(os.path.join(sysconfig.get_path("include"), "Python.h"))):
        raise UsageError(
            f"{what} runs Triton, which needs a C compiler and Python's headers. Install them "
            "(Debian: gcc, libc6-dev and python3-dev), or set CC."
        )


def require_quiver(option: str, instead: str) -> None:
    if find_spec("quiver") is None:
        raise UsageError(
            f"{option} needs torch-quiver. `make peers` builds it for the CPU; for a GPU it needs "
            f"a CUDA toolkit before 13. Or use {instead}."
        )


def describe(error: BaseException) -> str:
    """Our errors speak for themselves; any other needs its type to make sense."""
    if isinstance(error, DlexpError):
        return str(error)
    if is_full_disk(error):
        return f"{error}. Free some space there, or point TMPDIR or DLEXP_CACHE_DIR elsewhere."
    if isinstance(error, ModuleNotFoundError):
        return f"{error}. Install the package that provides it."
    return f"{type(error).__name__}: {error}"
