"""Voters settle on one file in whatever order the bucket serves them, and whenever one of them dies."""

import random
import threading

import pytest

from jobkit.runstore.agreement import fetch_agreed
from jobkit.storage.api import Storage


class TurnTaking(Storage):
    """Lists and writes only when it is given a turn."""

    def __init__(self, idle):
        super().__init__()
        self.turn, self.idle, self.dies, self.done = threading.Semaphore(0), idle, False, False

    def pause(self):
        self.idle.release()
        self.turn.acquire()
        if self.dies:
            raise InterruptedError

    def list(self, url):
        self.pause()
        return super().list(url)

    def write_bytes(self, url, data):
        self.pause()
        super().write_bytes(url, data)


@pytest.mark.parametrize("seed", range(40))
def test_all_voters_get_one_of_the_proposals(tmp_path, seed):
    chance, idle, got = random.Random(seed), threading.Semaphore(0), []

    def vote(storage, number):
        path = tmp_path / str(number)
        try:
            fetch_agreed(storage, str(tmp_path / "shared"), path, lambda: path.write_text(str(number)))
            got.append(path.read_text())
        except InterruptedError:
            pass
        finally:
            storage.done = True
            idle.release()

    voters = [TurnTaking(idle) for _ in range(4)]
    for number, voter in enumerate(voters):
        threading.Thread(target=vote, args=(voter, number), daemon=True).start()
        idle.acquire()
    while not all(voter.done for voter in voters):
        voter = chance.choice([voter for voter in voters if not voter.done])
        voter.dies = voter is voters[0] and chance.random() < 0.1
        voter.turn.release()
        idle.acquire()
    assert len(got) >= 3 and set(got) in [{"0"}, {"1"}, {"2"}, {"3"}]
