"""Run one server, and remove every trace of it when dlexp ends, however that happens.

This is a script: reaper.py FOLDER COMMAND... It prints the server's process id, and waits until the
`runtime.lifeline.Lifeline` on its standard input ends.
"""

import os
import shutil
import signal
import subprocess
import sys
from contextlib import suppress

LOG, MOUNT = "server.log", "mount"


def _unmount(path: str) -> None:
    """Unmount lazily, because a reader may still have a file open."""
    for command in (["fusermount3", "-uz"], ["fusermount", "-uz"], ["umount", "-f"]):
        with suppress(OSError):
            if subprocess.run([*command, path], capture_output=True).returncode == 0:
                return


def main(folder: str, *command: str) -> None:
    for number in (signal.SIGTERM, signal.SIGINT, signal.SIGHUP):
        signal.signal(number, lambda *_: sys.exit(1))
    server = None
    try:
        with open(os.path.join(folder, LOG), "wb") as log:
            server = subprocess.Popen(
                command, cwd=folder, stdin=subprocess.DEVNULL, stdout=log, stderr=log
            )
        print(server.pid, flush=True)
        os.read(0, 1)
    finally:
        for number in (signal.SIGTERM, signal.SIGINT, signal.SIGHUP):
            signal.signal(number, signal.SIG_IGN)
        if server:
            # Kill the server first, so that nothing can be deleted through its mount.
            server.kill()
            server.wait()
        if MOUNT in os.listdir(folder):
            _unmount(os.path.join(folder, MOUNT))
        shutil.rmtree(folder, ignore_errors=True)


if __name__ == "__main__":
    main(*sys.argv[1:])
