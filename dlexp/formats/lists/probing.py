"""Check a few suspicious names of a file list against the store, to catch wrong parsing.

A list is not compared with a listing of the store, which may hold billions of files. So only
suspicious names are tried, and only a few of them.
"""

import posixpath
import re
import unicodedata
from collections.abc import Callable, Iterator
from typing import Literal

from dlexp.errors import UsageError

_MOST_NAMES = 8
_FILE_NAME = re.compile(r".\.[A-Za-z]\w{0,9}$")
_NAME_LABEL = re.compile(r"(.+\.\w{1,10}) +\S.*")
_UNDECODED_BYTE = re.compile("[\udc80-\udcff]")
_USUAL_EXTENSIONS = (".jpg", ".png", ".JPEG", ".wav", ".mp4")

_Form = Literal["NFC", "NFD"]


class Prober:
    """Checks whether the suspicious names of one file list exist in the store.

    Args:
        path: The list's file, for messages.
        prefix: The folder that the names are in, with a slash at its end.
        exists: Tells whether the store has a key. If it is None, nothing is tried.
    """

    def __init__(self, path: str, prefix: str, exists: Callable[[str], bool] | None) -> None:
        self._path, self._prefix, self._exists = path, prefix, exists
        self._names_left = _MOST_NAMES if exists else 0
        self._has_tried_extensions = self._has_tried_encoding = exists is None
        self._stored_forms: dict[_Form, _Form] = {}
        self.respelled: list[int] = []
        """The lines whose names `as_stored` has changed."""

    def is_there(self, name: str) -> bool:
        """Return whether the store has this file. A name outside the folder is never tried."""
        key = posixpath.normpath(name.removeprefix(self._prefix).lstrip("/"))
        is_inside = key not in (".", "..") and not key.startswith("../") and "\0" not in key
        return is_inside and self._exists is not None and self._exists(key)

    def refuse_misread(self, line: int, row: list[str], name: str, delimiter: str) -> None:
        """Raise `UsageError` if `name` is no file, but parsing its row another way finds one."""
        if not self._names_left or not (readings := list(_other_readings(row, name, delimiter))):
            return
        self._names_left -= 1
        if self.is_there(name):
            return
        for other, advice in readings:
            # A list with pandas' index or with labels may have backslashes as well.
            if self.is_there(other) or self.is_there(other.replace("\\", "/")):
                raise self._misread(line, name, other, advice)

    def refuse_missing_extension(self, line: int, name: str) -> None:
        """Raise `UsageError` if the list's first name is a file only with an extension added."""
        if self._has_tried_extensions:
            return
        self._has_tried_extensions = True
        if _FILE_NAME.search(name) or self.is_there(name):
            return
        for extension in _USUAL_EXTENSIONS:
            if self.is_there(name + extension):
                advice = f"The list must give whole names: add {extension} to each."
                raise self._misread(line, name, name + extension, advice)

    def as_stored(self, line: int, name: str) -> str:
        """Return a name that is not ASCII, with its accents in the form that the store uses.

        macOS writes é as two characters (NFD), and other systems as one (NFC). The first name in
        each form is tried, and decides for all later ones.
        """
        if _UNDECODED_BYTE.search(name):
            self._refuse_other_encoding(line, name)
            return name
        spellings: dict[_Form, str] = {
            "NFC": unicodedata.normalize("NFC", name),
            "NFD": unicodedata.normalize("NFD", name),
        }
        if spellings["NFC"] == spellings["NFD"] or name not in spellings.values():
            return name
        form: _Form = "NFC" if name == spellings["NFC"] else "NFD"
        other: _Form = "NFD" if form == "NFC" else "NFC"
        if form not in self._stored_forms:
            needs_other = not self.is_there(name) and self.is_there(spellings[other])
            self._stored_forms[form] = other if needs_other else form
        if self._stored_forms[form] == form:
            return name
        self.respelled.append(line)
        return spellings[other]

    def _refuse_other_encoding(self, line: int, name: str) -> None:
        """Raise `UsageError` for a name that is not UTF-8, unless a file has those very bytes."""
        if self._has_tried_encoding:
            return
        self._has_tried_encoding = True
        try:
            if self.is_there(name):
                return
        except UnicodeError:  # an object store's keys are UTF-8
            pass
        raise UsageError(
            f"Line {line} of {self._path} is in another encoding than UTF-8, such as Windows-1252 "
            f"or GBK, so its name is not in {self._prefix}. Save the list as UTF-8."
        )

    def _misread(self, line: int, name: str, other: str, advice: str) -> UsageError:
        return UsageError(
            f"Line {line} of {self._path} is read as {name}, which is not in {self._prefix}, "
            f"but {other} is. {advice}"
        )


def _other_readings(row: list[str], name: str, delimiter: str) -> Iterator[tuple[str, str]]:
    """Yield other file names that the row may mean, each with the setting that selects it."""
    if "\\" in name:
        yield name.replace("\\", "/"), "For backslashes, set dataset.windows_paths=true."
    if _FILE_NAME.search(name):
        return
    if found := _NAME_LABEL.fullmatch(name):
        yield found[1], "For NAME LABEL lines, set dataset.delimiter=space."
    for number, cell in enumerate(row, 1):
        if _FILE_NAME.search(cell.strip()):
            advice = (
                f"Put a name that holds {delimiter!r} in double quotes, or change "
                "dataset.delimiter."
            )
            yield delimiter.join(row[:number]).strip(), advice
            yield cell.strip(), f"Its names are in column {number}: set dataset.column={number}."
            return
