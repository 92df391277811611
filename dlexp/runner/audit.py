"""Compare the ids that arrived with the plan."""

from collections.abc import Sequence

import numpy as np

from dlexp.index import Array
from dlexp.results.schema import Audit


def audit(planned: Array, delivered: Array, skipped: Sequence[int]) -> tuple[Audit, str | None]:
    """The counts, and what is wrong if anything is. An id that was never planned is a duplicate."""
    accounted = np.concatenate([delivered, np.array(skipped, np.int64)])
    ids, position = np.unique(np.concatenate([planned, accounted]), return_inverse=True)
    balance = np.bincount(position[len(planned) :], minlength=len(ids))
    balance -= np.bincount(position[: len(planned)], minlength=len(ids))
    counts = Audit(
        level="ids",
        planned=len(planned),
        delivered=len(delivered),
        missing=int(-balance[balance < 0].sum()),
        duplicated=int(balance[balance > 0].sum()),
        skipped=len(skipped),
    )
    faults = [
        f"{count} sample(s) {what} (first ids: {', '.join(map(str, which[:5]))})"
        for count, what, which in (
            (counts.missing, "missing", ids[balance < 0]),
            (counts.duplicated, "duplicated or unplanned", ids[balance > 0]),
        )
        if count
    ]
    return counts, " and ".join(faults) or None
