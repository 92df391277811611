"""What the loaders with worker processes share: a worker's set-up, and the causes of its end."""

import multiprocessing
import os
import signal
import sys
import threading
import traceback
import weakref
from collections.abc import Iterator
from contextlib import contextmanager
from queue import Empty
from typing import Any

from torch.utils.data._utils import signal_handling

from dlexp.errors import DlexpError
from dlexp.runtime import process_state
from dlexp.runtime.patience import Pulse, wait_for

_LONGEST_SOCKET_FOLDER = 80
_LOOK_S = 0.5
OUT_OF_SHARED_MEMORY = (
    "The loader's workers ran out of shared memory. Lower loader.workers, loader.prefetch or "
    "loader.batch_size, or enlarge /dev/shm (Docker: --shm-size)."
)
_OUT_OF_FILES = (
    "This process ran out of open files. Each tensor from a worker process holds one for as long "
    "as it is kept: keep a .clone() of it, or raise `ulimit -n`."
)


def follow_the_trainer(scratch: str | None) -> None:
    """Call this first in a worker process, so that a killed trainer leaves nothing of it behind."""
    # The thread pool of Hugging Face's tokenizers hangs in a fork, and a worker has only one core.
    os.environ["TOKENIZERS_PARALLELISM"] = "false"
    if scratch:  # multiprocessing would make a folder for its sockets, and has no public setting
        process: Any = multiprocessing.current_process()
        process._config["tempdir"] = _short_name(scratch)
    threading.Thread(target=_end_with, args=(os.getppid(),), daemon=True).start()


def _short_name(folder: str) -> str:
    """A name for the folder that leaves room in a socket's path, however long TMPDIR is."""
    if len(os.fsencode(folder)) <= _LONGEST_SOCKET_FOLDER:
        return folder
    if sys.platform == "linux":
        return f"/proc/{os.getpid()}/fd/{os.open(folder, os.O_RDONLY)}"
    return "/tmp"


def _end_with(parent_id: int) -> None:
    """The trainer's pipe closes late if a fork of it lives on, and then our parent changes."""
    trainer = multiprocessing.parent_process()
    assert trainer is not None
    while trainer.is_alive() and os.getppid() == parent_id:
        trainer.join(1)
    os._exit(1)


def portable(error: DlexpError) -> DlexpError:
    """Return the error with its cause's traceback as a note: pickling keeps only notes."""
    if error.__cause__:
        error.add_note("".join(traceback.format_exception(error.__cause__)))
    return error


def shortage(error: BaseException) -> DlexpError | None:
    """What the machine lacked, if that is why a batch could not be handed over."""
    text = f"{error} {error.__cause__ or ''}"
    if "shared memory" in text or "No space left on device" in text:
        return DlexpError(OUT_OF_SHARED_MEMORY)
    if "Too many open files" in text or "received 0 items of ancdata" in text:
        return DlexpError(_OUT_OF_FILES)
    return None


@contextmanager
def starting_a_dataloader() -> Iterator[None]:
    """Around making one and its iterator. The SIGCHLD handler that torch then sets is borrowed."""
    before = signal.getsignal(signal.SIGCHLD)
    # A result carries its own warning about more workers than CPUs.
    with process_state.ignoring("This DataLoader will create", "torch"):
        yield
    theirs = signal.getsignal(signal.SIGCHLD)

    def give_back() -> None:
        in_main = threading.current_thread() is threading.main_thread()
        if in_main and signal.getsignal(signal.SIGCHLD) is theirs:
            signal.signal(signal.SIGCHLD, before)
            signal_handling._SIGCHLD_handler_set = False  # so the next DataLoader sets it again

    if theirs is not before and before is not None:
        process_state.undo_later(give_back)


def notice_deaths(iterator: Any, pulse: Pulse | None = None) -> Any:
    """Make a DataLoader's iterator look at its workers while it waits, and return it.

    Outside the main thread it has no SIGCHLD handler, and would look only after its timeout. That
    timeout now also starts anew with each beat of `pulse`, and leaves out suspended time.
    """
    if not getattr(iterator, "_workers", ()):
        return iterator
    wait, same = type(iterator)._try_get_data, weakref.proxy(iterator)

    def in_short_waits(timeout: float = _LOOK_S) -> Any:
        found = [(False, None)]

        def arrives(seconds: float) -> bool:
            found[0] = wait(same, seconds)
            return found[0][0]

        try:
            wait_for(arrives, timeout, pulse)
        except RuntimeError as error:
            numbers = [-w.exitcode for w in same._workers if (w.exitcode or 0) < 0]
            if numbers and isinstance(error.__cause__, Empty):
                name = signal.Signals(numbers[0]).name
                raise DlexpError(f"A worker died: it was killed by {name}.") from None
            raise
        return found.pop()

    iterator._try_get_data = in_short_waits
    return iterator


def kill_workers(iterator: Any) -> None:
    """Of a DataLoader, which would wait five seconds for each that is stuck."""
    if not (workers := getattr(iterator, "_workers", ())):
        return
    if iterator._worker_pids_set:  # or torch's handler would raise in the trainer's code
        signal_handling._remove_worker_pids(id(iterator))  # type: ignore[attr-defined]
        iterator._worker_pids_set = False
    for worker in workers:
        worker.kill()
    # Setting the real one would wait for a lock that a killed worker may have held.
    iterator._workers_done_event = threading.Event()


def end_dataloader(iterator: Any) -> None:
    """Stop its workers, for which DataLoader has no public way short of garbage collection."""
    if workers := getattr(iterator, "_workers", ()):
        iterator._shutdown_workers()
        for worker in workers:
            worker.kill()  # its SIGTERM cannot end one that is frozen
            worker.join(1)
