"""What Hugging Face's metadata says of a table's columns."""

import json
from contextlib import suppress
from typing import Any


def features_of(schema: Any) -> dict[str, dict[str, Any]]:
    """Return each column's feature, whose `_type` is such as Image or ClassLabel."""
    with suppress(ValueError, TypeError, LookupError, AttributeError):  # some other writer's
        features = json.loads(schema.metadata[b"huggingface"])["info"]["features"]
        return {name: feature for name, feature in features.items() if isinstance(feature, dict)}
    return {}


def undecoded(schema: Any, chosen: list[str] | None) -> list[str]:
    """Return a note if any of the chosen columns holds media."""
    features = features_of(schema).items()
    media = [name for name, one in features if one.get("_type") in ("Image", "Audio", "Video")]
    if not (media := [name for name in media if chosen is None or name in chosen]):
        return []
    return [f"{', '.join(media)} arrives as undecoded bytes. dataset=records decodes it."]
