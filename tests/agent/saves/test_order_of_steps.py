"""A logged step is evidence for a save only if it is known to have come after the save's files."""

import pytest

from tests.support.jobs import names_of

pytestmark = pytest.mark.slow

SCRIPT = """
    if RANK == 1:
        await_flag("never")
    def say(text):
        os.write(1, text.encode())
    def write(*paths):
        for path in paths:
            (OUT / path).write_text(path * 500)
    def mkdir(folder):
        (OUT / folder).mkdir()
    def stall():  # the agent then learns of much at once, and finds files without having heard of each
        time.sleep(0.3)
        os.kill(os.getppid(), signal.SIGSTOP)
        while Path(f"/proc/{{os.getppid()}}/stat").read_text().rpartition(")")[2].split()[0] != "T":
            time.sleep(0.01)
    say("step 1 loss 1.0\\n")
    {}
    os.kill(os.getppid(), signal.SIGCONT)
    time.sleep(1.5)
    raise OSError("perhaps before the optimizer was saved")
"""
TORN = {
    "after the folder": r'stall(); mkdir("step-2"); say("step 2\n"); write("step-2/model.pt")',
    "several after the folder": r'stall(); mkdir("out"); say("step 2\nstep 3\n"); write("out/model.pt")',
    "after a file outside the folder": (
        r'stall(); mkdir("step-2"); write("state.json"); say("step 2\n"); write("step-2/model.pt")'
    ),
    "before an unfinished line": r'stall(); say("a\nstep 2\n"); write("model.pt"); say("now the optimizer")',
    "before a line in two writes": (
        r'stall(); say("a\nstep 2\n"); write("model.pt"); say("b"); write("train.log"); say("\n")'
    ),
    "ended later": r'say("\rstep 2"); time.sleep(0.3); write("model.pt"); time.sleep(0.3); say("\n")',
}
WHOLE = {
    "found": r'say("step 2\n"); stall(); mkdir("step-2"); write("step-2/model.pt"); say("step 3\n")',
    "found with its own step": (
        r'stall(); mkdir("step-2"); say("step 2\n"); write("step-2/model.pt"); say("step 3\n")'
    ),
    "renamed": r'stall(); mkdir("a.tmp"); write("a.tmp/model.pt"); (OUT / "a.tmp").rename(OUT / "a"); say("step 2\n")',
    "heard": r'stall(); say("step 2\n"); write("model.pt"); say("step 3"); write("train.log"); say("\n")',
}


def assert_unconfirmed(run):
    status = run.wait()
    assert (status.state, names_of(run)) == ("failed", [])
    assert "is kept as unconfirmed" in "".join(status.notices)


@pytest.mark.parametrize("actions", TORN.values(), ids=TORN)
def test_a_step_that_may_have_come_before_a_file_is_no_evidence(jobs, actions):
    assert_unconfirmed(jobs.submit(SCRIPT.format(actions)))


def test_a_step_that_was_logged_after_another_rank_made_the_folder_is_no_evidence(jobs):
    files = [f"checkpoint-2/{name}.pt" for name in ("model_rank1", "optimizer_rank1", "model_rank0")]
    actions = rf'stall(); mkdir("checkpoint-2"); say("step 2\n"); write(*{files})'
    assert_unconfirmed(jobs.submit(SCRIPT.format(actions), devices=2))


@pytest.mark.parametrize("actions", WHOLE.values(), ids=WHOLE)
def test_a_step_that_came_after_the_files_is_evidence_however_late_the_agent_looks(jobs, actions):
    run = jobs.submit(SCRIPT.format(actions))
    assert run.wait().state == "failed" and len(names_of(run)) == 1
