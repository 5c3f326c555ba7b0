"""What nodes that share their data ask of a MinIO bucket: python -m benchmarks.peers [ROW...]

The nodes are local and have a cache each. A time runs from `jobkit submit` until the last node's script starts,
and every script then checks all its bytes. The baseline "alone" is the same nodes without the key that lets them share.
"""

import argparse
import asyncio
import os
import random
import re
import ssl
import statistics
import subprocess
import tempfile
import threading
import time
import zlib
from collections import Counter
from pathlib import Path

import psutil
import trustme
import yaml

from jobkit.model.run import PEER_KEY_VARIABLE
from jobkit.storage.disk import remove_tree
from tests.support.cli import jobkit
from tests.support.minio import Minio
from tests.support.programs import conda_program

MIB = 1 << 20
ALONE = {PEER_KEY_VARIABLE: ""}
ONE_RESTART = {"after": ["error"], "times": 1}

READING = """
import os, pathlib, time, zlib
began, crc = time.time(), 0
flags = pathlib.Path(os.environ["FLAGS"])
(flags / f"began-{os.environ['NODE_RANK']}").write_text(str(began))
while len(list(flags.glob("began-*"))) < int(os.environ["NNODES"]):
    time.sleep(0.2)
for file in sorted(pathlib.Path(os.environ["JOBKIT_INPUT_DATA"]).rglob("*.bin")):
    with file.open("rb") as stream:
        while chunk := stream.read(1 << 16):
            crc = zlib.crc32(chunk, crc)
assert str(crc) == os.environ["CRC"]
"""
RESTARTING = """
import os, random, shutil, sys, time
from pathlib import Path
from jobkit import job
node, nodes, size = (int(os.environ[name]) for name in ("NODE_RANK", "NNODES", "SIZE"))
if os.environ.get("JOBKIT_RESUME"):
    files = [Path(os.environ["JOBKIT_RESUME"], f"rank_{other}.pt") for other in range(nodes)]
    sys.exit(any(file.read_bytes() != random.Random(n).randbytes(size) for n, file in enumerate(files)))
file = job.output_dir() / f"step-1/rank_{node}.pt"
file.parent.mkdir()
file.write_bytes(random.Random(node).randbytes(size))
job.commit(file, name="step-1", step=1, shards=nodes, wait=600)
time.sleep(3600 if node != nodes - 1 else 3)
if os.environ["REPLACE"] == "yes":
    shutil.rmtree(job.output_dir())
sys.exit(1)
"""


def main():
    rows = {"limited": (limited, 1024), "kinds": (kinds, 48), "restart": (restart, 72), "fast": (fast, 128)}
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("rows", nargs="*", metavar="ROW", help=f"any of {', '.join(rows)}; by default all")
    parser.add_argument("--nodes", type=int, default=8)
    parser.add_argument("--size", type=int, help="of the data, in MiB; by default each row has its own")
    parser.add_argument("--rate", type=float, default=25, help="of the limited bucket, in MB/s")
    parser.add_argument("--rounds", type=int, default=3, help="for the row `fast`")
    parser.add_argument("--plain", action="store_true", help="no TLS to the bucket in the row `fast`")
    options = parser.parse_args()
    if not rows.keys() >= set(options.rows):
        parser.error(f"The rows are {', '.join(rows)}.")
    for name in [name for name in os.environ if name.startswith(("JOBKIT_", "AWS_"))]:
        del os.environ[name]
    os.environ.pop("PYTHONDONTWRITEBYTECODE", None)  # an installed package has its bytecode
    for row, size in map(rows.get, options.rows or rows):
        tls = row is fast and not options.plain  # in the other rows, the gate speaks it
        with tempfile.TemporaryDirectory() as name, Minio(Path(name), tls=tls) as minio:
            for line in row(
                Cluster(minio, options.nodes, is_gated=row is not fast), options.size or size, options
            ):
                print(line, flush=True)


def limited(cluster, size, options):
    """The targets are at most 1.1 times the dataset from the bucket, and 5 times the speed of s5cmd."""
    data = cluster.dataset(size * MIB)
    cluster.gate.rate = options.rate * 1e6
    seconds, served = cluster.stage(data, data.url)
    yield f"{size} MiB at {options.rate:g} MB/s, jobkit: {seconds:.1f} s, {served:.3f}x from the bucket"
    cluster.wipe()
    theirs, served = cluster.s5cmd(data)
    yield f"  {cluster.nodes} s5cmd at once: {theirs:.1f} s, {served:.3f}x; jobkit is {theirs / seconds:.1f}x as fast"


def kinds(cluster, size, options):
    """The dataset in each form: alone, together with no cache, and together with only the last node's."""
    data = cluster.dataset(size * MIB)
    cluster.jobkit("pack", data.folder, f"{data.url}-packed")
    for suffix, command in (("tar", ["tar", "cf"]), ("zip", ["python3", "-m", "zipfile", "-c"])):
        subprocess.run([*command, f"../data.{suffix}", "large", "small"], cwd=data.folder, check=True)
        cluster.jobkit("sync-data", f"{data.folder}.{suffix}", f"{data.url}.{suffix}")
    for kind, suffix in {"loose files": "", "a pack": "-packed", "a tar": ".tar", "a zip": ".zip"}.items():
        served = []
        for variables, keep in ((ALONE, None), ({}, None), ({}, cluster.nodes - 1)):
            cluster.wipe(keep)
            # A limit cannot change what nodes read alone, and would only make them take longer.
            cluster.gate.rate = float("inf") if variables else options.rate * 1e6
            served.append(cluster.stage(data, data.url + suffix, "." in suffix, variables)[1])
        alone, cold, warm = served
        yield (
            f"{size} MiB as {kind}: {cold:.3f}x from the bucket, and {warm:.3f}x if one node has it cached; "
            f"alone {alone:.3f}x"
        )


def restart(cluster, size, _):
    """The targets are under 1% of the checkpoint, and with one node replaced only that node's part."""
    part = size * MIB // cluster.nodes
    lost = f"with one node replaced, whose part is {1 / cluster.nodes:.1%}"
    for replace, what in (("no", "on surviving disks"), ("yes", lost)):
        shares = []
        for variables in ({}, ALONE):
            cluster.run(RESTARTING, {"SIZE": str(part), "REPLACE": replace}, variables, restart=ONE_RESTART)
            served = cluster.gate.take()
            read = sum(
                count for request, count in served.items() if re.match(rb"GET \S*/checkpoints/", request)
            )
            shares.append((read / (part * cluster.nodes), served.total() - read))
        (together, rest), (alone, _) = shares
        yield (
            f"a restart from {size} MiB {what}: the bucket serves {together:.3%} of it; alone {alone:.1%}. "
            f"All other answers of both attempts are {rest / 1e6:.1f} MB"
        )


def fast(cluster, size, options):
    """MinIO with nothing in front of it. The target is to be no slower together than alone."""
    data, minio = cluster.dataset(size * MIB), psutil.Process(cluster.minio.process.pid)
    ways = {"alone": ALONE, "together": {}, "alone again, the control": ALONE}
    times, served = {way: [] for way in ways}, {way: [] for way in ways}
    cluster.stage(data, data.url)  # a warm-up
    for number in range(options.rounds):
        for way in (list(ways) * 2)[number % len(ways) :][: len(ways)]:
            cluster.wipe()
            before = minio.io_counters().write_chars
            times[way].append(cluster.stage(data, data.url, node_variables=ways[way])[0])
            served[way].append((minio.io_counters().write_chars - before) / data.size)
    for way, own in times.items():
        seconds = statistics.median(own)
        yield (
            f"{size} MiB from an unlimited bucket, {way}: {seconds:.2f} s ({min(own):.2f}-{max(own):.2f}), "
            f"speed {statistics.median(times['alone']) / seconds:.2f}x, "
            f"{statistics.median(served[way]):.2f}x from the bucket"
        )


class Dataset:
    """Three quarters of its bytes are in four large files, and the rest in files of 110 KB."""

    def __init__(self, folder, url, size):
        self.folder, self.url, self.size, self.crc = folder, url, 0, 0
        dice = random.Random(0)
        sizes = {f"large/{number}.bin": size * 3 // 16 for number in range(4)}
        sizes.update((f"small/{number:06}.bin", 110_000) for number in range(size // 4 // 110_000))
        for name, length in sizes.items():
            (folder / name).parent.mkdir(parents=True, exist_ok=True)
            content = dice.randbytes(length)
            self.size += (folder / name).write_bytes(content)
            self.crc = zlib.crc32(content, self.crc)


class Cluster:
    """Local nodes, with a bucket of their own. They reach it through a gate if `is_gated`."""

    def __init__(self, minio, nodes, is_gated):
        self.minio, self.nodes, self._is_gated = minio, nodes, is_gated
        self._folder = Path(tempfile.mkdtemp(dir=minio.folder))
        self._bucket = f"s3://{minio.new_bucket()}"
        self.gate = Gate(minio.port, self._folder / "ca.pem")
        self._through_gate = {
            "AWS_ENDPOINT_URL_S3": self.gate.endpoint,
            **dict.fromkeys(["JOBKIT_CA_FILE", "SSL_CERT_FILE"], str(self._folder / "ca.pem")),
        }
        self._variables = {
            **os.environ,
            "JOBKIT_HOME": str(self._folder / "home"),
            "JOBKIT_CACHE": str(self._folder / "cache"),
            "JOBKIT_BUCKET": self._bucket,
            "AWS_EC2_METADATA_DISABLED": "true",
        }
        self.run("", {})  # which unpacks and compiles the agent on each node

    def jobkit(self, *arguments):
        return jobkit(*arguments, env={**self._variables, **self.minio.env()}, cwd=self._folder, timeout=1800)

    def dataset(self, size):
        data = Dataset(self._folder / "data", f"{self._bucket}/data", size)
        self.jobkit("sync-data", data.folder, data.url)
        return data

    def wipe(self, keep=None):
        for node in set(range(self.nodes)) - {keep}:
            remove_tree(self._folder / f"disk-{node}/jobkit/data")

    def run(self, script, variables, node_variables=None, **keys):
        """Run a job to its end, and return the folder that it knows as FLAGS."""
        flags = Path(tempfile.mkdtemp(dir=self._folder))
        nodes = [
            {"JOBKIT_NODE": str(node), "JOBKIT_CACHE": str(self._folder / f"disk-{node}")}
            for node in range(self.nodes)
        ]
        own = {**(self._through_gate if self._is_gated else {}), **(node_variables or {})}
        job = {
            "run": "python train.py",
            "env": {"FLAGS": str(flags), **variables},
            "native": {"local": {"nodes": [{**node, **own} for node in nodes]}},
        }
        (flags / "train.py").write_text(script)
        (flags / "job.yaml").write_text(yaml.safe_dump({**job, **keys}))
        self.gate.take()
        self.jobkit("submit", flags / "job.yaml", "--nodes", self.nodes)
        return flags

    def stage(self, data, url, extract=False, node_variables=None):
        """Return the seconds that staging took, and how many times the dataset the bucket served."""
        began, inputs = time.time(), {"data": {"from": url, "extract": extract}}
        flags = self.run(READING, {"CRC": str(data.crc)}, node_variables, inputs=inputs)
        ended = max(float(flag.read_text()) for flag in flags.glob("began-*"))
        return ended - began, self.gate.take().total() / data.size

    def s5cmd(self, data):
        command = [conda_program("s5cmd", "s5cmd"), "--log", "error", "--endpoint-url", self.gate.endpoint]
        began = time.time()
        processes = [
            subprocess.Popen(
                [*command, "cp", f"{data.url}/*", f"{self._folder}/disk-{node}/jobkit/data/"],
                env={**self._variables, **self.minio.env(), **self._through_gate},
            )
            for node in range(self.nodes)
        ]
        assert {process.wait() for process in processes} == {0}
        seconds = time.time() - began
        self.wipe()
        return seconds, self.gate.take().total() / data.size


class Gate:
    """TLS in front of a port. It counts the bytes of all answers, and lets `rate` of them pass in a second."""

    def __init__(self, port, ca_file):
        self.rate = float("inf")
        self._port, self._served, self._free_at = port, Counter(), 0.0
        authority, tls = trustme.CA(), ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
        authority.issue_cert("127.0.0.1").configure_cert(tls)
        authority.cert_pem.write_to_path(ca_file)
        loop = asyncio.new_event_loop()
        server = loop.run_until_complete(
            asyncio.start_server(self._relay, "127.0.0.1", 0, ssl=tls, backlog=4096)
        )
        self.endpoint = f"https://127.0.0.1:{server.sockets[0].getsockname()[1]}"
        self._relays = set()  # the loop holds its tasks only weakly
        threading.Thread(target=loop.run_forever, daemon=True).start()

    def take(self):
        """The bytes served since the last call, with their headers, by the request's method and target."""
        served, self._served = self._served, Counter()
        return served

    async def _relay(self, reader, writer):
        self._relays.add(asyncio.current_task())
        answers, requests = await asyncio.open_connection("127.0.0.1", self._port)
        asked = b""

        async def note(chunk):
            nonlocal asked
            if line := re.match(rb"(\w+ \S+) HTTP/1.1\r\n", chunk):
                asked = line[1]

        async def meter(chunk):
            self._served[asked] += len(chunk)
            self._free_at = max(self._free_at, time.monotonic() - 0.05) + len(chunk) / self.rate
            await asyncio.sleep(self._free_at - time.monotonic())

        await asyncio.gather(
            _copy(reader, requests, note), _copy(answers, writer, meter), return_exceptions=True
        )
        self._relays.discard(asyncio.current_task())


async def _copy(reader, writer, before_each):
    try:
        while chunk := await reader.read(1 << 16):
            await before_each(chunk)
            writer.write(chunk)
            await writer.drain()
    finally:
        writer.close()


if __name__ == "__main__":
    main()
