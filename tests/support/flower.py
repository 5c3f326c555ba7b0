"""An environment for Flower, which cannot be installed beside the MindSpore that the other tests use."""

import configparser
import shutil
import sys
from contextlib import contextmanager
from functools import partial
from pathlib import Path

from tests.support.cli import jobkit, jobkit_json
from tests.support.programs import ROOT, TOOLS, install, installing
from tests.support.templates import first_rank
from tests.support.waiting import wait_until


def flower_python():
    """A Python with this project and its `federated` extra. It is built again when the requirements change."""
    config = configparser.ConfigParser()
    config.read(ROOT / "setup.cfg", encoding="utf-8")
    wanted = (
        f"{ROOT}{config['options']['install_requires']}{config['options.extras_require'].get('federated')}"
    )
    prefix = TOOLS / "federated"
    python, marker = prefix / "bin/python", prefix / ".complete"
    with installing(prefix.name):
        if not python.exists():
            shutil.rmtree(prefix, ignore_errors=True)
            install("Flower", sys.executable, "-m", "venv", prefix)
        if not marker.exists() or marker.read_text() != wanted:
            project = ["-e", f"{ROOT}[federated]", "--config-settings", "editable_mode=compat"]
            install("Flower", python, "-m", "pip", "install", "-q", "--no-compile", *project)
            marker.write_text(wanted)
    return python


@contextmanager
def federated_jobs():
    """Yields a function that submits pangu-federated and returns the run's id. All are cancelled at the end."""
    python, runs = flower_python(), []

    def submit(*arguments):
        own_python = f"--set=options.local.python={python}"
        runs.append(jobkit_json("submit", "pangu-federated", own_python, *arguments, "--detach")["id"])
        return runs[-1]

    try:
        yield submit
    finally:
        for run in runs:
            jobkit("cancel", run, code=None)


def kill_after_a_round(server, *victims):
    """SIGKILL the first attempt of each of these runs, once the server has committed a round."""
    ranks = {
        run: wait_until(partial(first_rank, run, 1), f"run {run}", timeout=400) for run in (server, *victims)
    }
    process, env = ranks[server]
    events = Path(env["JOBKIT_CONTROL"], "events.jsonl")

    def committed():
        assert process.is_running(), jobkit("logs", server).stdout
        return events.exists() and '"commit"' in events.read_text()

    wait_until(committed, "a round", timeout=400)
    for run in victims:
        ranks[run][0].kill()
