"""Scripts as editors on Windows save them run on a node, and nothing else is altered."""

import gzip
import tarfile
from pathlib import Path

import pytest

from jobkit import system
from jobkit.client.submit.bundle import build_bundle
from tests.client.submit.test_bundle import git, members
from tests.support.cli import jobkit, jobkit_json
from tests.support.job_files import load, write_files

pytestmark = pytest.mark.usefixtures("project")

BOM = "\ufeff"
TABLE = b"a,b\r\n1,2\r\n"


def crlf(text):
    return text.replace("\n", "\r\n")


def shipped(run, files, more=""):
    write_files(".", files)
    loaded = load(f"run: {run}\n{more}")
    with build_bundle(loaded.code, job=loaded.job) as built, tarfile.open(built.path) as tar:
        return {name: tar.extractfile(f"code/{name}").read() for name in files}


@pytest.mark.slow
def test_a_job_that_was_saved_on_windows_runs():
    files = {
        "job.yaml": BOM + crlf("run: |\n  .\\train.sh \\\n    实验.conf\n"),
        "train.sh": BOM
        + crlf('set -e\nsource "$1"\n. "$(dirname "$0")/工具/common"\n./工具/step "$RATE" \\\n  "$NAME"\n'),
        "实验.conf": crlf("# settings\nRATE=0.1\n"),
        "工具/common": crlf("NAME=猫\n").encode("utf-16"),
        "工具/step": crlf("cat <<END\nstep [$1] [$2]\nEND\ncd 工具\n../train.py && bash last\n"),
        "工具/last": crlf("wc -c < ../table.csv\n"),
        "train.py": BOM + crlf("#!/usr/bin/env python\nprint('trained')\n"),
        "table.csv": TABLE,
    }
    write_files(".", files)
    before = {name: (Path(name).read_bytes(), Path(name).stat().st_mode) for name in files}
    run = jobkit_json("submit", "job.yaml")
    assert jobkit("logs", run["id"]).stdout == f"step [0.1] [猫]\ntrained\n{len(TABLE)}\n"
    assert {name: (Path(name).read_bytes(), Path(name).stat().st_mode) for name in files} == before


@pytest.mark.parametrize(
    ("line", "name"),
    [
        ("source conf/a.env", "conf/a.env"),
        ('cd conf && . "./a.env"', "conf/a.env"),
        ('source "${ROOT}/conf/$MODEL.env"', "conf/big.env"),
        ("CONF=conf/a.env; source $CONF", "conf/a.env"),
        ('for one in conf.d/*; do . "$one"; done', "conf.d/a"),
        ("if true; then nohup bash -e 'tools/prepare' & fi", "tools/prepare"),
        ("bash -c 'source setup'", "setup"),
        ("A=1 $HERE/tools/prepare", "tools/prepare"),
    ],
)
def test_what_a_script_runs_is_a_script_and_its_neighbours_are_not(line, name):
    others = {"other/settings.txt": b"A=1\r\n", "conf/table.env": TABLE, f"data/{name}": TABLE}
    files = {"train.sh": f"{line}\nhead conf/table.env\n".encode(), name: b"A=1\r\n", **others}
    assert shipped("bash train.sh", files) == {**files, name: b"A=1\n"}


def test_a_script_may_be_named_by_the_job_alone():
    files = {"start": b"source $CONF\r\n", "a.cfg": b"A=1\r\n", "b.cfg": b"A=1\r\n"}
    assert shipped("bash start", files, "env: {CONF: a.cfg}") == {
        "start": b"source $CONF\n",
        "a.cfg": b"A=1\n",
        "b.cfg": b"A=1\r\n",
    }


PAYLOAD = b"\x89PNG\r\n" + gzip.compress(b"x", mtime=0) + b"\r\n"


@pytest.mark.parametrize(
    ("name", "saved", "expected"),
    [
        ("genes.gtf", b"#!genome-build 38\r\n1\r\n", None),
        ("table.txt", b"# a note\r\n" * 100 + TABLE, None),
        ("net.py", b"A = 1\r\n", None),
        ("tool.py", b"#!/usr/bin/python3\r\nA = 1\r\n", b"#!/usr/bin/python3\nA = 1\r\n"),
        ("app.pyz", b"#!/usr/bin/python3\r\n" + PAYLOAD, None),
        ("install.sh", b"tail -n +3 $0\nexit 0\n" + PAYLOAD, None),
        ("install.sh", b"exec tail -n +2 $0\n" + PAYLOAD, None),
        ("install.sh", b"tail -n +3 $0\r\nexit\r\n" + PAYLOAD, b"tail -n +3 $0\nexit\n" + PAYLOAD),
        ("table.sh", b"tail -n +3 $0\nexit 0\n" + TABLE, None),
        ("table.sh", b"cat <<'END'\n" + TABLE + b"END\nls\r\n", b"cat <<'END'\n" + TABLE + b"END\nls\n"),
        (
            "mixed.sh",
            b"if a\nthen\nexit 1\nfi\r\nb=$((1<<n))\nls\r\r\nls\r",
            b"if a\nthen\nexit 1\nfi\nb=$((1<<n))\nls\nls",
        ),
    ],
)
def test_data_and_payloads_keep_their_bytes(name, saved, expected):
    assert shipped("python train.py", {name: saved}) == {name: expected or saved}


def test_a_command_in_another_encoding_is_pointed_out(project):
    write_files(project, {"a.sh": "# 说明\r\nls\r\ncd 数据\r\n".encode("gbk"), "b.sh": b"exit\n" + PAYLOAD})
    (warning,) = members(project)[1].warnings
    assert warning.startswith("a.sh:3 is not UTF-8")


def test_a_launcher_behind_a_byte_order_mark_is_seen():
    write_files(".", {"train.sh": BOM + "torchrun train.py\r\n"})
    assert load("run: bash train.sh\nresources: {devices: 2}").job.launch == "per-node"


def test_a_checkout_without_links_and_modes_gives_the_same_bundle(project, tmp_path, monkeypatch):
    write_files(project, {"tools/run.sh": "torchrun train.py\n", "note": "tools", "prog": b"\x7fELF\0"})
    for name, target in {"lib": "tools", "start.sh": "lib/run.sh"}.items():
        (project / name).symlink_to(target)
    for name in ("tools/run.sh", "prog", "train.py"):
        (project / name).chmod(0o755)
    for words in (["init"], ["add", "."], ["commit", "-m", "Start"]):
        git(project, *words)
    git(tmp_path, "clone", "-c", "core.symlinks=false", project, "clone")
    clone = tmp_path / "clone"
    for name in ("tools/run.sh", "prog", "train.py"):
        (clone / name).chmod(0o644)
    assert (clone / "start.sh").read_text() == "lib/run.sh"
    on_linux = members(project)[1].digest
    monkeypatch.setattr(system, "HAS_MODES", False)
    assert members(clone)[1].digest == on_linux
    for script in ("start.sh", "lib/run.sh"):
        job = load(f"code: {clone}\nrun: bash {script}\nresources: {{devices: 2}}").job
        assert job.launchers == ["torchrun"]
    (clone / "start.sh").write_text("ls")
    assert members(clone)[0]["start.sh"].isfile()
