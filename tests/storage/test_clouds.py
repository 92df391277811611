"""Regions, policies, payers and endpoints: on MinIO where it has them, and else on stand-ins."""

import json
import shutil
import threading
from concurrent.futures import ThreadPoolExecutor
from http.server import SimpleHTTPRequestHandler
from io import BytesIO
from pathlib import Path
from types import SimpleNamespace

import fsspec
import pytest
from botocore.awsrequest import AWSResponse
from fsspec.spec import AbstractBufferedFile

import dlexp
from dlexp.cli import main
from dlexp.contracts import Read
from dlexp.demo.servers import Servers, real
from dlexp.demo.servers.daemon import Daemon
from dlexp.storage.s3.account import Session
from dlexp.tally import Tally
from tests.storage.conftest import CLIENTS
from tests.storage.stand_ins import Proxy, _Handler, _Server
from tests.support import QUICK, keys_of, listed, needs, open_store, upload, write_table

pytestmark = pytest.mark.slow
DUMMY = ["storage=s3", "storage.access_key=a", "storage.secret_key=bbbbbbbb"]


@pytest.fixture(scope="module")
def shards(numbered, tmp_path_factory):
    folder = tmp_path_factory.mktemp("packed") / "shards"
    assert main(["pack", str(numbered), str(folder)]) == 0
    return folder


def limited_to(minio, *statements):
    """Overrides with keys that MinIO holds to this policy."""
    import boto3

    keys = [minio.settings[name] for name in ("access_key", "secret_key")]
    sts = boto3.Session(*keys, region_name="us-east-1").client(
        "sts", endpoint_url=minio.settings["endpoint"]
    )
    policy = {"Version": "2012-10-17", "Statement": [{"Effect": "Allow", **s} for s in statements]}
    role = {"RoleArn": "arn:xxx:xxx:xxx:xxxx", "RoleSessionName": "test"}
    found = sts.assume_role(**role, Policy=json.dumps(policy))["Credentials"]
    names = {"ACCESS_KEY_ID": "AccessKeyId", "SECRET_ACCESS_KEY": "SecretAccessKey"}
    return {f"AWS_{k}": found[v] for k, v in (names | {"SESSION_TOKEN": "SessionToken"}).items()}


MAY_READ = {"Action": "s3:GetObject", "Resource": "arn:aws:s3:::bench/scoped/*"}
MAY_LIST = {"Action": "s3:ListBucket", "Resource": "arn:aws:s3:::bench"}
MAY_LIST["Condition"] = {"StringLike": {"s3:prefix": "scoped/*"}}


@pytest.fixture
def under_policy(minio, shards, monkeypatch):
    upload(shards, minio.backing.open("scoped"))

    def words(*statements):
        for name, value in limited_to(minio, *statements).items():
            monkeypatch.setenv(name, value)
        place = [f"storage.endpoint={minio.settings['endpoint']}", "dataset.path=s3://bench/scoped"]
        return ["dataset=shards", "storage=s3", *place, *QUICK]

    return words


def test_a_policy_that_is_scoped_to_a_prefix(under_policy):
    result = dlexp.run(under_policy(MAY_READ, MAY_LIST))
    assert (result.error, result.epochs[0].samples) == (None, 50)
    assert main(["check", *under_policy(MAY_READ, MAY_LIST)]) == 0


@pytest.mark.parametrize(
    ("allowed", "lacking"), [(MAY_READ, "ListBucket"), (MAY_LIST, "GetObject")]
)
def test_check_names_what_a_policy_lacks(under_policy, capsys, allowed, lacking):
    assert main(["check", *under_policy(allowed)]) == 1
    (line,) = [line for line in capsys.readouterr().out.splitlines() if line.startswith("FAILED")]
    assert "HTTP 403" in line and f"s3:{lacking}" in line


def test_links_are_signed_for_the_buckets_region(shards, monkeypatch):
    needs(real.has_minio(), "MinIO")
    start = Daemon.start
    paris = {"MINIO_SITE_REGION": "eu-west-3"}
    monkeypatch.setattr(Daemon, "start", lambda self, words, env: start(self, words, env | paris))
    with Servers() as servers:
        minio = servers.get(real.minio)
        upload(shards, minio.backing.model_copy(update={"region": "eu-west-3"}).open("far"))
        there = ["storage=s3", *keys_of(minio.settings | {"region": None})]
        words = ["dataset=shards", "dataset.path=s3://bench/far", "loader=webdataset", *QUICK]
        result = dlexp.run([*words, *there])
    assert (result.error, result.epochs[0].samples) == (None, 50)


def test_no_signed_link_is_on_a_command_line(minio, shards, monkeypatch):
    """A wrapper on PATH notes the arguments of the real curl."""
    upload(shards, minio.backing.open("private"))
    noted, wrapper = Path("arguments").absolute(), Path("curl").absolute()
    wrapper.write_text(f'#!/bin/sh\necho "$@" >> {noted}\nexec {shutil.which("curl")} "$@"\n')
    wrapper.chmod(0o755)
    monkeypatch.setenv("PATH", str(wrapper.parent), prepend=":")
    words = ["dataset=shards", "dataset.path=s3://bench/private", "loader=webdataset", *QUICK]
    result = dlexp.run([*words, "storage=s3", *keys_of(minio.settings)])
    assert (result.error, result.epochs[0].samples) == (None, 50)
    assert "--retry" in noted.read_text() and "http" not in noted.read_text()


@pytest.mark.parametrize("client", CLIENTS)
def test_every_request_says_that_the_requester_pays(minio, client):
    minio.backing.open("paid").write("a", b"12345")
    with Proxy(minio.settings["endpoint"]) as proxy:
        proxy.demands = "x-amz-request-payer"
        words = ["storage=s3", *keys_of(minio.settings | {"endpoint": proxy.url})]
        words.append(f"storage.client={client}")
        store = open_store(*words, "storage.requester_pays=true", path="s3://bench/paid")
        assert listed(store) == {"a": 5} and bytes(store.read(Read("a", 1, 3))) == b"234"
        with pytest.raises(dlexp.DlexpError, match="HTTP 403"):
            listed(open_store(*words, path="s3://bench/paid"))


@pytest.mark.parametrize(
    ("region", "variables", "expected"),
    [
        ("eu-west-3", {}, None),
        ("cn-north-1", {}, ("https://s3.cn-north-1.amazonaws.com.cn", False)),
        (
            "us-east-2",
            {"AWS_USE_FIPS_ENDPOINT": "true"},
            ("https://b.s3-fips.us-east-2.amazonaws.com", True),
        ),
        (
            "us-east-2",
            {
                "AWS_ENDPOINT_URL_S3": (
                    link := "https://bucket.vpce-1.s3.us-east-2.vpce.amazonaws.com"
                )
            },
            (link, False),
        ),
    ],
)
def test_obstore_is_told_of_awss_other_endpoints(monkeypatch, region, variables, expected):
    """With the region given, this sends no request."""
    for name, value in variables.items():
        monkeypatch.setenv(name, value)
    store = open_store(*DUMMY, f"storage.region={region}", path="s3://b/data")
    assert Session(store.account).obstore_endpoint("b") == expected


def test_a_directory_bucket_is_asked_with_a_sessions_keys():
    """A stand-in answers inside botocore, before any request is sent."""
    store = open_store(*DUMMY, "storage.region=us-west-2", path="s3://b--usw2-az1--x-s3/data")
    requests = []

    def answer(request, **details):
        requests.append(request)
        keys = "<AccessKeyId>a</AccessKeyId><SecretAccessKey>b</SecretAccessKey>"
        keys += "<SessionToken>t</SessionToken><Expiration>2099-01-01T00:00:00Z</Expiration>"
        body = f"<R><Credentials>{keys}</Credentials><IsTruncated>false</IsTruncated></R>".encode()
        return AWSResponse(request.url, 200, {}, SimpleNamespace(stream=lambda: iter([body])))

    store._session().client.meta.events.register("before-send", answer)
    store.page({})
    assert "session" in requests[0].url and requests[1].headers["x-amz-s3session-token"] == b"t"


class Crowded(_Handler):
    """Answers only once 150 requests are there, after refusing the first if it is told to."""

    def do_GET(self):
        self.server.paths.append(self.path)
        if self.server.refusals and self.server.refusals.pop():
            return self.send(401, b'{"error": {"code": 401, "message": "Invalid Credentials"}}')
        self.server.crowd.wait(20)
        return self.send(206, b"1234")


@pytest.fixture
def crowded():
    with _Server(("127.0.0.1", 0), Crowded) as server:
        server.crowd, server.refusals, server.paths = threading.Barrier(150), [], []
        server.url = f"http://127.0.0.1:{server.server_port}"
        server.start()
        yield server


@pytest.mark.parametrize("kind", ["gcs", "http"])
def test_more_than_100_requests_at_once(crowded, kind):
    words = (
        ["storage=gcs", f"storage.endpoint={crowded.url}"] if kind == "gcs" else ["storage=fsspec"]
    )
    store = open_store(
        *words, "storage.retries=0", path="gs://b/p" if kind == "gcs" else crowded.url
    )
    with ThreadPoolExecutor(150) as pool:
        assert set(pool.map(store.read, [Read("a", 0, 4)] * 150)) == {b"1234"}


def test_gcs_bills_the_project_and_outlasts_a_passing_401(crowded):
    crowded.crowd, crowded.refusals = threading.Barrier(1), [True]
    words = [
        f"storage.endpoint={crowded.url}",
        "storage.requester_pays=true",
        "storage.project=mine",
    ]
    store, tally = open_store("storage=gcs", *words, path="gs://b/p"), Tally()
    assert store.read(Read("a", 0, 4), None, tally) == b"1234" and tally.retries == 1
    assert "userProject=mine" in crowded.paths[-1] and store._client().project != "mine"


def test_a_folder_that_is_served_over_http(tmp_path):
    class Ranges(SimpleHTTPRequestHandler):
        def __init__(self, *arguments):
            super().__init__(*arguments, directory=tmp_path)

        def send_head(self):
            if "Range" not in self.headers:
                return super().send_head()
            first, last = map(int, self.headers["Range"].removeprefix("bytes=").split("-"))
            self.send_response(206)
            self.end_headers()
            return BytesIO((tmp_path / self.path[1:]).read_bytes()[first : last + 1])

    (tmp_path / "table").mkdir()
    for number in range(2):
        write_table(tmp_path / f"table/{number}.parquet", 10, 5)
    with _Server(("127.0.0.1", 0), Ranges) as server:
        server.start()
        for name, rows in (("table", 20), ("table/1.parquet", 10)):
            path = f"dataset.path=http://127.0.0.1:{server.server_port}/{name}"
            result = dlexp.run(["dataset=parquet", "storage=fsspec", path, *QUICK[3:]])
            assert (result.error, result.epochs[0].samples) == (None, rows)


def test_a_buffered_file_system_fetches_only_the_range():
    fetched = []

    class File(AbstractBufferedFile):
        def _fetch_range(self, start, end):
            fetched.append(end - start)
            return bytes(end - start)

    class Buffered(fsspec.AbstractFileSystem):
        """A stand-in that is built as hf:// is."""

        def _open(self, path, mode="rb", **options):
            return File(self, path, mode, size=10**8, **options)

    fsspec.register_implementation("buffered", Buffered, clobber=True)
    assert len(open_store("storage=fsspec", path="buffered://a").read(Read("b", 9, 1000))) == 1000
    assert fetched == [1000]
