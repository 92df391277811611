"""Finding each other, with threads for nodes."""

import socket
from concurrent.futures import ThreadPoolExecutor

import pytest
from hypothesis import given
from hypothesis import strategies as st

from dlexp.cluster import rendezvous
from dlexp.cluster.launch import Launch
from dlexp.errors import DlexpError, UsageError
from tests.support import eventually

GOOD = {"MASTER_ADDR": "head", "MASTER_PORT": "29500", "WORLD_SIZE": "2", "RANK": "1"}


@pytest.mark.parametrize(
    ("name", "value"),
    [
        ("MASTER_ADDR", ""),
        ("MASTER_PORT", "tcp://x"),
        ("RANK", "2"),
        ("RANK", ""),
        ("WORLD_SIZE", "0"),
    ],
)
def test_a_bad_variable_is_named(name, value):
    with pytest.raises(UsageError, match=f"{name}(={value} is not a| is not set)"):
        Launch.find(GOOD | {name: value})


@given(st.sampled_from([*GOOD, "LOCAL_RANK", "LOCAL_WORLD_SIZE"]), st.text(max_size=4))
def test_any_text_gives_a_place_or_a_usage_error(name, value):
    try:
        launch = Launch.find(GOOD | {name: value})
    except UsageError as error:
        assert "MASTER_ADDR" in str(error)
    else:
        assert 0 <= launch.rank < launch.world


@pytest.fixture
def nodes(monkeypatch):
    monkeypatch.setattr(rendezvous, "_LEAST_JOIN_S", 0)
    with socket.create_server(("127.0.0.1", 0)) as free:
        port = free.getsockname()[1]

    def node(rank, world, work, timeout_s=20):
        launch = Launch(rank, world, "127.0.0.1", port)
        try:
            with rendezvous.joined(launch, {}, timeout_s, lambda: None) as team:
                return work(team)
        except DlexpError as error:
            return str(error)

    with ThreadPoolExecutor(4) as pool:
        yield port, lambda *arguments: pool.submit(node, *arguments)


def test_three_nodes_share_files_and_recover_from_a_failed_turn(nodes, tmp_path):
    port, launch = nodes
    (tmp_path / "0").mkdir()
    (tmp_path / "0/keys.npy").write_bytes(data := bytes(range(256)) * 70_000)

    def work(team):
        orders = team.instructions() if team.node else iter([{}, {}])
        with pytest.raises(DlexpError, match="no luck"), team.turn(next(orders)):
            if team.node == 2:
                raise DlexpError("no luck")
            team.gather("stale")
        with team.turn(next(orders)):
            team.share(tmp_path / str(team.node))
            answer = team.gather(team.node)
        assert not list(orders)
        return answer

    def knock():
        with socket.socket() as stranger:
            if stranger.connect_ex(("127.0.0.1", port)) == 0:
                return stranger.send(b"GET /health HTTP/1.1\r\nHost: node0\r\n\r\n")
        return None

    leader = launch(0, 3, work)
    eventually(knock)
    others = [launch(rank, 3, work) for rank in (1, 2)]
    assert [node.result() for node in (leader, *others)] == [[0, 1, 2]] * 3
    assert (tmp_path / "2/keys.npy").read_bytes() == data


@pytest.mark.slow
@pytest.mark.parametrize(
    ("ranks", "cause"),
    [
        ((0, 1), "RANK=2 of WORLD_SIZE=3 did not join"),
        ((0, 1, 1), "Two nodes have RANK=1"),
        ((1,), "Node 0 did not answer at 127.0.0.1"),
    ],
)
def test_an_incomplete_team_is_told_why(nodes, ranks, cause):
    started = [nodes[1](rank, 3, lambda team: "joined", 2) for rank in ranks]
    assert all(cause in node.result() for node in started)
