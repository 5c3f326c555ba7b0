"""Each rank commits its part of three saves. With a rate of 0 it stalls after the first score."""

import argparse
import sys
import time

from jobkit import job

parser = argparse.ArgumentParser()
parser.add_argument("--lr", type=float)
parser.add_argument("--fail")
flags = parser.parse_args()
part = f"part-{job.rank()}.ckpt"
resumed = job.resume_path()
done = int((resumed / part if resumed.is_dir() else resumed).read_text()) if resumed else 0
print("from step", done, "with", (job.input_path("data") / "cat/1.txt").read_text())
for step in range(done + 1, 4):
    path = job.output_dir() / f"step-{step}" / part
    path.parent.mkdir(exist_ok=True)
    path.write_text(str(step))
    job.log_metrics(score=flags.lr * step, step=step)
    if not flags.lr:
        time.sleep(600)
    job.commit(path, step=step, metrics={"score": flags.lr * step}, shards=job.world_size(), wait=60)
    if flags.fail.lower() == "true" and step == 2:
        sys.exit(3)
(job.output_dir() / "notes.txt").write_text("finished")
