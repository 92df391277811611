"""The base of everything in result.json."""

from pydantic import BaseModel, ConfigDict


class Record(BaseModel):
    """Fields that a later release adds are kept."""

    model_config = ConfigDict(extra="allow", defer_build=True)
