"""A crash in the middle of a rewrite does not replace a whole output."""

import pytest

from tests.support.jobs import log_of, pulled
from tests.support.waiting import wait_until

pytestmark = pytest.mark.slow


def test_a_restart_gets_the_version_before_a_torn_one(jobs, tmp_path):
    run = jobs.submit("""
        whole = {"best.txt": b"0.5", "history.json": b"[1, 2]", "lines.json": b"{}\\n", "train.log": b"one"}
        torn = {"best.txt": b"", "history.json": b"[1, 2, ", "lines.json": b"{}\\n{", "train.log": b"one, tw"}
        if ATTEMPT > 1:
            sys.exit(print([(OUT / name).read_text() for name in whole]))
        for name in whole:
            (OUT / name).write_bytes(whole[name])
        await_flag("go")
        files = [open(OUT / name, "wb", buffering=0) for name in torn]
        for file, content in zip(files, torn.values()):
            file.write(content)
        os.kill(os.getpid(), signal.SIGKILL)
    """)
    wait_until(lambda: len(pulled(run, tmp_path / "early")) == 4)
    jobs.flag("go")
    assert (run.wait().state, log_of(run)) == ("succeeded", "['0.5', '[1, 2]', '{}\\n{', 'one, tw']\n")
    assert pulled(run, tmp_path / "late")["history.json.unconfirmed"] == b"[1, 2, "
