"""What a run and its followers ask of a MinIO bucket: python -m benchmarks.chatter [ROW...]

Each row is measured for this checkout and for a baseline, which is another revision from git. A proxy in front
of the bucket counts the requests, and the bytes of their bodies and answers.
"""

import argparse
import itertools
import json
import os
import statistics
import subprocess
import sys
import tempfile
import threading
import time
from contextlib import ExitStack, contextmanager
from pathlib import Path

from jobkit.storage.pool import map_in_threads
from tests.support.cli import JOBKIT, jobkit
from tests.support.fault_proxy import FaultProxy
from tests.support.minio import Minio
from tests.support.waiting import wait_until

REPOSITORY = Path(__file__).resolve().parents[1]
RELEASE_0_1_0 = "c2776e3"
SETTLING_SECONDS = 20  # a young attempt is watched more closely
DEVICES = 2
POLLS = 10
POINTS = 1_000_000

PRINTING = """
import os, time
if os.environ["RANK"] == "0":
    os.symlink(f"/proc/{os.getppid()}", os.environ["FLAGS"] + "/node-0")
while True:
    print(time.time())
    time.sleep(1)
"""
SAVING = """
import os, time
from pathlib import Path
from jobkit import job
for step in range(2001 - {saves}, 2001):
    file = job.output_dir() / f"step-{{step}}.ckpt"
    file.write_text(str(step))
    job.commit(file, step=step, wait=600 if step % 20 == 0 else None)
Path(os.environ["FLAGS"], "saved").touch()
time.sleep(3600)
"""
FOLLOWING = """
import sys, jobkit
for status in jobkit.get_run(sys.argv[1]).watch():
    print(status.checkpoint.step, flush=True)
    if not sys.stdin.readline():
        break
"""
LOGGING = f"""
for start in range(0, {POINTS}, 1000):
    print("\\n".join(f"step {{step}} loss={{1 / (step + 1):.6f}} lr=0.1" for step in range(start, start + 1000)))
"""
PATTERN = r"metrics: {patterns: ['step (?P<step>\d+) loss=(?P<loss>\S+) lr=(?P<lr>\S+)']}"


def main():
    rows = {"requests": requests, "poll": poll, "points": points}
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("rows", nargs="*", metavar="ROW", help=f"any of {', '.join(rows)}; by default all")
    parser.add_argument("--baseline", default=RELEASE_0_1_0, help="a revision, or '' for no baseline")
    parser.add_argument(
        "--seconds", type=float, default=180, help="how long to count; each log is stored once in 180 s"
    )
    arguments = parser.parse_args()
    if not rows.keys() >= set(arguments.rows):
        parser.error(f"The rows are {', '.join(rows)}.")
    for name in [name for name in os.environ if name.startswith(("JOBKIT_", "AWS_"))]:
        del os.environ[name]
    os.environ.pop("PYTHONDONTWRITEBYTECODE", None)  # an installed package has its bytecode
    with tempfile.TemporaryDirectory() as name, Minio(Path(name)) as minio:
        versions = {"this checkout": REPOSITORY}
        if arguments.baseline:
            versions[arguments.baseline] = export(arguments.baseline, Path(name, "baseline"))
        for row, (label, source) in itertools.product(arguments.rows or rows, versions.items()):
            for line in rows[row](Bench(minio, source), arguments):
                print(f"{label:<14} {line}", flush=True)


def requests(bench, options):
    """The target is at most 200 requests a minute, and a line within 5 s."""
    yield printing_run(bench, 8, options.seconds)


def printing_run(bench, size, seconds):
    """Every rank prints a line a second. `logs -f` goes past the proxy, and only times the lines."""
    flags = ["--nodes", size, "--devices", DEVICES]
    with Meter(bench.minio) as meter, ExitStack() as stack:
        run, folder = stack.enter_context(bench.running(PRINTING, *flags, meter=meter))
        wait_until((folder / "node-0").exists, "the ranks to start", timeout=600)
        stack.enter_context(bench.process([*JOBKIT, "wait", run], meter))
        lines, delays = stack.enter_context(bench.process([*JOBKIT, "logs", "-f", run])).stdout, []
        ages = (time.time() - float(line.split()[-1]) for line in lines)
        threading.Thread(target=delays.extend, args=(ages,), daemon=True).start()
        time.sleep(SETTLING_SECONDS)
        meter.take()
        seen, cpu = len(delays), cpu_seconds(folder / "node-0")
        time.sleep(seconds)
        (asked, moved), delays = meter.take(), delays[seen:]
        cpu, memory = cpu_seconds(folder / "node-0") - cpu, peak_megabytes(folder / "node-0")
    return (
        f"{size} nodes, {size * DEVICES} ranks, one wait: {asked * 60 / seconds:,.0f} requests and "
        f"{moved * 60 / seconds / 1000:,.0f} KB a minute; node 0 takes {cpu / seconds:.1%} of a core and "
        f"{memory:.0f} MB; the slowest of {len(delays):,} lines shows after {max(delays):.1f} s"
    )


def poll(bench, _):
    """The target is the same cost with 2,000 checkpoints as with 20.

    The two runs are of one age, since a summary holds the curves of the node's use, which grow up to a limit.
    """
    with ExitStack() as stack:
        runs = {saves: stack.enter_context(bench.running(SAVING.format(saves=saves))) for saves in (20, 2000)}
        for saves, (_, folder) in runs.items():
            wait_until((folder / "saved").exists, f"{saves} checkpoints", timeout=900)
        time.sleep(5)  # for the heartbeat to tell of the last
        lines = map_in_threads(lambda saves: polls(bench, saves, runs[saves][0]), list(runs), len(runs))
    yield from lines


def polls(bench, saves, run):
    costs = []
    with (
        Meter(bench.minio) as meter,
        bench.process([sys.executable, "-c", FOLLOWING, run], meter) as follower,
    ):
        for number in range(POLLS + 1):
            if number:
                print(file=follower.stdin, flush=True)
            assert int(follower.stdout.readline()) == 2000
            costs.append(meter.take())
    asked, moved = (statistics.median(column) for column in zip(*costs[1:], strict=True))
    line = f"{saves:,} checkpoints: {asked:g} requests and {moved:,.0f} bytes a poll"
    if meter.summary:
        curves = json.loads(meter.summary)["nodes"][0]["usage"]["history"]
        line += f", of which the curves of use are {sum(map(len, curves.values()))}"
    return f"{line}; {costs[0][0]} and {costs[0][1]:,} for the first"


def points(bench, _):
    """The target is 5 s and 200 MB for each command."""
    with bench.running(LOGGING, settings=PATTERN) as (run, folder):
        bench.jobkit("wait", run)
        for command in (["metrics", run, "--json"], ["report", run, "-o", "-"]):
            with open(folder / command[0], "w") as output:
                began = time.monotonic()
                process = subprocess.Popen([*JOBKIT, *command], stdout=output, **bench.options())
                _, code, usage = os.wait4(process.pid, 0)
            assert code == 0
            yield (
                f"{command[0]} of {POINTS:,} points with two values: {time.monotonic() - began:.1f} s, "
                f"{usage.ru_utime + usage.ru_stime:.1f} s of CPU, {usage.ru_maxrss / 1024:.0f} MB"
            )
        with open(folder / "metrics") as output:
            assert sum(line.count('"value"') for line in output) == 2 * POINTS


class Bench:
    """One version of jobkit, with a home and a bucket of its own."""

    def __init__(self, minio, source):
        self.minio, self.source = minio, source
        self._folder = Path(tempfile.mkdtemp(dir=minio.folder))
        self.cache, self.bucket = self._folder / "cache", minio.new_bucket()
        self._variables = {
            "PYTHONPATH": str(source),
            "JOBKIT_HOME": str(self._folder / "home"),
            "JOBKIT_CACHE": str(self.cache),
            "JOBKIT_BUCKET": f"s3://{self.bucket}",
            "AWS_EC2_METADATA_DISABLED": "true",
        }

    def options(self, meter=None):
        """How to start a process that uses this version."""
        keys = self.minio.env(meter and meter.endpoint)
        return {"env": {**os.environ, **keys, **self._variables}, "cwd": self._folder}

    def jobkit(self, *arguments, meter=None, code=0):
        return jobkit(*arguments, code=code, **self.options(meter)).stdout.strip()

    @contextmanager
    def running(self, script, *flags, meter=None, settings=""):
        """Submit a script, and yield its run's id and the folder that it knows as FLAGS."""
        folder = Path(tempfile.mkdtemp(dir=self._folder))
        (folder / "train.py").write_text(script)
        (folder / "job.yaml").write_text(f"run: python train.py\nenv: {{FLAGS: {folder}}}\n{settings}\n")
        run = self.jobkit("submit", folder / "job.yaml", "--detach", *flags, meter=meter)
        try:
            yield run, folder
        finally:
            self.jobkit("cancel", run, code=None)

    @contextmanager
    def process(self, command, meter=None):
        pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "stderr": subprocess.DEVNULL}
        process = subprocess.Popen(command, text=True, **pipes, **self.options(meter))
        try:
            yield process
            assert process.poll() is None, f"{command} ended before it had been measured."
        finally:
            process.kill()
            process.wait()


class Meter(FaultProxy):
    """Counts what passes between jobkit and the bucket."""

    def __init__(self, minio):
        super().__init__(minio.endpoint)
        self._sizes = []
        self.summary = b""  # the last that was read
        self.rewrite = self._count

    def _count(self, request, reply):
        self._sizes.append(len(request.body) + len(reply.body))
        if request.method == "GET" and request.key.endswith("/summary.json"):
            self.summary = reply.body

    def take(self):
        """The requests and their bytes since the last call."""
        sizes, self._sizes = self._sizes, []
        self.requests.clear()
        return len(sizes), sum(sizes)


def export(revision, folder):
    folder.mkdir()
    archive = subprocess.check_output(["git", "archive", revision], cwd=REPOSITORY)
    subprocess.run(["tar", "x", "-C", folder], input=archive, check=True)
    return folder


def cpu_seconds(process):
    fields = (process / "stat").read_text().rpartition(")")[2].split()
    return (int(fields[11]) + int(fields[12])) / os.sysconf("SC_CLK_TCK")


def peak_megabytes(process):
    return int((process / "status").read_text().split("VmHWM:")[1].split()[0]) / 1024


if __name__ == "__main__":
    main()
