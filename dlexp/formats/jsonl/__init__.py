"""The format `jsonl`: samples as JSON lines, or as the elements of a JSON array.

Listing reads each file through once (`listing`, `scanning`). It cuts the file into records
(`splitting`), parses them (`parsing`), and learns each field's kind from all values (`types`).
`JsonRecords` then reads plain UTF-8 files by byte range, and streams any others from their start.
"""

from dlexp.formats.jsonl.container import JsonRecords
from dlexp.formats.jsonl.listing import list_jsonl, read_records
from dlexp.formats.jsonl.scanning import sniff

__all__ = ["JsonRecords", "list_jsonl", "read_records", "sniff"]
