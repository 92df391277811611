"""A worker process of dlexp's own: how it starts, how it is waited for, and how it ends."""

import gc
import multiprocessing
import os
import pickle
import signal
import sys
from collections.abc import Callable
from contextlib import nullcontext, suppress
from dataclasses import replace
from multiprocessing.connection import Connection
from multiprocessing.util import Finalize
from typing import Any

import torch

from dlexp.contracts import Work
from dlexp.errors import DlexpError, StallError, describe
from dlexp.loaders.starting import default_method, script_hidden, start_method
from dlexp.loaders.workers import OUT_OF_SHARED_MEMORY, follow_the_trainer, portable, shortage
from dlexp.runtime import by_value, forking
from dlexp.runtime.patience import wait_for

_GRACE_S = 1.5  # past the timeout, at which a worker itself names what stalled
_START_UP_S = 600  # for a spawned worker's imports, which show no progress
_BEFORE_CHILDREN_ARE_JOINED = 10  # as a priority of multiprocessing's exit handlers


class CannotStart(DlexpError):
    """The work cannot go to another process. The message is a clause that says why."""


def forks() -> bool:
    """Return whether a worker that starts now is forked, which takes milliseconds."""
    return (start_method("auto") or default_method()) == "fork"


def packed(content: Any, work: Work) -> bytes:
    """Return a pickle of the work or its source for a spawned worker, or raise `CannotStart`."""
    try:
        return by_value.dumps(content, work.script_names)
    except Exception as error:
        why = f"{forking.hazard()} has run here" if forking.hazard() else "workers are spawned"
        raise CannotStart(f"{why}, so it must be pickled, which fails: {describe(error)}") from None


def start_workers(
    serve: Callable[..., None], work: Work, arguments: list[tuple[Any, ...]]
) -> list["WorkerProcess"]:
    """Start a process for each entry of `arguments`, to run `serve(connection, work, *entry)`.

    Raise `CannotStart` if this process may have no children, or the work does not reach them.
    """
    if multiprocessing.current_process().daemon:
        raise CannotStart("this is a daemonic process, which may have no children")
    method = start_method("auto") or default_method()
    parcel = None if method == "fork" else packed(replace(work, by_value=False), work)
    workers: list[WorkerProcess] = []
    try:
        for own in arguments:
            workers.append(WorkerProcess(method, serve, work, own))
        if parcel:
            for worker in workers:
                worker.send(parcel)
            for worker in workers:
                worker.wait("a process of the loader to start", _START_UP_S)
                worker.receive()
    except BaseException:
        end_workers(workers)
        raise
    return workers


def end_workers(workers: list["WorkerProcess"]) -> None:
    """Kill the workers and empty the list. In a fork of their parent, this leaves them alone."""
    own = [worker for worker in workers if worker.parent == os.getpid()]
    workers.clear()
    for worker in own:
        worker.process.kill()
    for worker in own:
        worker.collect()


class WorkerProcess:
    """The trainer's handle on one worker, which answers each request with one message."""

    def __init__(
        self, method: str, serve: Callable[..., None], work: Work, arguments: tuple[Any, ...]
    ) -> None:
        context: Any = multiprocessing.get_context(method)
        self.connection, theirs = context.Pipe()
        self.parent = os.getpid()
        self.forked = method == "fork"
        self.unanswered = 0
        self._work = work
        handled = [number for number in signal.Signals if callable(signal.getsignal(number))]
        given = (theirs, serve, work if self.forked else None, arguments, handled)
        # It is no daemon, so that the user's code may start processes of its own.
        self.process = context.Process(target=_main, args=given, name="dlexp-worker")
        with theirs, nullcontext() if self.forked else script_hidden():
            self.process.start()
        self._kill_at_exit = Finalize(
            None, self.process.kill, exitpriority=_BEFORE_CHILDREN_ARE_JOINED
        )

    def send(self, request: Any) -> None:
        try:
            self.connection.send(request)
        except OSError:
            raise self._death() from None
        self.unanswered += 1

    def wait(self, what: str, limit_s: float = 0, given_up: Callable[[], bool] = bool) -> None:
        """Return once an answer has come or `given_up()` is true. A stall names `what`."""

        def ready(seconds: float) -> bool:
            if self.connection.poll(seconds) or given_up():
                return True
            # A process that the worker has started may hold its end of the connection open.
            if not self.process.is_alive() and not self.connection.poll():
                raise self._death()
            return False

        limit_s = max(limit_s, self._work.stall_timeout_s)
        if not wait_for(ready, limit_s + _GRACE_S, self._work.pulse):
            raise StallError.after(limit_s, what)

    def receive(self, read: Callable[[], Any] | None = None) -> Any:
        """Return the answer that `wait` saw, taken with `read` if given. An error is raised."""
        self.unanswered -= 1
        try:
            answer = (read or self.connection.recv)()
        except (EOFError, OSError, RuntimeError) as error:
            if lacking := shortage(error):
                raise lacking from None
            if isinstance(error, RuntimeError):
                raise
            raise self._death() from None
        if isinstance(answer, DlexpError):
            raise answer
        return answer

    def _death(self) -> DlexpError:
        self.process.join(2)
        # Writing to a page for which /dev/shm has no room is a bus error.
        if self.process.exitcode == -signal.SIGBUS:
            return DlexpError(f"A worker died. {OUT_OF_SHARED_MEMORY}")
        return DlexpError(f"A worker died, with exit code {self.process.exitcode}.")

    def collect(self) -> None:
        """Release what is left of a worker that has been killed."""
        self.process.join(2)  # one that is stuck in the kernel dies when it gets out
        self._kill_at_exit.cancel()
        self.connection.close()


def _main(
    connection: Connection,
    serve: Callable[..., None],
    work: Work | None,
    arguments: tuple[Any, ...],
    handled: list[signal.Signals],
) -> None:
    gc.freeze()  # collecting the trainer's objects would copy their pages and run their finalizers
    _leave_signals_to_the_trainer(handled)
    torch.set_num_threads(1)
    with suppress(EOFError, ConnectionError):  # the trainer is gone
        if work is None:
            parcel = connection.recv()
            try:
                work = pickle.loads(parcel)
            except Exception as error:
                connection.send(CannotStart(f"a new process cannot load it: {describe(error)}"))
                return
            connection.send(None)
        follow_the_trainer(work.scratch)
        work.pulse.join()
        serve(connection, work, *arguments)
    os._exit(0)  # threads of the user's code must not keep it alive


def _leave_signals_to_the_trainer(handled: list[signal.Signals]) -> None:
    """A scheduler signals the whole job. The trainer then needs batches until it has saved."""
    signal.set_wakeup_fd(-1)
    for number in handled:
        signal.signal(number, signal.SIG_DFL if number == signal.SIGCHLD else _ignore)


def _ignore(number: int, frame: object) -> None:
    """Unlike SIG_IGN, this is not inherited by the programs that the user's code starts."""


def flush_output() -> None:
    """Write out what the user's code has printed, since a worker ends by being killed."""
    for stream in (sys.stdout, sys.stderr):
        with suppress(AttributeError, OSError, ValueError):
            stream.flush()


def as_answer(error: BaseException) -> DlexpError:
    """Return an error in a form that can be sent, with its traceback as a note."""
    if isinstance(error, DlexpError):
        return portable(error)
    failure = shortage(error) or DlexpError(describe(error))
    failure.__cause__ = error
    return portable(failure)
