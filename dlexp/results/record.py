"""The base of everything in result.json."""

from pydantic import BaseModel, ConfigDict


class Record(BaseModel):
    """A part of a result. It keeps unknown fields, which a later release may have added."""

    model_config = ConfigDict(extra="allow", defer_build=True)
