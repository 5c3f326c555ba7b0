import itertools
import json
import os
import random
import threading
import time
from concurrent.futures import ThreadPoolExecutor

import pytest

from jobkit.errors import StorageError
from jobkit.staging.cache import datasets
from jobkit.staging.cache.datasets import prune
from jobkit.staging.pack import pack
from jobkit.staging.sync import sync
from jobkit.storage.download import PART
from tests.support.fault_proxy import error_reply
from tests.support.staging import dataset, noise, read_tree, write_tree
from tests.support.waiting import wait_until

pytestmark = pytest.mark.slow


def result_of(process):
    out, err = process.communicate(timeout=300)
    assert process.returncode == 0, err
    return json.loads(out)


def test_32_processes_fetch_each_object_once(bucket, start_sync):
    files = bucket.put(dataset(60))
    one_node = {"RANK_SIZE": 24, "LOCAL_WORLD_SIZE": 24, "JOBKIT_LEADER_WAIT": 300}
    ranks = [{"RANK_ID": n, **one_node} for n in range(24)]
    results = list(map(result_of, [start_sync(bucket.url, **env) for env in [*ranks, *[{}] * 8]]))
    assert bucket.proxy.keys() == {"data/" + name: 1 for name in files}
    assert sorted(result["copied_files"] for result in results) == [0] * 31 + [60]
    assert [result["copied_files"] for result in results[1:24]] == [0] * 23
    ((path, count),) = {(result["path"], result["files"]) for result in results}
    assert (read_tree(path), count) == (files, 60)


def test_nodes_that_share_the_destination_but_not_the_cache(bucket, start_sync, tmp_path):
    files = bucket.put(dataset(60))
    bucket.proxy.delay = 0.1
    nodes = [start_sync(bucket.url, tmp_path / "shared", JOBKIT_CACHE=tmp_path / name) for name in "abc"]
    assert [result_of(node)["files"] for node in nodes] == [60] * 3
    assert set(bucket.proxy.keys().values()) == {1}
    assert read_tree(tmp_path / "shared") == files


def test_a_refusal_fails_every_rank_with_its_reason(bucket, start_sync):
    bucket.put(dataset(8))
    denied = error_reply(403, "AccessDenied", "no reading today")
    bucket.proxy.rule = lambda request: denied if request.key.endswith("3.bin") else None
    for rank in [start_sync(bucket.url, RANK_ID=n, JOBKIT_LEADER_WAIT=2) for n in (2, 1, 0)]:
        out, err = rank.communicate(timeout=300)
        assert (rank.returncode, out) == (1, "")
        assert "00003.bin" in err and "AccessDenied" in err and "Traceback" not in err


class Waiter:
    """A rank that reads the dataset the moment that the barrier lets it."""

    def __init__(self, source, dest):
        self.notices, self.phases = [], []
        pool = ThreadPoolExecutor(1)
        self.files = pool.submit(self._read, source, dest)
        pool.shutdown(wait=False)

    def _read(self, source, dest):
        report = {"on_progress": lambda now: self.phases.append(now.phase), "on_notice": self.notices.append}
        result = sync(source, dest, copier=False, **report)
        files = read_tree(result.path)
        result.release()
        return files

    def reach_barrier(self):
        wait_until(lambda: "waiting" in self.phases or self.files.done())


def event_at_request(proxy, number):
    reached, numbers = threading.Event(), itertools.count(1)
    proxy.rule = lambda _: reached.set() if next(numbers) >= number else None
    return reached


def test_kill_9_of_the_copier_at_50_random_moments(bucket, start_sync, tmp_path, monkeypatch):
    """Cache and DEST, fresh and updated, loose and packed, with a waiter that comes before or after."""
    draw, files, taken_over = random.Random(3), bucket.put(dataset(16, 2000)), 0
    for turn in range(50):
        is_packed, is_early = turn % 5 == 4, turn % 7 != 0
        source = bucket.url + "-packed" * is_packed
        dest = str(tmp_path / f"dest{turn // 4}-{is_packed}") if turn % 2 else None
        monkeypatch.setenv("JOBKIT_CACHE", str(tmp_path / f"cache{turn // 4}"))
        monkeypatch.setenv("JOBKIT_LEADER_WAIT", "300" if is_early else "0.1")
        gone = draw.choice(sorted(files))
        bucket.remove(gone)
        del files[gone]
        changed = [f"new{turn}/x", *draw.sample(sorted(files), 4)]
        files.update(bucket.put({name: noise(2000, f"{turn}{name}") for name in changed}))
        if is_packed:
            pack(bucket.url, source, shard_size=8000)
        if is_early:
            waiter = Waiter(source, dest)
            waiter.reach_barrier()
        # Counted from a request, so that the moment falls in the copy on a machine of any speed.
        reached = event_at_request(bucket.proxy, draw.randint(1, 5))
        copier = start_sync(source, *filter(None, [dest]))
        assert reached.wait(120), copier.communicate()
        time.sleep(draw.uniform(0, 0.015))
        copier.kill()
        if not is_early:
            waiter = Waiter(source, dest)
        assert waiter.files.result(timeout=120) == files, f"turn {turn}"
        taken_over += any("takes over" in notice for notice in waiter.notices)
    print(f"taken over in {taken_over} of 50")
    assert taken_over >= 10  # in the other turns the copier had just finished, or the waiter came late


def test_a_killed_copy_of_a_large_file_goes_on_from_its_parts(bucket, start_sync, tmp_path, private_home):
    files = bucket.put({"large": noise(1 << 20) * (PART >> 20) + b"tail", "small": b"s"})
    bucket.proxy.rule = lambda request: (
        "stall" if f"bytes={PART}-" in request.headers.get("Range", "") else None
    )
    copier = start_sync(bucket.url, tmp_path / "dest")
    wait_until(lambda: any(path.read_text().count("\n") == 2 for path in private_home.rglob("*.ranges")))
    wait_until((tmp_path / "dest/small").exists)
    copier.kill()
    copier.wait()
    assert os.listdir(tmp_path / "dest") == ["small"]
    bucket.proxy.rule = None
    bucket.proxy.requests.clear()
    sync(bucket.url, str(tmp_path / "dest"))
    assert bucket.proxy.keys() == {"data/large": 1}
    assert read_tree(tmp_path / "dest") == files


def test_readers_see_one_whole_version_while_it_is_updated_and_pruned(tmp_path):
    source, root, stop = str(tmp_path / "pack"), str(datasets.cache_root()), threading.Event()
    versions = [{**dataset(6), f"only-in-{n}": b"", "version": bytes([n])} for n in range(8)]

    def read_again_and_again():
        seen = 0
        while not stop.is_set() or not seen:
            try:
                result = sync(source)
            except StorageError:
                continue  # the pack was replaced during the copy, which is reported
            before = read_tree(result.path)
            time.sleep(0.02)
            assert before == read_tree(result.path) == versions[before["version"][0]]
            result.release()
            seen += 1

    def publish(number):
        pack(write_tree(tmp_path / str(number), versions[number]), source)

    publish(0)
    with ThreadPoolExecutor(4) as pool:
        readers = [pool.submit(read_again_and_again) for _ in range(4)]
        try:
            for number in range(1, len(versions)):
                publish(number)
                for _ in range(10):
                    prune(root)
                    time.sleep(0.02)
        finally:
            stop.set()
    for reader in readers:
        reader.result()
    assert read_tree(sync(source).path) == versions[-1]
