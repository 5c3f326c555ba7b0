"""Fixtures for the tests of the client, the API and the commands."""

import os

import psutil
import pytest
from click.testing import CliRunner

from jobkit.cli.main import cli
from jobkit.client.config.session import Session
from tests.support.runs import Stage


@pytest.fixture
def stage(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    return Stage(tmp_path)


@pytest.fixture
def session():
    return Session()


@pytest.fixture
def invoke():
    """A command in this process, for those that start nothing."""

    def invoke(*arguments, code=0):
        result = CliRunner().invoke(cli, list(map(str, arguments)), catch_exceptions=False)
        assert result.exit_code == code, result.output
        return result

    return invoke


@pytest.fixture
def kill_dispatchers(private_home):
    """What a restart does to this test's own dispatchers, known by the log in its home that they write."""

    def kill():
        killed = 0
        for process in psutil.process_iter():
            try:
                if os.readlink(f"/proc/{process.pid}/fd/2").startswith(f"{private_home}/home/dispatchers/"):
                    process.kill()
                    killed += 1
            except (OSError, psutil.Error):
                continue
        return killed

    return kill
