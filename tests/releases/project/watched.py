"""Saves without jobkit's help, and stalls in its third save. A later attempt reports all that it was given."""

import hashlib
import json
import os
import time
from pathlib import Path

import greeting

out, rank, token = Path(os.environ["JOBKIT_OUTPUT"]), int(os.environ["RANK"]), os.environ["SAMPLE_TOKEN"]


def describe(folder):
    files = (path for path in Path(folder).rglob("*") if path.is_file())
    return {str(path.relative_to(folder)): hashlib.sha256(path.read_bytes()).hexdigest() for path in files}


def first_attempt():
    (out / "settings.txt").write_text(f"token={token}")
    (out / "link.txt").symlink_to("settings.txt")
    Path("beside.txt").write_text("beside the code")
    for step in (1, 2, 3):
        print(f"step {step} loss {1 / step:.2f}")
        folder = out / f"checkpoint-{step}"
        folder.mkdir()
        # Large enough to be stored in blocks, of which only the last one changes.
        frozen = bytes(9 << 20) if rank == 0 and step < 3 else b""
        (folder / f"model_rank{rank}.pt").write_bytes(frozen + b"model %d" % step)
        time.sleep(600 if step == 3 else 0)
        (folder / f"optimizer_rank{rank}.pt").write_text(f"optimizer {step} {token}")
        print(f"step {step + 1} begins")
        time.sleep(3)


if "JOBKIT_RESUME" in os.environ:
    given = {
        name: describe(os.environ[f"JOBKIT_INPUT_{name.upper()}"])
        for name in ("loose", "uploaded", "weights")
    }
    given["save"] = describe(os.environ["JOBKIT_RESUME"])
    texts = {name: (out / name).read_text() for name in ("settings.txt", "link.txt")}
    given["secret is back"] = set(texts.values()) == {f"token={token}"}
    given["beside"], given["package"] = Path("beside.txt").read_text(), greeting.WORD
    print(json.dumps(given))
else:
    first_attempt()
