"""Pieces between real servers over TLS, in one process."""

import pickle
import random
import socket
import ssl
import threading
from collections import Counter
from contextlib import ExitStack, closing
from types import SimpleNamespace

import pytest

from jobkit.agent.peers import asking, link
from jobkit.agent.peers.asking import PeerRelay
from jobkit.agent.peers.experience import Experience
from jobkit.agent.peers.serving import PieceServer, Shelf
from jobkit.client.submit.peer_key import make_key
from jobkit.storage.api import Storage
from jobkit.storage.relay import PIECE, Extent, groups
from jobkit.storage.store import ObjectInfo
from jobkit.storage.transfer import download_many
from tests.support.staging import write_tree

KEY = make_key()
CONTENT = random.Random(0).randbytes(3 * PIECE + 5)


@pytest.fixture
def nodes(tmp_path):
    """Three nodes that may serve what is under data/, and count the bytes that they fetch."""
    files = {f"data/{number}": b"%d" % number * number for number in range(100)}
    write_tree(tmp_path, {**files, "data/large": CONTENT, "private": b"private"})
    plain, fetched, notices = Storage(), Counter(), []

    def origin(piece):
        contents = [plain.read_extent(extent) for extent in piece]
        fetched.update({extent: len(content.data) for extent, content in zip(piece, contents, strict=True)})
        return contents, False

    with ExitStack() as stack:
        servers = [stack.enter_context(closing(PieceServer(KEY, "127.0.0.1"))) for _ in range(3)]
        for node, server in enumerate(servers):
            server.serve(Shelf(tmp_path / f"shelf-{node}", 64 << 20, origin), lambda one: "/data/" in one.url)
        addresses = [server.address for server in servers]

        def relay(key=KEY, overlaps=False):
            return stack.enter_context(closing(PeerRelay(key, addresses, 0, plain, overlaps, notices.append)))

        def extent(name):
            url = f"file://{tmp_path}/{name}"
            return Extent(url, plain.stat(url).version, 0, PIECE)

        yield SimpleNamespace(**locals())


def test_many_readers_cost_each_byte_once(nodes, tmp_path):
    data = tmp_path / "data"
    for reader in range(3):
        storage = Storage(relay=pickle.loads(pickle.dumps(nodes.relay())))
        download_many(storage, str(data), storage.list(str(data)), tmp_path / f"copy-{reader}")
        storage.relay.close()
        for file in data.iterdir():
            assert (tmp_path / f"copy-{reader}" / file.name).read_bytes() == file.read_bytes()
    assert sum(nodes.fetched.values()) == sum(file.stat().st_size for file in data.iterdir())


def test_ranges_that_overlap_share_their_pieces(nodes):
    storage, (url, version, _, _) = Storage(relay=nodes.relay(overlaps=True)), nodes.extent("data/large")
    for start, length in [(0, PIECE + 1), (7, 2 * PIECE), (PIECE + 9, 3 * PIECE)]:
        assert storage.read_range(url, start, length, version) == CONTENT[start : start + length]
    assert sum(nodes.fetched.values()) == len(CONTENT)


def test_a_stream_can_be_glanced_at_and_sought_in(nodes):
    url, version, _, _ = nodes.extent("data/large")
    with Storage(relay=nodes.relay()).open(url, ObjectInfo("", 0, version, 0)) as stream:
        assert stream.read(512) == CONTENT[:512] and sum(nodes.fetched.values()) < PIECE
        assert stream.read() == CONTENT[512:]
        stream.seek(PIECE + 3)
        assert stream.read() == CONTENT[PIECE + 3 :]


def test_only_the_runs_nodes_get_pieces_and_only_listed_ones(nodes):
    listed = nodes.extent("data/large")
    assert nodes.relay().ask(1, [listed])[0].data == CONTENT[:PIECE]
    assert nodes.relay().ask(1, [nodes.extent("private")]) is None
    assert nodes.relay().ask(1, [listed._replace(length=PIECE + 1)]) is None
    assert nodes.relay(make_key()).ask(1, [listed]) is None
    keyless = ssl.SSLContext(ssl.PROTOCOL_TLS_CLIENT)
    keyless.check_hostname, keyless.verify_mode = False, ssl.CERT_NONE
    with pytest.raises(OSError), keyless.wrap_socket(
        socket.create_connection(nodes.addresses[1])
    ) as stranger:
        stranger.sendall(link.frame([listed]))
        link.receive(stranger, 1)
    assert list(nodes.fetched) == [listed]


@pytest.mark.parametrize("fault", ["dead", "silent", "slow", "wrong", "cut short"])
def test_the_bucket_serves_what_a_peer_does_not(nodes, tmp_path, monkeypatch, fault):
    extent, relay, ended = nodes.extent("data/large"), nodes.relay(), threading.Event()
    home = relay.home_of([extent])
    if fault in ("wrong", "cut short"):
        relay.read(extent)
        (piece,) = (tmp_path / f"shelf-{home}").iterdir()
        piece.write_bytes(bytes(PIECE if fault == "wrong" else 9))
        relay = nodes.relay()
    else:
        server = nodes.stack.enter_context(closing(PieceServer(KEY, "127.0.0.1")))
        nodes.addresses[home] = server.address
        if fault == "dead":
            server.close()
        if fault == "slow":
            server.serve(Shelf(tmp_path / "slow", 0, lambda _: ended.wait()), lambda _: True)
    monkeypatch.setattr(link, "BEAT_SECONDS", 0.01)
    monkeypatch.setattr(asking, "GRACE_SECONDS", 0.2)
    monkeypatch.setattr("jobkit.agent.peers.experience._FIRST_PIECE_SECONDS", 0)
    for _ in range(2):
        assert relay.read(extent).data == CONTENT[:PIECE]
    ended.set()
    assert len(nodes.notices) == 1 and f"from node {home}" in nodes.notices[0]


def test_a_shelf_keeps_only_the_newest_pieces(nodes, tmp_path):
    shelf = Shelf(tmp_path / "small", PIECE + (1 << 20), nodes.origin)
    for start in (0, PIECE, PIECE, 0):
        shelf.order((nodes.extent("data/large")._replace(start=start),)).result()
    assert len(list((tmp_path / "small").iterdir())) == 1
    assert sorted(nodes.fetched.values()) == [PIECE, 2 * PIECE]


def pieces_until_the_turn(experience):
    """How many pieces a reader takes from nodes that need ten times as long as the bucket."""
    count = 0
    while count < 1000 and not experience.prefers_bucket():
        experience.compare(seconds=0.5, waited=0, bucket_seconds=0.05, size=PIECE)
        count += 1
    return count


def test_a_reader_turns_to_a_faster_bucket_for_a_while():
    now = [0.0]
    experience = Experience(0, lambda: now[0])
    for _ in range(1000):
        experience.compare(seconds=0.8, waited=0.3, bucket_seconds=0.3, size=PIECE)
    assert 0 < pieces_until_the_turn(experience) < 10
    for _ in range(1000):
        experience.note_direct(0.1, PIECE)
    assert experience.prefers_bucket()
    now[0] += 11
    assert not experience.prefers_bucket()


def test_a_bucket_that_is_fast_only_for_the_homes_is_tried_less_and_less():
    experience, waits = Experience(0, lambda: 0), []
    for _ in range(3):
        waits.append(pieces_until_the_turn(experience))
        experience.note_direct(2.0, PIECE)
        assert not experience.prefers_bucket()
    assert waits[1] > 4 * waits[0] and waits[2] > 4 * waits[1]


def test_a_reader_that_has_turned_to_the_bucket_times_it(nodes, monkeypatch):
    relay, extent = nodes.relay(), nodes.extent("data/large")
    monkeypatch.setattr("jobkit.agent.peers.experience._REGRETTED_SECONDS", float("-inf"))
    pieces_until_the_turn(relay._experience)
    assert relay.read(extent).data == CONTENT[:PIECE] and not nodes.fetched
    assert relay.read(extent).data == CONTENT[:PIECE] and nodes.fetched


def test_a_pieces_memory_is_used_again_only_when_all_of_it_is_let_go(nodes):
    relay, extent = nodes.relay(), nodes.extent("data/large")
    kept = relay.read(extent).data[5:9]
    for start in (PIECE, 2 * PIECE):
        assert relay.read(extent._replace(start=start)).data == CONTENT[start : start + PIECE]
    assert kept == CONTENT[5:9] and len(relay._spare_memory) == 1


def test_a_slow_bucket_is_not_held_against_a_peer_but_a_dead_network_is_given_up():
    experience = Experience(0)
    experience.note_piece(1, 30.0)
    assert experience.patience_with(2) > 60
    for node in (1, 2, 3):
        assert not experience.has_lost_the_network()
        experience.note_failure(node)
    assert experience.has_lost_the_network()


def test_a_bucket_that_slows_down_for_all_is_not_held_against_one():
    now = [0.0]
    experience = Experience(0, lambda: now[0])
    experience.note_piece(1, 0.1)
    with experience.waiting_for(1):
        now[0] = 10
        assert experience.patience_with(2) > 10
    assert experience.patience_with(2) < 1


def test_a_peer_that_is_always_a_little_late_is_left_out():
    experience = Experience(0)
    for _ in range(4):
        assert not experience.shuns(2)
        experience.note_piece(1, 0.1)
        experience.note_piece(2, 2.0)
    assert experience.shuns(2) and not experience.shuns(1)


def test_readers_that_skip_a_file_still_agree_on_most_groups():
    objects = [ObjectInfo(f"{number}.jpg", 1000, "", 0) for number in range(2000)]
    whole = list(groups(objects))
    assert sum(group not in whole for group in groups(objects[1:])) == 1
