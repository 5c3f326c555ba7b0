import io
import subprocess
import sys

import pytest

from jobkit.cli import progress
from jobkit.storage.progress import Progress
from tests.support.cli import jobkit, jobkit_json
from tests.support.staging import dataset, read_tree, write_tree

FILES = dataset(6)


@pytest.mark.slow
def test_pack_sync_list_and_prune(tmp_path):
    source, packed = write_tree(tmp_path / "source", FILES), tmp_path / "pack"
    assert jobkit_json("pack", source, packed, "--shard-size", "200")["shards"] == 3
    assert jobkit("sync-data", packed, "--dry-run").stdout.splitlines() == [
        f"copy {n}" for n in sorted(FILES)
    ]
    done = jobkit("sync-data", packed)
    path = done.stdout.strip()
    assert read_tree(path) == FILES
    assert "6 files" in done.stderr
    again = jobkit_json("sync-data", packed)
    assert [again[key] for key in ("path", "files", "bytes", "copied_files")] == [path, 6, 600, 0]
    assert path in jobkit("cache", "list").stdout
    assert jobkit_json("cache", "prune")["freed_bytes"] == 0  # this process may still be reading it
    assert jobkit_json("cache", "prune", packed)["freed_bytes"] == 600
    assert jobkit_json("cache", "list")["datasets"] == []


@pytest.mark.slow
@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["sync-data", "gs://bucket/x"], "cannot read 'gs://'"),
        (["sync-data", ".", "--split", "2/2"], "count from 0"),
        (["sync-data", ".", "--split", "auto"], "--split I/N"),
        (["sync-data", ".", "--extract", "--encoding", "klingon"], "There is no encoding"),
        (["cache", "prune", "--max-size", "big"], "a size such as"),
    ],
)
def test_mistakes_exit_2(tmp_path, arguments, message):
    assert message in jobkit(*arguments, code=2, cwd=tmp_path).stderr


def test_a_plain_sync_imports_no_heavy_library(tmp_path):
    source = write_tree(tmp_path / "source", FILES)
    command = [sys.executable, "-X", "importtime", "-m", "jobkit", "sync-data", source]
    lines = subprocess.run(command, capture_output=True, text=True, check=True).stderr.splitlines()
    imported = {line.rpartition("|")[2].strip() for line in lines}
    assert "jobkit.staging.sync" in imported
    assert not imported & {"rich", "pydantic", "boto3", "yaml", "tarfile"}


def test_describe():
    text = progress.describe(Progress("x", "copying", 1 << 30, 4 << 30, 250, 1000), 100 << 20)
    assert text == "1.0 GiB of 4.0 GiB, 250 of 1,000 files, 100.0 MiB/s, 30.7s left"


def test_off_a_terminal_lines_are_plain_and_few(monkeypatch, capsys):
    monkeypatch.setattr(progress, "FIRST_LINE_AFTER", 0)
    monkeypatch.setattr(progress, "LINE_EVERY", 9999)
    with progress.ProgressDisplay() as display:
        for done in range(1, 100):
            display.update(Progress("data", "copying", done, 100))
        display.line("note")
    assert tuple(capsys.readouterr()) == ("", "Copying data: 1 B of 100 B\nnote\n")


def test_on_a_terminal_there_are_bars_and_text_is_not_markup(monkeypatch):
    terminal = io.StringIO()
    terminal.isatty = lambda: True
    monkeypatch.setattr(sys, "stderr", terminal)
    monkeypatch.setattr(progress, "BARS_AFTER", 0)
    monkeypatch.setenv("TERM", "xterm")
    monkeypatch.setenv("COLUMNS", "120")
    with progress.ProgressDisplay() as display:
        display.update(Progress("[red]x", "listing"))
        display.update(Progress("[red]x", "copying", 50, 100))
        display.line("[/bold] note")
    shown = terminal.getvalue()
    assert all(text in shown for text in ("Copying [red]x", "━", "50 B of 100 B", "[/bold] note"))
    assert shown.rfind("\x1b[?25h") > shown.rfind("\x1b[?25l")  # the cursor is back
