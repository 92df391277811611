"""The format of `dataset=files`, which reads whole files and delivers only their sizes."""

from collections.abc import Sequence

from dlexp.contracts import UNKNOWN_LENGTH, Bytes, Read, Scope, Task, WholeFile
from dlexp.fields import Values
from dlexp.formats.base import Singles


class FileSizes(Singles):
    """Reads each file of a folder, or of the file list that `facts["list"]` names."""

    sample_bytes = 16
    joins_tasks = False

    def reads(self, task: Task) -> Sequence[Read]:
        key, arrays = self.index.key(task.start), self.index.arrays
        if (names := self.facts["list"]) is None:
            return (WholeFile(key, 0, arrays["size"].item(task.start)),)
        return (Read(key, 0, UNKNOWN_LENGTH, f"line {arrays['line'][task.start]} of {names}"),)

    def values(self, task: Task, data: Sequence[Bytes], scope: Scope) -> Values:
        return {"size": [len(data[0])]}
