"""dlexp's HTTP connections against urllib3's, reading 110 kB objects into a buffer from MinIO.

The figure is the client's CPU time for a request, nearly all of which holds the GIL.
"""

import statistics
import time
from urllib.parse import urlsplit

import urllib3

from dlexp.demo.servers import Servers, real
from dlexp.storage.http import Http, fill
from dlexp.storage.paths import Address
from dlexp.storage.retries import RetryPolicy

SIZE, REQUESTS, ROUNDS = 110_000, 1000, 7


def main() -> None:
    with Servers() as servers:
        store = servers.get(real.minio).backing.open("pool")
        store.write("a", bytes(SIZE))
        url, into = urlsplit(store.link("a")), memoryview(bytearray(SIZE))
        target, server = f"{url.path}?{url.query}", Address.parse(f"http://{url.netloc}")
        ours = Http(RetryPolicy(0, 5, 5))
        theirs = urllib3.HTTPConnectionPool(url.hostname, url.port, retries=False, timeout=5)

        def with_ours() -> int:
            with ours.request(server, target) as reply:
                return len(fill(reply, into))

        def with_urllib3() -> int:
            reply = theirs.urlopen("GET", target, preload_content=False, decode_content=False)
            size = reply.readinto(into)
            reply.release_conn()
            return size

        def cost(request) -> float:
            start = time.process_time()
            assert all(request() == SIZE for _ in range(REQUESTS))
            return (time.process_time() - start) / REQUESTS * 1e6

        rounds = [(cost(with_ours), cost(with_urllib3)) for _ in range(ROUNDS)]
    ratios = [b / a for a, b in rounds]
    print(
        "microseconds: ours {:.0f}, urllib3 {:.0f}".format(
            *map(statistics.median, zip(*rounds, strict=True))
        )
    )
    print(
        f"urllib3 takes {statistics.median(ratios):.2f}x ({min(ratios):.2f} to {max(ratios):.2f})"
    )


if __name__ == "__main__":
    main()
