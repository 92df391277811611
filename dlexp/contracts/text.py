"""Annotations with which an option's field says that its value is text, or the path of a file.

Hydra's grammar rejects `a=b` and `é`, and reads `007` as a number. The command line therefore
takes the value of such a field exactly as it was typed.

Example:
    class Captions(Dataset):
        language: Text = "en"
        vocabulary: LocalPath | None = None
        glob: Annotated[str, Field(pattern=r"[*]"), TEXT] = "*.txt"
"""

from enum import Enum
from typing import Annotated, Any, get_args

from pydantic import BaseModel, Field


class Mark(Enum):
    """A marker in a field's `Annotated` type, which says that its value is text or a path."""

    TEXT = "text"
    PATH = "path"


TEXT, PATH = Mark.TEXT, Mark.PATH
Text = Annotated[str, Field(min_length=1), TEXT]
"""The type of a field whose value the command line takes exactly as it was typed."""
LocalPath = Annotated[str, Field(min_length=1), TEXT, PATH]
"""The type of a text field that may name a local file. A relative name still means the same file
under `hydra.job.chdir`."""


def is_marked(owner: type[BaseModel], name: str, mark: Mark) -> bool:
    """Return whether `owner` has a field `name` with this mark anywhere in its annotation."""
    field = owner.model_fields.get(name)
    return field is not None and _holds([field.annotation, *field.metadata], mark)


def _holds(annotations: Any, mark: Mark) -> bool:
    return any(each is mark or _holds(get_args(each), mark) for each in annotations)
