"""Start fresh processes without spending seconds on importing torch in each.

Each process is forked from a server that has done the imports and nothing else. The fork server of
multiprocessing would run the user's script again.
"""

import gc
import importlib
import json
import os
import resource
import signal
import socket
import subprocess
import sys
import tempfile
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from multiprocessing import Pipe
from multiprocessing.connection import Connection, wait
from typing import NoReturn

from dlexp.errors import DlexpError

_BOOT = (
    "import json, sys; sys.path[:], *args = json.loads(sys.argv.pop()); "
    "from dlexp.processes.forkserver import serve; serve(*args)"
)
# Such variables are read when Python or a library loads, so other values need another server.
_READ_AT_LOAD = (
    *("OMP_", "GOMP_", "KMP_", "MKL_", "OPENBLAS_", "NPY_", "NUMPY_", "ATEN_", "TORCH", "PYTORCH"),
    *("CUDA", "LD_", "MALLOC_", "GLIBC_", "PYTHON", "LANG", "LC_"),
)
_AFTER_EXEC = (
    "import json, sys; sys.path[:], talk, lifeline = json.loads(sys.argv.pop()); "
    "from dlexp.processes.child import Connection, main; main(Connection(talk), lifeline)"
)
EXECS = sys.platform != "linux"
"""True if a child starts a new interpreter. Libraries on macOS, such as Metal, break in a fork."""
_MOST_SERVERS = 4
_TICK_S = 0.1
_servers: dict[object, tuple["subprocess.Popen[bytes]", socket.socket]] = {}
_users: list[None] = []


class Forked:
    """A process that leads its own session. Its parent is the server, which reports its exit."""

    def __init__(self, reports: Connection, server: int, check: Callable[[], None]) -> None:
        while not reports.poll(_TICK_S):
            check()
        try:
            self.pid: int = reports.recv()
        except EOFError:
            raise DlexpError("Python died while it imported torch. Try `import torch`.") from None
        self.server = server
        self.returncode: int | None = None
        self._reports = reports

    def poll(self, timeout: float = 0) -> int | None:
        with suppress(EOFError):
            if self.returncode is None and self._reports.poll(timeout):
                self.returncode = self._reports.recv()
        return self.returncode


@contextmanager
def kept() -> Iterator[None]:
    """Keep the servers running until the outermost of these blocks ends."""
    _users.append(None)
    try:
        yield
    finally:
        _users.pop()
        while _servers and not _users:
            _end(next(iter(_servers)))


def _end(key: object) -> None:
    process, requests = _servers.pop(key)
    requests.close()
    process.kill()
    process.wait()


def _server(modules: Sequence[str], env: Mapping[str, str]) -> tuple[int, socket.socket]:
    """Return the process id and socket of a server that suits this environment.

    Start it if needed.
    """
    if EXECS:
        modules = ()
    inherited = [resource.getrlimit(resource.RLIMIT_NOFILE), os.geteuid()]
    inherited += sorted(os.sched_getaffinity(0)) if sys.platform == "linux" else []
    key = (*modules, *inherited, *sorted(p for p in env.items() if p[0].startswith(_READ_AT_LOAD)))
    if key in _servers and _servers[key][0].poll() is not None:
        _end(key)
    if key not in _servers:
        if len(_servers) == _MOST_SERVERS:
            _end(next(iter(_servers)))
        ours, theirs = socket.socketpair()
        arguments = json.dumps([[*map(str, sys.path)], theirs.fileno(), modules])
        with theirs:
            process = subprocess.Popen(
                [sys.executable, "-P", "-c", _BOOT, arguments],
                stdin=subprocess.DEVNULL,
                stdout=subprocess.DEVNULL,
                stderr=subprocess.DEVNULL,
                pass_fds=[theirs.fileno()],
                env=env,
                start_new_session=True,  # Ctrl-C reaches only the supervisor
            )
        _servers[key] = process, ours
    process, requests = _servers[key] = _servers.pop(key)
    return process.pid, requests


def fork(
    modules: Sequence[str],
    env: Mapping[str, str],
    connection: Connection,
    theirs: Sequence[int],
    check: Callable[[], None],
) -> Forked:
    """Start a process that runs `child.main`.

    Args:
        modules: What the server imports before it forks.
        env: The child's environment.
        connection: Our end of the pipe to the child.
        theirs: The descriptors of the child's end of that pipe, and of its lifeline.
        check: Is called while the server starts, and may raise to give up.
    """
    server, requests = _server(modules, env)
    reports, their_reports = Pipe(duplex=False)
    with their_reports:
        socket.send_fds(requests, [b"f"], [their_reports.fileno(), 1, 2, *theirs])
    forked = Forked(reports, server, check)
    connection.send((os.getcwd(), dict(env), [*map(str, sys.path)], EXECS))
    return forked


def serve(requests_fd: int, modules: Sequence[str]) -> NoReturn:
    """Import the modules, and then fork a child for each request until the socket closes."""
    gc.disable()  # imports make millions of objects and no garbage
    for name in modules:
        with suppress(Exception):  # the child will meet the same error, and report it
            importlib.import_module(name)
    gc.freeze()
    gc.enable()
    requests, (woken, waker) = socket.socket(fileno=requests_fd), socket.socketpair()
    waker.setblocking(False)
    signal.set_wakeup_fd(waker.fileno())
    signal.signal(signal.SIGCHLD, lambda number, frame: None)
    children: dict[int, Connection] = {}
    while True:
        if woken in wait([requests, woken]):
            woken.recv(4096)
            while children and (ended := os.waitpid(-1, os.WNOHANG))[0]:
                with suppress(OSError), children.pop(ended[0]) as reports:
                    reports.send(os.waitstatus_to_exitcode(ended[1]))
            continue
        if not (fds := socket.recv_fds(requests, 1, 5)[1]):
            os._exit(0)
        reports = Connection(fds[0], readable=False)
        if not (pid := os.fork()):
            try:
                signal.set_wakeup_fd(-1)
                signal.signal(signal.SIGCHLD, signal.SIG_DFL)
                for end in (requests, woken, waker):
                    end.close()
                children.clear()
                _become_child(reports, *fds[1:])
            finally:
                os._exit(1)
        children[pid] = reports
        for fd in fds[1:]:
            os.close(fd)


def _become_child(reports: Connection, out: int, err: int, talk: int, lifeline: int) -> None:
    """Take on the requester's output, folder and environment, and run `child.main`."""
    os.setsid()  # then one signal can end it with all its workers
    with reports:
        reports.send(os.getpid())
    for fd, number in ((out, 1), (err, 2)):
        os.dup2(fd, number)
        os.close(fd)
    sys.stdout.reconfigure(line_buffering=os.isatty(1))  # type: ignore[union-attr]
    connection = Connection(talk)
    folder, env, sys.path[:], execs = connection.recv()
    os.chdir(folder)
    if execs:
        for fd in (talk, lifeline):
            os.set_inheritable(fd, True)
        arguments = json.dumps([sys.path, talk, lifeline])
        os.execve(sys.executable, [sys.executable, "-P", "-c", _AFTER_EXEC, arguments], env)
    os.environ.clear()
    os.environ.update(env)
    tempfile.tempdir = None
    sys.path_importer_cache.clear()
    from dlexp.processes.child import main

    main(connection, lifeline)
