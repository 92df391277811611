"""Find out whether the ranks of `dlexp.batches` have the same data and seed, without a collective.

Each rank lists for itself, and the shares make up the data only if all ranks found the same samples
and put them in the same order. The ranks compare those in the key-value store of their process
group. A rank never depends on the others, since a program may iterate on one rank alone.
"""

import hashlib
import json
import logging
import os
import time
from collections import Counter
from collections.abc import Callable
from typing import Any, NamedTuple

from dlexp.contracts import Experiment
from dlexp.errors import UsageError
from dlexp.training.placement import Place

logger = logging.getLogger("dlexp")

PATIENCE_S = 10
"""The seconds that a shuffling rank waits for the other ranks' seeds, before its second batch."""
_LOOK_S = 1
_openings: Counter[str] = Counter()
"""The number of times that each dataset was opened on several ranks. Each opening is compared
separately, because the data may change in between."""


class Claim(NamedTuple):
    """One rank's description of its data and its seed, which the other ranks compare
    with theirs."""

    rank: int
    listing: str
    samples: int
    subset: list[str]
    """Digests of the indices of each `Subset` in a user's Dataset."""
    seed: int


class Agreement:
    """One rank's part in the comparison of the ranks' data and seeds.

    The first rank leaves its `Claim` in the key-value store. Each later rank compares its own with
    that.
    """

    def __init__(
        self, experiment: Experiment, where: str, place: Place, claim: Claim, store: Any
    ) -> None:
        self._store, self._peers = store, len(place.peers)
        about = (where, experiment.dataset.model_dump(), experiment.sampler.shuffles, place.peers)
        name = hashlib.sha256(ascii(about).encode()).hexdigest()
        _openings[name] += 1
        attempt = os.environ.get("TORCHELASTIC_RESTART_COUNT")
        self._key = f"dlexp/listing/{attempt}/{name}/{_openings[name]}"
        self._needs_one_seed = (
            experiment.sampler.shuffles
            or experiment.dataset.subset == "random"
            or self._peers > place.world  # ranks that share a model must also augment alike
        )
        self._may_wait, self._looked_at = self._needs_one_seed, 0.0
        first = self._ask(lambda: store.compare_set(self._key, "", json.dumps(claim)))
        self._objection = first and self._compare(Claim(*json.loads(first)), claim, where)
        if self._objection:
            self._ask(lambda: store.set(f"{self._key}/differs", self._objection))
        self._ask(lambda: store.add(f"{self._key}/compared", 1))

    def _compare(self, first: Claim, own: Claim, where: str) -> str | None:
        ranks = f"Ranks {first.rank} and {own.rank}"
        if first.listing != own.listing:
            return (
                f"{ranks} listed different data in {where}: {first.samples} and {own.samples} "
                "samples, so one id would mean different samples. Did files change while they "
                "started, or do their nodes hold different copies?"
            )
        if first.subset != own.subset:
            return (
                f"{ranks} have different subsets of your Dataset, so one id would mean different "
                "samples. Give random_split a generator with the same seed on all ranks, and leave "
                "the sharding to dlexp."
            )
        if first.seed != own.seed and self._needs_one_seed:
            return (
                f"{ranks} have seed={first.seed} and seed={own.seed}, so they would not agree on "
                "their shares. Give all ranks one seed: each sample gets its own draws anyway."
            )
        return None

    def check(self) -> None:
        """Raise if any rank so far has other data, or another seed, than the first."""
        if not self._objection and self._store is not None:
            self._looked_at, store = time.monotonic(), self._store
            compared = self._ask(lambda: store.add(f"{self._key}/compared", 0))
            key = f"{self._key}/differs"
            if found := self._ask(lambda: store.check([key]) and store.get(key)):
                self._objection = found.decode()
            if compared and compared >= self._peers:
                self._store = None  # there is nothing more to hear
        if self._objection:
            raise UsageError(self._objection)

    def check_now_and_then(self) -> None:
        """Call `check` between batches, at most once a second, until all ranks have compared.

        If the ranks need one seed, the first call waits up to `PATIENCE_S` for the other ranks.
        """
        if self._may_wait:
            self._may_wait, deadline = False, time.monotonic() + PATIENCE_S
            self.check()
            while self._store is not None and time.monotonic() < deadline:
                time.sleep(0.05)
                self.check()
        elif self._store is not None and time.monotonic() > self._looked_at + _LOOK_S:
            self.check()

    def _ask(self, request: Callable[[], Any]) -> Any:
        """Return the store's answer, or None if the rank that holds the store has finished."""
        if self._store is None:
            return None
        try:
            return request()
        except RuntimeError as error:
            logger.warning(f"The ranks' listings can no longer be compared: {error}")
            self._store = None
            return None
