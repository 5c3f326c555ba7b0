"""Real nodes that stage and restore together."""

import random
import shutil
import tarfile

import pytest

from benchmarks.faults import staging
from jobkit.staging.cache import datasets
from jobkit.staging.pack import pack
from jobkit.staging.sync import sync
from tests.support.jobs import log_of, notices_of
from tests.support.staging import write_tree

SCRIPT = """
import hashlib, random
from jobkit import job
assert "JOBKIT_PEER_KEY" not in os.environ
for name in ("LOOSE", "PACK", "TAR"):
    root = Path(os.environ[f"JOBKIT_INPUT_{name}"])
    files = sorted(root.rglob("*"))
    seen = [(str(f.relative_to(root)), f.is_file() and f.read_bytes(), os.access(f, os.X_OK)) for f in files]
    print(hashlib.md5(repr(seen).encode()).hexdigest())
if RESUME:
    files = [Path(RESUME, f"rank_{node}.pt") for node in range(2)]
    sys.exit(any(f.read_bytes() != random.Random(n).randbytes(9 << 20) for n, f in enumerate(files)))
file = OUT / f"step-1/rank_{NODE}.pt"
file.parent.mkdir()
file.write_bytes(random.Random(NODE).randbytes(9 << 20))
job.commit(file, name="step-1", step=1, shards=2, wait=60)
flag(f"saved-{NODE}")
await_flag("go")
sys.exit(1)
"""


@pytest.mark.slow
def test_the_bucket_serves_inputs_once_and_nothing_that_a_node_holds(
    submit_through_proxy, proxy, jobs, tmp_path
):
    files = {f"small/{number}": b"%d" % number * number for number in range(80)}
    data = write_tree(tmp_path / "data", {**files, "weights": random.Random(0).randbytes(9 << 20)})
    (tmp_path / "data/small/7").chmod(0o755)
    with tarfile.open(tmp_path / "data.tar", "w") as tar:
        tar.add(data, ".")
    sync(data, f"{proxy.bucket}/data/loose")
    sync(str(tmp_path / "data.tar"), f"{proxy.bucket}/data/all.tar")
    pack(data, f"{proxy.bucket}/data/pack")
    served = []
    proxy.rewrite = lambda request, reply: served.append((request.key, len(reply.body)))

    def mebibytes(folder):
        return sum(size for key, size in served if f"/{folder}/" in key) >> 20

    inputs = {name: f"{proxy.bucket}/data/{name}" for name in ("loose", "pack")}
    inputs["tar"] = {"from": f"{proxy.bucket}/data/all.tar", "extract": True}
    run = submit_through_proxy(SCRIPT, nodes=2, inputs=inputs, restart={"after": ["error"], "times": 1})
    for node in range(2):
        jobs.await_flag(f"saved-{node}")
    assert 27 <= mebibytes("data") < 27 * 1.1
    assert sum(count for key, count in proxy.keys("GET").items() if "/code/" in key) == 1
    assert [count for key, count in proxy.keys("GET").items() if "/listings/" in key] == [1, 1, 1]
    shutil.rmtree(datasets.data_folder(str(datasets.cache_root())))  # node 0's
    served.clear()
    jobs.flag("go")
    assert run.wait().state == "succeeded"
    assert (mebibytes("data"), mebibytes("checkpoints")) == (0, 0)
    assert "bucket" not in notices_of(run)
    digests = [log_of(run, attempt=attempt).split() for attempt in (1, 2)]
    assert digests[0] == digests[1] == digests[0][:1] * 6


@pytest.mark.extended
@pytest.mark.parametrize(
    "blow, kind", [*zip(staging.BLOWS, ["zip", "loose", "tar", "pack", "loose"], strict=True)]
)
def test_a_disturbed_peer_leaves_the_right_bytes_or_a_clear_error(minio, s3_bucket, tmp_path, blow, kind):
    counts = staging.disturb_staging(tmp_path, random.Random(1), minio, blow, kind)
    assert counts["staging: clear error" if blow is staging.change_source else "staging: right bytes"] == 1
