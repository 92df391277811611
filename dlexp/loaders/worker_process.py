"""Start, wait for and end the worker processes that dlexp runs without a DataLoader."""

import gc
import multiprocessing
import os
import pickle
import signal
import socket
import struct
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
from dlexp.loaders.shared import socket_of
from dlexp.loaders.starting import (
    CannotStart,
    children_allowed,
    default_method,
    packed,
    script_hidden,
    start_method,
)
from dlexp.loaders.workers import death, follow_the_trainer, portable, shortage
from dlexp.runtime.patience import wait_for

_GRACE_S = 1.5  # added to the timeout, so that a worker can first name what has stalled
_START_UP_S = 600  # the limit on a spawned worker's imports, which report no progress
_LONGEST_TRANSFER_S = 10**9
_BEFORE_CHILDREN_ARE_JOINED = 10  # a priority among multiprocessing's exit handlers


def forks() -> bool:
    """Return whether a worker that starts now is forked, which takes only milliseconds."""
    return (start_method("auto") or default_method()) == "fork"


def start_workers(
    serve: Callable[..., None], work: Work, arguments: list[tuple[Any, ...]]
) -> list["WorkerProcess"]:
    """Start one process for each entry of `arguments`, and return their handles.

    Args:
        serve: Each process calls `serve(connection, work, *entry)`, which answers requests.
        work: What the processes load. It is pickled unless they are forked.
        arguments: The further arguments of each process.

    Raises:
        CannotStart: The system refused a new process, or the work did not reach it.
    """
    method = start_method("auto") or default_method()
    parcel = None if method == "fork" else packed(replace(work, by_value=False), work)
    workers: list[WorkerProcess] = []
    try:
        for own in arguments:
            try:
                workers.append(WorkerProcess(method, serve, work, own))
            except OSError as error:
                raise CannotStart(f"the system refused a process: {describe(error)}") from None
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
    """Kill the workers and empty the list. A fork of their parent only empties the list."""
    own = [worker for worker in workers if worker.parent == os.getpid()]
    workers.clear()
    for worker in own:
        worker.process.kill()
    for worker in own:
        worker.collect()


class WorkerProcess:
    """The trainer's handle on one worker. None of its methods can block for ever."""

    def __init__(
        self, method: str, serve: Callable[..., None], work: Work, arguments: tuple[Any, ...]
    ) -> None:
        context: Any = multiprocessing.get_context(method)
        self.connection, theirs = context.Pipe()
        self.parent = os.getpid()
        self.forked = method == "fork"
        self.unanswered = 0
        self._work = work
        # A worker that freezes in the middle of a message would otherwise block the trainer.
        self._limit(socket.SO_RCVTIMEO, work.stall_timeout_s + _GRACE_S)
        self._limit(socket.SO_SNDTIMEO, max(work.stall_timeout_s, _START_UP_S))
        handled = [number for number in signal.Signals if callable(signal.getsignal(number))]
        given = (theirs, serve, work if self.forked else None, arguments, handled)
        # The worker is not a daemon, so that the user's code may start processes of its own.
        self.process = context.Process(target=_main, args=given, name="dlexp-worker")
        with theirs, children_allowed(), nullcontext() if self.forked else script_hidden():
            self.process.start()
        self._kill_at_exit = Finalize(
            None, self.process.kill, exitpriority=_BEFORE_CHILDREN_ARE_JOINED
        )

    def _limit(self, option: int, seconds: float) -> None:
        """Set a timeout of the socket. The kernel starts it anew after a suspension."""
        timeval = struct.pack("ll", round(min(seconds, _LONGEST_TRANSFER_S)), 0)
        with socket_of(self.connection) as channel:
            channel.setsockopt(socket.SOL_SOCKET, option, timeval)

    def send(self, request: Any) -> None:
        """Send a request, which the worker answers in its turn."""
        try:
            self.connection.send(request)
        except OSError as error:
            raise self._explained(error) from None
        self.unanswered += 1

    def wait(self, what: str, limit_s: float = 0, given_up: Callable[[], bool] = bool) -> None:
        """Return once an answer has come, or `given_up()` is true.

        Args:
            what: Names the awaited work in a `StallError`.
            limit_s: Replaces `stall_timeout_s`, if it is longer.
            given_up: Lets another thread end the wait.
        """

        def ready(seconds: float) -> bool:
            if self.connection.poll(seconds) or given_up():
                return True
            # A process that the worker has started may hold its end of the connection open.
            if not self.process.is_alive() and not self.connection.poll():
                raise death(self.process.exitcode)
            return False

        limit_s = max(limit_s, self._work.stall_timeout_s)
        if not wait_for(ready, limit_s + _GRACE_S, self._work.pulse):
            raise StallError.after(limit_s, what)

    def receive(self, read: Callable[[], Any] | None = None) -> Any:
        """Return the answer that `wait` saw, or raise it if it is an error.

        `read` takes the answer off the connection, in place of `Connection.recv`.
        """
        self.unanswered -= 1
        try:
            answer = (read or self.connection.recv)()
        except (EOFError, OSError) as error:
            raise self._explained(error) from None
        if isinstance(answer, DlexpError):
            raise answer
        return answer

    def _explained(self, error: Exception) -> DlexpError:
        if isinstance(error, BlockingIOError):  # the socket's timeout has passed
            return StallError.after(self._work.stall_timeout_s, "a process of the loader")
        self.process.join(2)
        return death(self.process.exitcode)

    def collect(self) -> None:
        """Release what is left of a worker that has been killed."""
        self.process.join(2)  # a worker that is stuck in the kernel dies when it gets out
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
    try:
        if work is None:
            work = _receive_work(connection)
        follow_the_trainer(work.scratch)
        work.pulse.join()
        serve(connection, work, *arguments)
    except Exception as error:
        with suppress(EOFError, OSError):  # the trainer is gone
            while True:  # the worker stays, so that the trainer sees this error and not a death
                connection.send(as_answer(error))
                connection.recv()
    os._exit(1)  # threads of the user's code must not keep the process alive


def _receive_work(connection: Connection) -> Work:
    parcel = connection.recv()
    try:
        work: Work = pickle.loads(parcel)
    except Exception as error:
        raise CannotStart(f"a new process cannot load it: {describe(error)}") from None
    connection.send(None)
    return work


def _leave_signals_to_the_trainer(handled: list[signal.Signals]) -> None:
    """Ignore the signals for which the trainer has a handler.

    A scheduler sends its warning to every process of a job. The trainer still needs batches until
    it has saved a checkpoint, and its handler must not run in a worker.
    """
    signal.set_wakeup_fd(-1)
    for number in handled:
        signal.signal(number, signal.SIG_DFL if number == signal.SIGCHLD else _ignore)


def _ignore(number: int, frame: object) -> None:
    """Do nothing. Unlike SIG_IGN, programs that the user's code starts do not inherit this."""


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
