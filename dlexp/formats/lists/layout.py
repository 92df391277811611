"""Guess a file list's delimiter and header from its first lines."""

import re

TITLE_ROWS = 10
"""The most rows that may come before the first name."""
EXTENSION = re.compile(r"\.\w{1,10}$")
COLUMN_TITLE = re.compile(
    r"(file|image|img|object)?[ _]?(path|name|key|file|url|uri|id)s?|image", re.IGNORECASE
)

_NEARLY_ALL = 0.8


def guess_delimiter(lines: list[str]) -> str:
    """Return the comma, semicolon or tab that nearly every line has. Of several, the first wins."""
    unquoted = re.sub(r'"[^"]*"', '""', "".join(lines)).split("\n")
    filled = [line.strip(" ") for line in unquoted if line.strip()]
    later = filled[len(filled) // 2 :]  # the second half is past any title
    common = [
        mark for mark in ",;\t" if sum(mark in line for line in later) >= _NEARLY_ALL * len(later)
    ]
    if later and common:
        return min(common, key=lambda mark: sum((line + mark).index(mark) for line in later))
    # Only some rows have further columns, if any do.
    if any("\t" in line.strip() for line in filled):
        return "\t"
    if any(re.search(r"^[^,]*\.\w+ *;|^;", line) for line in filled):
        return ";"
    return ","


def count_header_rows(cells: list[str]) -> int:
    """Return how many rows come before the first name, given the first rows' cells in its column.

    A header's cell is empty, a usual title of such a column, or a comment. In a list whose names
    have extensions, it may also be any text that has none.
    """
    names = [cell for cell in cells if cell]
    later = names[len(names) // 2 :]
    with_extension = sum(bool(EXTENSION.search(name)) for name in later)
    names_have_extensions = with_extension >= _NEARLY_ALL * len(later)
    for position, cell in enumerate(cells[:TITLE_ROWS]):
        if not cell or COLUMN_TITLE.fullmatch(cell) or cell.startswith("# "):
            continue
        is_like_a_path = EXTENSION.search(cell) or ("/" in cell and " " not in cell)
        if is_like_a_path or not names_have_extensions:
            return position
    return len(cells) if len(cells) <= TITLE_ROWS else 0
