"""Rebuild the JSON lines index of the release 66ca9ff, so that its training states still open.

A state holds a digest of the listing. That release learned the fields from the first 200 lines of
each file, so its listing differs from today's if a key or a type first occurs later. The ids are
the same in both.
"""

import json
from itertools import chain, islice
from typing import TYPE_CHECKING

import numpy as np

from dlexp.contracts import Store
from dlexp.fields.naming import choose
from dlexp.formats.jsonl.parsing import parse
from dlexp.formats.jsonl.scanning import Reading, Text
from dlexp.index import Array, Index

if TYPE_CHECKING:
    from dlexp.datasets.records import Records

_LINES = 200


def released_arrays(index: Index, store: Store, options: "Records") -> dict[str, Array] | None:
    """Return the arrays that 66ca9ff would have listed, or None if the data is no JSON lines."""
    facts = json.loads(index.arrays["records"].tobytes())
    if facts["format"] != "jsonl" or "layouts" in facts:
        return None
    types: dict[str, set[type]] = {}
    for number, size in enumerate(index.arrays["size"].tolist()):
        text = Text(store.read, index.key(number), size)
        lines = chain.from_iterable(text.records("lines", Reading(facts["longest"])))
        for record in parse(list(islice(lines, _LINES)), "lines")[0]:
            for key, value in record.items() if isinstance(record, dict) else ():
                types.setdefault(key, set()).add(type(value))
    named = {source for field in facts["fields"] for source in field[1]}
    if options.fields and not named <= types.keys():
        return None  # that release refused these fields
    fields = choose(options.fields, {key: _kind(seen) for key, seen in types.items()}, "")
    old = {name: facts[name] for name in ("streams", "longest", "all", "run")}
    old["floats"] = [
        field.name for field in fields if any(float in types[s] for s in field.sources)
    ]
    old |= {"format": "jsonl", "fields": fields}
    arrays = {name: array for name, array in index.described.items() if name != "length"}
    return arrays | {"records": np.frombuffer(json.dumps(old).encode(), np.uint8)}


def _kind(types: set[type]) -> str:
    if types - {type(None)} == {str}:
        return "text"
    return "number" if types <= {int, float} or types == {bool} else "json"
