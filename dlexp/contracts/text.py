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
    """What an `Annotated` field says about its value."""

    TEXT = "text"
    PATH = "path"


TEXT, PATH = Mark.TEXT, Mark.PATH
Text = Annotated[str, Field(min_length=1), TEXT]
"""Text that is taken as typed."""
LocalPath = Annotated[str, Field(min_length=1), TEXT, PATH]
"""Text that may name a file that a rank opens. `hydra.job.chdir` does not change which file."""


def is_marked(owner: type[BaseModel], name: str, mark: Mark) -> bool:
    """Return whether `owner` has a field `name` with this mark anywhere in its annotation."""
    field = owner.model_fields.get(name)
    return field is not None and _holds([field.annotation, *field.metadata], mark)


def _holds(annotations: Any, mark: Mark) -> bool:
    return any(each is mark or _holds(get_args(each), mark) for each in annotations)
