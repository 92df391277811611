"""Read the metrics of Alluxio 2.9's workers, from which dlexp computes the cache hit rate."""

from dataclasses import dataclass

from dlexp.contracts import CacheBytes
from dlexp.errors import DlexpError
from dlexp.storage.faults import Fault
from dlexp.storage.http import Http
from dlexp.storage.paths import Address
from dlexp.storage.retries import RetryPolicy, call_with_retries

_PATIENCE = RetryPolicy(retries=5, timeout_s=15, stall_timeout_s=30)


@dataclass(frozen=True)
class Counters:
    """Reads the byte counters of all workers. `master` is the web address that lists them."""

    master: Address

    def read(self) -> dict[str, CacheBytes]:
        """Return, by worker URL, the bytes served so far from the cache and from the under-store.

        Each worker is asked directly, because the master's totals lag behind.
        """
        http = Http(_PATIENCE)

        def workers() -> list[Address]:
            try:
                places = [
                    w["address"] for w in http.json(self.master, "/api/v1/master/info")["workers"]
                ]
                return [Address(self.master.scheme, p["host"], p["webPort"]) for p in places]
            except (KeyError, TypeError):
                raise Fault("it is not the web port of an Alluxio 2.9 master") from None

        def served(worker: Address) -> CacheBytes:
            counters = call_with_retries(
                _PATIENCE, "count hits", worker.url, lambda: http.json(worker, "/metrics/json/")
            )["counters"]

            def total(name: str) -> int:  # a counter is absent until it is first used
                return sum(c["count"] for key, c in counters.items() if f"{key}.".startswith(name))

            return CacheBytes(total("Worker.BytesReadCache."), total("Worker.BytesReadPerUfs."))

        found = call_with_retries(
            _PATIENCE, "ask storage.master for its workers", self.master.url, workers
        )
        if not found:
            raise DlexpError(f"The master at {self.master.url} has no live worker.")
        return {worker.url: served(worker) for worker in found}
