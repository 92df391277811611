"""Set up the worker processes of any loader, watch them, and explain why one has ended."""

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

from dlexp.errors import OUT_OF_SHARED_MEMORY, DlexpError
from dlexp.loaders.open_files import unshare_positions
from dlexp.loaders.starting import children_allowed
from dlexp.runtime import process_state
from dlexp.runtime.lifeline import when_cut
from dlexp.runtime.patience import Pulse, wait_for

_LONGEST_SOCKET_FOLDER = 80
_LOOK_S = 0.5
_OUT_OF_FILES = (
    "This process ran out of open files. Each tensor from a worker process holds one for as long "
    "as it is kept: keep a .clone() of it, or raise `ulimit -n`."
)


def follow_the_trainer(scratch: str | None) -> None:
    """Set up a new worker process, so that it shares no file position and ends with the trainer."""
    unshare_positions()
    # The thread pool of Hugging Face's tokenizers hangs in a fork, and a worker has only one core.
    os.environ["TOKENIZERS_PARALLELISM"] = "false"
    if scratch:  # multiprocessing would make a folder for its sockets, and has no public setting
        process: Any = multiprocessing.current_process()
        process._config["tempdir"] = _short_name(scratch)
    trainer = multiprocessing.parent_process()
    assert trainer is not None
    when_cut(trainer.sentinel, lambda: os._exit(1), parent=os.getppid())


def _short_name(folder: str) -> str:
    """Return a name for the folder that leaves room in a socket's path, however long TMPDIR is."""
    if len(os.fsencode(folder)) <= _LONGEST_SOCKET_FOLDER:
        return folder
    if sys.platform == "linux":
        return f"/proc/{os.getpid()}/fd/{os.open(folder, os.O_RDONLY)}"
    return "/tmp"


def portable(error: DlexpError) -> DlexpError:
    """Return the error with its cause's traceback as a note: pickling keeps only notes."""
    if error.__cause__:
        error.add_note("".join(traceback.format_exception(error.__cause__)))
    return error


def death(exit_code: int | None) -> DlexpError:
    """Return the error for a worker that has ended with multiprocessing's `exitcode`."""
    if exit_code is None or exit_code >= 0:
        return DlexpError(f"A worker died, with exit code {exit_code}.")
    name = next((known.name for known in signal.Signals if known == -exit_code), str(-exit_code))
    cause = " The system does that when memory runs out." if name == "SIGKILL" else ""
    return DlexpError(f"A worker died: it was killed by {name}.{cause}")


def shortage(error: BaseException) -> DlexpError | None:
    """Return an error that says what the machine lacked, if that is why a hand-over failed."""
    text = f"{error} {error.__cause__ or ''}"
    if "shared memory" in text or "No space left on device" in text:
        return DlexpError(OUT_OF_SHARED_MEMORY)
    if "Too many open files" in text or "received 0 items of ancdata" in text:
        return DlexpError(_OUT_OF_FILES)
    return None


@contextmanager
def starting_a_dataloader() -> Iterator[None]:
    """Wrap the making of a DataLoader and its iterator.

    torch installs a SIGCHLD handler then. The program gets its own back when dlexp closes.
    """
    before = signal.getsignal(signal.SIGCHLD)
    # A result carries its own warning about more workers than CPUs.
    with process_state.ignoring("This DataLoader will create", "torch"), children_allowed():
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
    """Make a DataLoader's iterator check on its workers while it waits, and return it.

    Outside the main thread it has no SIGCHLD handler, and would check only after its timeout. This
    also makes that timeout start anew with each beat of `pulse`, and leave out suspended time.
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
            killed = [worker.exitcode for worker in same._workers if (worker.exitcode or 0) < 0]
            if killed and isinstance(error.__cause__, Empty):
                raise death(killed[0]) from None
            raise
        return found.pop()

    iterator._try_get_data = in_short_waits
    return iterator


def kill_workers(iterator: Any) -> None:
    """Kill a DataLoader's workers. It would itself wait five seconds for each that is stuck."""
    if not (workers := getattr(iterator, "_workers", ())):
        return
    if iterator._worker_pids_set:  # torch's handler would otherwise raise in the trainer's code
        signal_handling._remove_worker_pids(id(iterator))  # type: ignore[attr-defined]
        iterator._worker_pids_set = False
    for worker in workers:
        worker.kill()
    # Setting the real event would wait for a lock that a killed worker may have held.
    iterator._workers_done_event = threading.Event()


def end_dataloader(iterator: Any) -> None:
    """Stop a DataLoader's workers. It has no public way to do that, except garbage collection."""
    if workers := getattr(iterator, "_workers", ()):
        iterator._shutdown_workers()
        for worker in workers:
            worker.kill()  # DataLoader's SIGTERM cannot end a frozen worker
            worker.join(1)
