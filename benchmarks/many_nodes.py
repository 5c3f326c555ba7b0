"""What grows with the number of nodes: python -m benchmarks.many_nodes

Each run has real agents on this machine, with one rank that prints a line every 2 s, and one `jobkit wait`.
The runs start one after another, and their steady state is then counted over the same seconds, so all meet the
same load. Times are CPU times. A proxy in front of MinIO counts requests and bytes, and limits the input's speed.
"""

import argparse
import json
import os
import random
import statistics
import subprocess
import tempfile
import threading
import time
import zlib
from contextlib import ExitStack
from pathlib import Path

import psutil

from benchmarks.chatter import REPOSITORY, SETTLING_SECONDS, Bench, Meter, peak_megabytes
from benchmarks.transfer_rig import markdown
from jobkit.runstore.feed import PAGES_KEPT
from jobkit.runstore.streams import MERGE_EVERY
from tests.support.cli import JOBKIT
from tests.support.minio import Minio
from tests.support.waiting import wait_until

INPUT_SIZES = [10 << 20, *[32 << 10] * 64]
BUCKET_RATE = 25e6
CHUNK_SECONDS = 180  # a node stores each log once in this time
CLUSTER, WEEK_MINUTES = 128, 7 * 24 * 60

RANK = """
import os, time, zlib
flags, data, crc = os.environ["FLAGS"], os.environ["JOBKIT_INPUT_DATA"], 0
for name in sorted(os.listdir(data)):
    with open(f"{data}/{name}", "rb") as file:
        while chunk := file.read(1 << 16):
            crc = zlib.crc32(chunk, crc)
print(crc)
os.symlink(f"/proc/{os.getppid()}", f"{flags}/node-{os.environ['NODE_RANK']}")
while not os.path.exists(f"{flags}/end"):
    print(time.time())
    time.sleep(2)
"""

INPUT = "Start: the input's bytes from the bucket, times"
START_REQUESTS = "Start: requests"
START_CPU = "Start: node 0's CPU, s"
START_CPU_OF_OTHERS = "Start: another node's CPU, s"
REQUESTS = "Steady: requests a minute"
MOVED = "Steady: MB a minute, both ways"
CPU = "Steady: node 0's CPU, % of a core"
CPU_OF_OTHERS = "Steady: another node's CPU, % of a core"
SUMMARY = "Steady: the summary, KB"
GROWTH = "Steady: node 0's memory at the end less that at the beginning, MB"
MEMORY = "Node 0's peak memory, MB"
END_REQUESTS = "End: requests"
OBJECTS = "End: objects, without the feed and the logs"
CHUNKS = "Steady: chunks of logs a minute"


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--sizes", type=int, nargs="+", default=[8, 16, 32, 64], help="the runs' nodes")
    options = parser.parse_args()
    if len(set(options.sizes)) < 2 or min(options.sizes) < 2:
        parser.error("It takes two sizes or more, each of two nodes or more.")
    for name in [name for name in os.environ if name.startswith(("JOBKIT_", "AWS_"))]:
        del os.environ[name]
    os.environ.pop("PYTHONDONTWRITEBYTECODE", None)  # an installed package has its bytecode
    with tempfile.TemporaryDirectory() as name, Minio(Path(name)) as minio, ExitStack() as stack:
        data = Data(minio)
        first = Bench(minio, REPOSITORY)
        with first.running(RANK.partition("os.symlink")[0], "--nodes", 2, settings=data.settings) as (run, _):
            first.jobkit("wait", run)
        runtime = first.cache / "jobkit/runtime"
        runs = [Run(stack, minio, data, runtime, size) for size in sorted(set(options.sizes), reverse=True)]
        time.sleep(SETTLING_SECONDS / 2)
        for run in runs:
            run.begin_counting()
        time.sleep(CHUNK_SECONDS)
        for run in runs:
            run.end_counting()
        for run in runs:
            run.finish()
    print(report({run.size: run.figures for run in reversed(runs)}))


class Data:
    """The input of all runs."""

    def __init__(self, minio):
        bucket, dice, self.crc = minio.new_bucket(), random.Random(0), 0
        for number, content in enumerate(map(dice.randbytes, INPUT_SIZES)):
            minio.client.put_object(Bucket=bucket, Key=f"data/{number:03}", Body=content)
            self.crc = zlib.crc32(content, self.crc)
        self.settings = f"inputs: {{data: 's3://{bucket}/data'}}"


class Run:
    """One run, which has started when this returns, and its figures."""

    def __init__(self, stack, minio, data, runtime, size):
        self.size, self._data = size, data
        bench = self._bench = Bench(minio, REPOSITORY)
        for node in range(size):  # or the two cores would compile the agent for each node
            link = bench.cache / (f"jobkit/node-{node}" if node else "") / "jobkit/runtime"
            link.parent.mkdir(parents=True, exist_ok=True)
            link.symlink_to(runtime)
        meter = self._meter = stack.enter_context(LimitingMeter(minio))
        running = bench.running(RANK, "--nodes", size, meter=meter, settings=data.settings)
        self._id, self._flags = stack.enter_context(running)
        self._follower = subprocess.Popen(
            [*JOBKIT, "wait", self._id],
            stdout=subprocess.DEVNULL,
            stderr=subprocess.DEVNULL,
            **bench.options(meter),
        )
        stack.callback(self._follower.kill)
        wait_until(self._has_started, f"{size} ranks to start", timeout=600)
        self._agents = [psutil.Process(int((self._flags / f"node-{n}").readlink().name)) for n in range(size)]
        own, *others = self._cpu_seconds()
        self.figures = {
            INPUT: meter.input_bytes / sum(INPUT_SIZES),
            START_REQUESTS: meter.take()[0],
            START_CPU: own,
            START_CPU_OF_OTHERS: statistics.median(others),
        }

    def begin_counting(self):
        self._meter.take()
        self._before = time.monotonic(), self._cpu_seconds(), self._agents[0].memory_info().rss

    def end_counting(self):
        began, cpu_before, memory_before = self._before
        seconds = time.monotonic() - began
        own, *others = (now - before for now, before in zip(self._cpu_seconds(), cpu_before, strict=True))
        chunks = sum("/logs/" in key for key in self._meter.keys("PUT"))
        asked, moved = self._meter.take()
        self.figures |= {
            REQUESTS: asked * 60 / seconds,
            CHUNKS: chunks * 60 / seconds,
            MOVED: moved * 60 / seconds / 1e6,
            SUMMARY: len(self._meter.summary) / 1e3,
            CPU: 100 * own / seconds,
            CPU_OF_OTHERS: 100 * statistics.median(others) / seconds,
            GROWTH: (self._agents[0].memory_info().rss - memory_before) / (1 << 20),
            MEMORY: peak_megabytes(Path(f"/proc/{self._agents[0].pid}")),
        }
        (self._flags / "end").touch()

    def finish(self):
        """Raise unless the first attempt succeeds without a notice, and each node had the right bytes."""
        self._follower.wait(600)
        status = json.loads(self._bench.jobkit("status", self._id, "--json", code=None))
        assert (status["state"], status["attempt"], status["notices"]) == ("succeeded", 1, []), status
        words = self._bench.jobkit("logs", self._id).split()
        assert words.count(str(self._data.crc)) == self.size, "Some node's log lacks the input's checksum."
        pages = self._bench.minio.client.get_paginator("list_objects_v2").paginate(Bucket=self._bench.bucket)
        keys = [item["Key"] for page in pages for item in page["Contents"]]
        self.figures |= {
            END_REQUESTS: self._meter.take()[0],
            OBJECTS: sum("/feed/" not in key and "/logs/" not in key for key in keys),
        }

    def _has_started(self):
        assert self._follower.poll() is None, self._bench.jobkit("status", self._id, code=None)
        return len(list(self._flags.glob("node-*"))) == self.size

    def _cpu_seconds(self):
        return [sum(agent.cpu_times()[:2]) for agent in self._agents]


class LimitingMeter(Meter):
    """Also counts the input's bytes, and serves them at `BUCKET_RATE` in all."""

    def __init__(self, minio):
        super().__init__(minio)
        self.input_bytes, self._turn = 0, threading.Lock()

    def _count(self, request, reply):
        super()._count(request, reply)
        if request.key.startswith("data/"):
            with self._turn:
                self.input_bytes += len(reply.body)
                time.sleep(len(reply.body) / BUCKET_RATE)


def report(figures):
    """The figures by the number of nodes, and what the straight line through each gives for a large cluster."""
    sizes, rows, line = list(figures), [], {}
    for name in figures[sizes[0]]:
        values = [own[name] for own in figures.values()]
        slope, intercept = statistics.linear_regression(sizes, values)
        line[name] = max(intercept + slope * CLUSTER, *values)  # noise must not make a level row fall
        rows.append([name, *(f"{value:,.{2 if value < 10 else 0}f}" for value in [*values, line[name]])])
    chunks = line[CHUNKS] * WEEK_MINUTES
    merges = chunks / MERGE_EVERY
    deletions = chunks - merges  # of the chunks that a merge replaces
    requests = line[START_REQUESTS] + line[REQUESTS] * WEEK_MINUTES + deletions + line[END_REQUESTS]
    objects = line[OBJECTS] + PAGES_KEPT + merges + CLUSTER * MERGE_EVERY
    return (
        markdown("Measured", ["Nodes", *map(str, sizes), f"{CLUSTER}, estimated"], rows)
        + f"\n\nAn estimate for {CLUSTER} such nodes and a week, without checkpoints: {requests / 1e6:.2f} million "
        f"requests, at most {objects:,.0f} objects, and {line[MOVED] * WEEK_MINUTES / 1e3:,.0f} GB moved besides the "
        f"input. Node 0 takes {line[CPU]:.1f}% of a core and {line[MEMORY]:.0f} MB."
    )


if __name__ == "__main__":
    main()
