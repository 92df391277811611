"""Give a forked worker a position of its own in the files that it has inherited.

Forked processes share a file's position. A Dataset that has opened a file, a zip archive or an .npz
in `__init__` would therefore get the bytes that another worker has sought. A log needs the
opposite, since writers with positions of their own would overwrite each other's lines.
"""

import fcntl
import gc
import io
import os
import stat
from contextlib import suppress


def unshare_positions() -> None:
    """Open each file that can be read again, under the same descriptor and at the same position."""
    with suppress(FileNotFoundError):  # macOS has no /proc, and spawns its workers
        for descriptor in map(int, os.listdir("/proc/self/fd")):
            with suppress(OSError):  # such as the descriptor of the listing itself
                flags = fcntl.fcntl(descriptor, fcntl.F_GETFL)
                if stat.S_ISREG(os.fstat(descriptor).st_mode) and not _is_log(descriptor, flags):
                    _reopen(descriptor, flags)


def _reopen(descriptor: int, flags: int) -> None:
    position = os.lseek(descriptor, 0, os.SEEK_CUR)
    for_the_first_opening = os.O_NOFOLLOW | os.O_TMPFILE | os.O_CREAT | os.O_EXCL | os.O_TRUNC
    own = os.open(f"/proc/self/fd/{descriptor}", flags & ~for_the_first_opening)
    os.lseek(own, position, os.SEEK_SET)
    os.dup2(own, descriptor, os.get_inheritable(descriptor))
    os.close(own)


def _is_log(descriptor: int, flags: int) -> bool:
    """Return whether all processes must go on writing to the file at one shared position."""
    if flags & os.O_ACCMODE == os.O_WRONLY:
        return True
    if flags & os.O_ACCMODE == os.O_RDONLY or flags & os.O_APPEND:  # appending needs no position
        return False
    status = os.fstat(descriptor)
    for output in (1, 2):
        with suppress(OSError):  # the program has closed it
            if os.path.samestat(status, os.fstat(output)):
                return True
    at_the_end = os.lseek(descriptor, 0, os.SEEK_CUR) >= status.st_size
    return at_the_end and status.st_nlink > 0 and _is_new_text_file(descriptor)


def _is_new_text_file(descriptor: int) -> bool:
    """Return whether Python opened the file with "w+", which the system cannot tell from "r+b"."""
    gc.unfreeze()  # frozen objects are not listed
    objects = gc.get_objects()
    gc.freeze()
    for file in objects:
        if type(file) is io.TextIOWrapper:
            with suppress(AttributeError, OSError, ValueError):  # it is closed, or is no file
                if file.fileno() == descriptor and "w" in file.mode:
                    return True
    return False
