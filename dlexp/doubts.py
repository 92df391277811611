"""Doubts: notes on a listing that say that its labels or its split are probably wrong.

A run that only measures shows a doubt like any other note, since its figures are still right.
`dlexp.batches` refuses the listing, unless `dataset.accept` names the doubt's topic. A doubt is
known by its last sentence, so it stays one wherever notes go: into an index, a manifest or a
result.
"""

from collections.abc import Collection, Iterable
from typing import Literal, get_args

from dlexp.errors import UsageError

Topic = Literal["labels", "splits", "masks", "rows"]
_RELEASED: dict[str, Topic] = {
    "splits are read together: ": "splits",
    "the labels after it shift": "labels",
    "do not look like classes": "labels",
}
"""The words by which the doubts in a manifest of release 66ca9ff are known."""


def doubt(topic: Topic, text: str) -> str:
    """Return a note that makes `dlexp.batches` refuse the listing.

    Args:
        topic: The value of `dataset.accept` that lets the listing pass.
        text: Whole sentences that say what is wrong, and name the key that puts it right.

    Example:
        notes.append(doubt("labels", "val lacks the class bee. Set dataset.classes=train."))
    """
    return f"{text} To train on the data as it is, set dataset.accept={topic}."


def topic_of(note: str) -> Topic | None:
    """Return the topic of a doubt, or None for any other note."""
    return next((topic for topic in get_args(Topic) if note.endswith(doubt(topic, ""))), None)


def as_doubt_if_released(note: str) -> str:
    """Return a manifest's note, marked as a doubt if release 66ca9ff wrote it for one."""
    for words, topic in _RELEASED.items():
        if words in note and topic_of(note) is None:
            return doubt(topic, note)
    return note


def notes_for_training(notes: Iterable[str], accepted: Collection[Topic]) -> list[str]:
    """Return the notes to log, or raise `UsageError` with all doubts that are not accepted."""
    topics = {note: topic_of(note) for note in notes}
    refused = {note: topic for note, topic in topics.items() if topic and topic not in accepted}
    if refused:
        needed = sorted({*refused.values(), *accepted})
        texts = " ".join(note.removesuffix(doubt(topic, "")) for note, topic in refused.items())
        value = needed[0] if len(needed) == 1 else f"[{','.join(needed)}]"
        raise UsageError(f"{texts} To train on the data as it is, set dataset.accept={value}.")
    return [
        note.removesuffix(doubt(topic, "")) if topic else note for note, topic in topics.items()
    ]
