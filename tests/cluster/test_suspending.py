"""A job that is suspended as a whole, for longer than every timeout, goes on afterwards."""

import signal
import socket
import subprocess
import sys
import time

import pytest

from dlexp.cluster.transport import NodeConnection
from tests.support import eventually, read_until

TIMEOUT_S = 2
NODE = f"""
import sys
from dlexp.cluster import rendezvous
from dlexp.cluster.launch import Launch

rendezvous._LEAST_JOIN_S = 0
rank, port = map(int, sys.argv[1:])
print("ready", flush=True)
input()
said = []

def check():
    if not said:
        said.append(print("joining", flush=True))

with rendezvous.joined(Launch(rank, 2, "127.0.0.1", port), {{}}, {TIMEOUT_S}, check) as team:
    print("joined", flush=True)
    input()
    print(team.gather(rank), flush=True)
"""


def go_on(node):
    node.stdin.write("\n")
    node.stdin.flush()


def suspend(nodes):
    """Wake the nodes one after the other, as a scheduler does."""
    for node in nodes:
        node.send_signal(signal.SIGSTOP)
    time.sleep(TIMEOUT_S + 0.5)
    for node in nodes:
        node.send_signal(signal.SIGCONT)
        time.sleep(0.2)


@pytest.mark.slow
@pytest.mark.parametrize("first", [0, 1])
def test_nodes_join_and_stay_connected_across_a_suspension(first):
    with socket.create_server(("127.0.0.1", 0)) as free:
        port = free.getsockname()[1]
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "stderr": subprocess.STDOUT}
    early, late = nodes = [
        subprocess.Popen([sys.executable, "-c", NODE, str(rank), str(port)], text=True, **pipes)
        for rank in (first, 1 - first)
    ]
    try:
        for node in nodes:
            read_until(node, "ready")
        go_on(early)
        read_until(early, "joining")
        time.sleep(0.05)
        suspend(nodes)
        go_on(late)
        for node in nodes:
            read_until(node, "joined")
        suspend(nodes)
        for node in nodes:
            go_on(node)
        assert [node.communicate()[0] for node in nodes] == ["[0, 1]\n"] * 2
    finally:
        for node in nodes:
            node.kill()


def test_a_peer_that_is_silent_while_this_node_runs_is_still_given_up():
    with (
        socket.create_server(("127.0.0.1", 0)) as listener,
        socket.create_connection(listener.getsockname()) as connection,
    ):
        peer = NodeConnection(connection, "Node 1", timeout_s=0.3)
        assert "silent for 0.3 s" in eventually(lambda: peer.gone)
        peer.close()
