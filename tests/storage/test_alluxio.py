"""The 3xx clients against the emulator and real etcd, and how `storage=alluxio` chooses."""

import json
import random
import uuid
from base64 import b64encode

import pytest

import dlexp
from dlexp import DlexpError, SampleError, UsageError
from dlexp.contracts import Read
from dlexp.demo.servers.daemon import free_ports, program, status
from dlexp.storage.alluxio.ring import Ring, Worker, file_id, file_key
from dlexp.storage.http import Http
from dlexp.storage.paths import Address
from dlexp.storage.retries import RetryPolicy
from dlexp.tally import Tally
from tests.storage.conftest import hosts_of, two_workers
from tests.support import QUICK, experiment, listed, needs, open_store

DATA = random.Random(0).randbytes(5000)


def test_the_ring_matches_upstreams_vectors():
    one, two = (Worker.static(Address("http", f"127.0.0.{n}")) for n in (1, 2))
    assert one.identifier.hex() == "f528764d624d3129b32c21fbca0cb8d6"
    assert one.points(5) == [-954222145, 1692646658, 480447638, -1956631057, 1010208984]
    assert two.points(5) == [1382813673, 904799842, -2070171339, -1486320370, -1549193302]
    uris = ("s3://bucket/a.jpg", "s3://bucket/b.jpg")
    assert [file_key(uri) for uri in uris] == [-514830819, 2093602722]
    assert [Ring([one, two], 5).holder(uri) for uri in uris] == [one.address, two.address]
    assert file_id(uris[0]) == "7756651f71d7fea83fd332c9731335cdd066391b2c4eaa0332962a300d6f1637"


@pytest.fixture
def cluster(tmp_path):
    made = two_workers(tmp_path, page_bytes=1024)
    for i in range(40):
        (tmp_path / f"bench/{i:02d}").write_bytes(DATA)
    yield made
    for worker in made.workers:
        worker.stop()


def pages(cluster, *more, load=True):
    words = ["storage=alluxio", hosts_of(cluster), "storage.page_size=1KB", "storage.retries=1"]
    store = open_store(*words, f"storage.load={load}", *more, path="/bench")
    assert store.prepare(lambda done: None) == load
    return store


def read_all(store):
    return {bytes(store.read(Read(f"{i:02d}", 0, 5000))) for i in range(40)}


def test_connections_are_kept(cluster):
    assert read_all(pages(cluster)) == {DATA}
    assert [len(worker.connections) for worker in cluster.workers] == [1, 1]


def test_a_miss_a_wrong_ring_and_a_dead_worker_are_told_apart(cluster):
    with pytest.raises(DlexpError, match=r"a cache miss.*storage\.load=true") as miss:
        read_all(pages(cluster, load=False))
    assert not isinstance(miss.value, SampleError)
    alone = f"storage.hosts={cluster.workers[0].identity.address.url}"
    with pytest.raises(DlexpError, match=r"a cache miss.*must name all workers.*MASTER"):
        read_all(pages(cluster, alone))
    store = pages(cluster)
    cluster.workers[1].stop()
    with pytest.raises(DlexpError, match=r"at http://127\.0\.0\.2.*connection was refused"):
        read_all(store)


@pytest.mark.parametrize(("size", "read"), [(512, (600, 10)), (2048, (0, 5000)), (2048, (2050, 9))])
def test_a_wrong_page_size_never_gives_wrong_bytes(cluster, size, read):
    store = pages(cluster, f"storage.page_size={size}")
    with pytest.raises(DlexpError, match=f"first page has 1024 bytes, and dlexp expects {size}"):
        store.read(Read("00", *read))


def test_a_load_shows_progress_joins_a_running_one_and_can_fail(cluster):
    store, seen = pages(cluster), []
    cluster.load_pause_s = 0.02
    cluster.load(cluster.locate("/bench"), "submit")
    assert store.prepare(seen.append)
    assert seen == sorted(seen) and 0 < seen[-1] <= 40
    with pytest.raises(DlexpError, match="load of /bench is STOPPED"):
        store.prepare(lambda done: cluster.load(cluster.locate("/bench"), "stop"))
    cluster.load_pause_s = 5
    with pytest.raises(DlexpError, match="waiting for Alluxio to load more of /bench"):
        pages(cluster, "stall_timeout_s=1")


def test_a_folder_that_cannot_be_asked_for_is_named(cluster):
    (cluster.folder / "bench/two words").mkdir()
    with pytest.raises(DlexpError, match=r"/bench/two words.*a folder with ' ' in its name"):
        listed(pages(cluster))


def test_3xx_s3_goes_by_the_ring_or_follows_redirects(reach, cluster):
    target = reach("alluxio_s3-3xx")
    path, built = (
        target.put(cluster.folder / "bench"),
        experiment(*target.overrides, "dataset.path=."),
    )
    lone = ["storage.hosts=null", f"storage.endpoint=http://{built.storage.hosts[0]}"]
    for store, redirected in ((target.open(path), False), (target.open(path, *lone), True)):
        tally = Tally()
        assert {bytes(store.read(Read(key, 0, 5000), None, tally)) for key in listed(store)} == {
            DATA
        }
        assert tally.requests == 40 + tally.counts["redirected"]
        assert bool(tally.counts["redirected"]) == redirected


@pytest.fixture
def etcd(servers):
    needs(program("etcd"), "etcd")
    daemon = servers.daemon("etcd")
    client, peer = (f"http://127.0.0.1:{port}" for port in free_ports(2))
    daemon.start(
        [
            *(program("etcd"), "--data-dir=data", f"--initial-cluster=default={peer}"),
            *(f"--listen-client-urls={client}", f"--advertise-client-urls={client}"),
            *(f"--listen-peer-urls={peer}", f"--initial-advertise-peer-urls={peer}"),
            "--bcrypt-cost=4",
        ]
    )
    daemon.wait(lambda: status(f"{client}/health") == 200, lambda: None)
    yield Address.parse(client)
    daemon.stop()


@pytest.mark.slow
def test_workers_found_in_etcd_each_serve_their_own_files(etcd, tmp_path):
    cluster = two_workers(tmp_path, identifiers=[uuid.UUID(int=n).bytes for n in (1, 2)])
    for i in range(60):
        (tmp_path / f"bench/{i:02d}").write_bytes(DATA)

    def post(route, **body):
        Http(RetryPolicy(0, 30, 30)).json(etcd, f"/v3/{route}", body)

    for name in ("lab", "lab2"):  # a sibling cluster, whose workers must not be used
        for number, (address, identifier, _) in enumerate(w.identity for w in cluster.workers):
            value = {
                "Identity": {"version": 1, "identifier": identifier.hex() + "00" * (name != "lab")},
                "WorkerNetAddress": {"Host": address.host, "HttpServerPort": address.port},
            }
            entry = {"key": f"/ServiceDiscovery/{name}/{number}", "value": json.dumps(value)}
            post("kv/put", **{k: b64encode(v.encode()).decode() for k, v in entry.items()})
    post("auth/user/add", name="root", password="p@ss/word")
    post("auth/role/add", name="root")
    post("auth/user/grant", user="root", role="root")
    post("auth/enable")

    words = ["storage=alluxio", f"storage.etcd=root:p@ss/word@127.0.0.1:{etcd.port}"]
    with pytest.raises(DlexpError, match=r"no worker is registered under .*DefaultAlluxioCluster"):
        listed(open_store(*words, path="/bench"))
    with pytest.raises(DlexpError, match=r"authentication failed.*etcd_password"):
        listed(open_store(*words, "storage.etcd_password=wrong", path="/bench"))
    words += ["storage.properties.alluxio.cluster.name=lab", "storage.ufs_root=s3://ref"]
    result = dlexp.run([*words, "dataset=files", "dataset.path=s3://ref/bench", *QUICK[3:]])
    assert result.error is None
    served = {server.name: server.reads for server in result.epochs[0].servers}
    assert served == {w.identity.address.url: len(w.cached) for w in cluster.workers}
    assert sum(served.values()) == 60 and min(served.values()) > 0
    assert result.ran["storage"] == "alluxio_pages"
    assert result.data.load_s > 0 and result.summary.store_hit_rate == 1


@pytest.mark.parametrize(
    ("address", "ran"),
    [
        ("hosts=[a,b]", {"storage": "alluxio_pages", "client": "dlexp"}),
        ("etcd=e:2379", {"storage": "alluxio_pages", "client": "dlexp"}),
        ("endpoint=http://p:39999/api/v1/s3/", {"storage": "alluxio_s3", "client": "obstore"}),
        ("endpoint=http://w:29998", {"storage": "alluxio_s3", "client": "dlexp"}),
        ("mount=/mnt/alluxio", {"storage": "alluxio_fuse"}),
    ],
)
def test_the_address_picks_the_api(address, ran):
    words = [
        "storage=alluxio",
        f"storage.{address}",
        "storage.ufs_root=s3://ref/",
        "storage.root=/a",
    ]
    for path in ("/a/val", "val/", "s3://ref/a/val"):
        store = open_store(*words, path=path)
        assert store.details == ran
        assert store.where().removeprefix("/mnt/alluxio") == "/a/val"


def test_a_mount_must_be_one(tmp_path):
    for mount, message in ((tmp_path, "not a mount point"), ("/", "not FUSE")):
        with pytest.raises(UsageError, match=message):
            listed(open_store("storage=alluxio_fuse", f"storage.mount={mount}", path="val"))
