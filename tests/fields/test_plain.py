"""Text and numbers as users save them, and advice that keeps intact data."""

import numpy as np
import pytest

from dlexp.errors import Unsupported
from tests.records.support import encoded, rows, write_files


def test_a_byte_order_mark_is_no_part_of_the_value():
    write_files("d", {"a.txt": "ü".encode("utf-8-sig"), "a.cls": "7\r\n".encode("utf-8-sig")})
    (row,) = rows("dataset.path=d")
    assert (row["txt"], row["cls"]) == ("ü", 7)


def test_a_class_name_is_read_by_the_advised_key():
    write_files("d", {"a.cls": b"cat"})
    with pytest.raises(Unsupported, match="no number") as caught:
        rows("dataset.path=d")
    assert rows("dataset.path=d", str(caught.value).split()[-1].rstrip("."))[0]["cls"] == "cat"


@pytest.mark.parametrize(
    ("name", "data", "said"),
    [
        ("a.txt", "café".encode("latin-1"), "not UTF-8"),
        ("a.cls", b"9" * 20, "too large for int64"),
        ("a.npy", encoded(lambda file: np.savez_compressed(file, np.zeros(2**18))), "claims 2 MB"),
    ],
    ids=["latin-1", "int64", "limit"],
)
def test_intact_data_gets_no_advice_to_skip(name, data, said):
    write_files("d", {name: data})
    with pytest.raises(Unsupported, match=said) as caught:
        rows("dataset.path=d", "dataset.max_file_mb=1")
    assert "on_error" not in str(caught.value)
