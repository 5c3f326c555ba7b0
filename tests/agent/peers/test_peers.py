import secrets
import socket
from concurrent.futures import ThreadPoolExecutor

import pytest

from jobkit.agent.peers.group import Peers
from jobkit.agent.peers.hub import Hub, Wire, hub_ports
from jobkit.model.resolved_job import ResolvedJob, Resources, Timeouts
from jobkit.model.run import Cause, Run, Submission
from jobkit.model.states import FailureKind
from tests.support.waiting import wait_until

pytestmark = pytest.mark.container


def new_run(nodes):
    job = ResolvedJob("test", ["true"], resources=Resources(nodes=nodes), timeouts=Timeouts(join=100))
    return Run("test-1", "/nowhere", 0, job, "", "local", [Submission(1, 1, 0, secrets.token_hex(8))])


def everywhere(function, items):
    with ThreadPoolExecutor(len(items)) as pool:
        return list(pool.map(function, items))


@pytest.fixture
def join():
    joined = []

    def join(run):
        joined.extend(everywhere(lambda node: Peers.join(run, node, "127.0.0.1", lambda: None), range(3)))
        return joined

    yield join
    for peers in reversed(joined):
        peers.close()


def test_nodes_that_fail_together_agree_on_one_first_cause(join):
    nodes = join(new_run(3))
    everywhere(lambda peers: peers.stop(Cause(FailureKind.ERROR, "failed", peers.node)), nodes)
    assert everywhere(lambda peers: peers.gather("end", peers.node * 10), nodes) == [{0: 0, 1: 10, 2: 20}] * 3
    assert nodes[0].cause is not None
    assert nodes[0].root_cause() == nodes[1].root_cause() == nodes[2].root_cause() == nodes[0].cause


def test_node_0_hands_on_a_gathering_in_one_write_to_each_node(join, monkeypatch):
    monkeypatch.setattr("jobkit.agent.peers.hub.PING_SECONDS", 600)  # a ping would take the parts along
    nodes, writes, send = join(new_run(3)), [], Wire.send_lines
    monkeypatch.setattr(Wire, "send_lines", lambda wire, lines: (writes.append(lines), send(wire, lines)))
    everywhere(lambda peers: peers.gather("all", None), nodes)
    assert [lines.count(b'"gather"') for lines in writes].count(3) == 2


def test_news_that_can_wait_arrives_unasked_and_keeps_its_place(join):
    nodes, heard = join(new_run(3)), []
    nodes[2].listen("news", lambda message: heard.append(message["number"]))
    nodes[1].broadcast("news", can_wait=True, number=1)
    nodes[1].broadcast("news", to=2, number=2)
    nodes[1].broadcast("news", can_wait=True, number=3)
    wait_until(lambda: len(heard) == 3)
    assert heard == [1, 2, 3]


def test_a_lost_node_ends_the_wait_for_it(join):
    nodes = join(new_run(3))
    nodes[2].close()
    assert everywhere(lambda peers: peers.gather("end", "here"), nodes[:2]) == [{0: "here", 1: "here"}] * 2
    assert (nodes[1].cause.kind, nodes[1].cause.node) == ("interruption", 2)


def test_an_error_is_put_down_to_a_node_that_had_already_vanished(join, monkeypatch):
    nodes = join(new_run(3))
    monkeypatch.setattr(nodes[2], "broadcast", lambda *_, **__: None)  # as silent as a node without power
    nodes[1].stop(Cause(FailureKind.ERROR, "all-reduce timed out", 1))
    wait_until(lambda: nodes[0].cause)
    nodes[2].close()
    everywhere(lambda peers: peers.gather("end", None), nodes[:2])
    assert (nodes[0].root_cause().kind, nodes[0].root_cause().node) == ("interruption", 2)


def test_another_run_on_the_first_port_is_no_obstacle(join):
    run = new_run(3)
    same_ports = format(int(run.submission.token, 16) + 12000, "x")
    assert hub_ports(same_ports) == hub_ports(run.submission.token)
    other = Hub("127.0.0.1", same_ports, 2, 60)
    with socket.create_connection(("127.0.0.1", hub_ports(same_ports)[0])) as stranger:
        stranger.sendall(b"GET / HTTP/1.1\r\n\r\n")
        assert everywhere(lambda peers: len(peers.gather("all", None)), join(run)) == [3, 3, 3]
    assert 1 in other.missing()
    other.close()
