"""Which launch scripts are traced."""

import os

import pytest

from jobkit.agent.ranks.setup import Launch
from jobkit.agent.ranks.starts import Starts
from jobkit.model.resolved_job import Processes


@pytest.mark.parametrize(
    ("first_line", "user", "is_traced"),
    [
        ("source plain.sh", 1000, True),
        ("sudo true", 0, True),
        ("sudo true", 1000, False),
        ("source rights.sh", 1000, False),
        (". ./outer.sh", 1000, False),
        ('bash "$HERE/rights.sh"', 1000, False),
    ],
)
def test_tracing_takes_no_rights_from_sudo(tmp_path, monkeypatch, first_line, user, is_traced):
    files = {
        "run.sh": f"{first_line}\n./train | tee log\n",
        "plain.sh": "export A=1\n",
        "rights.sh": "sudo true\n",
        "outer.sh": "source rights.sh\n",
        "train": "",
        "sudo": "",
    }
    for name, text in files.items():
        (tmp_path / name).write_text(text)
        (tmp_path / name).chmod(0o4755 if name == "sudo" else 0o755)
    monkeypatch.setattr(os, "geteuid", lambda: user)
    launch = Launch("rank-0", 0, ["bash", "run.sh"], {"PWD": str(tmp_path), "PATH": str(tmp_path)})
    assert Starts(launch, Processes()).needs_tracer() == is_traced
