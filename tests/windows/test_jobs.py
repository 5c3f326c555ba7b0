"""Jobs that Windows Python sends to real buckets and schedulers give what they give from Linux."""

import json
import os
import re
import signal
import subprocess
import sys
import threading
import urllib.request
from contextlib import contextmanager

import pytest

from tests.client.submit.test_packages import build_wheel
from tests.support.cli import jobkit, jobkit_json
from tests.support.job_files import write_files
from tests.support.kubelet import IMAGE, Kubelet
from tests.support.kubernetes import ControlPlane
from tests.support.minio import ACCESS_KEY, SECRET_KEY
from tests.support.modelarts.fixtures import BARE_IMAGE, CPU_FLAVOR
from tests.support.slurm import Slurm
from tests.support.waiting import free_port, wait_until

pytestmark = pytest.mark.extended

OPTIONS = f"options: {{modelarts: {{image: '{BARE_IMAGE}', flavor: {CPU_FLAVOR}}}}}\n"
JOB = r"""# 实验
name: 猫狗
run: |
  .\脚本\训练.sh 配置\小.conf \
    ${{inputs.data}}\训练 ${{output}}
inputs:
  data: .\数据
"""
SCRIPT = """#!/bin/bash
set -e
source "$1"
./train.py "$2" "$3/$NAME" \\
  "$RATE"
"""
TRAIN = """#!/usr/bin/env python
import pathlib, sys
data, out, rate = pathlib.Path(sys.argv[1]), pathlib.Path(sys.argv[2]), sys.argv[3]
out.mkdir()
(out / "副本.csv").write_bytes((data / "猫/深/表.csv").read_bytes() + pathlib.Path("labels.txt").read_bytes())
for step in (1, 2):
    print("epoch: 1 step: %d, loss is %s" % (step, float(rate) / step))
print("完成 🐱")
"""


def saved_on_windows(text):
    return "\ufeff" + text.replace("\n", "\r\n")


def tree(folder):
    return {str(path.relative_to(folder)): path.read_bytes() for path in folder.rglob("*") if path.is_file()}


def record(minio, bucket, run):
    return json.load(minio.client.get_object(Bucket=bucket, Key=f"team/runs/{run['id']}/run.json")["Body"])


def test_a_job_gives_the_same_from_windows_as_from_linux(windows, cloud, minio, s3_bucket, tmp_path):
    project = tmp_path / "项目 一"
    texts = {"job.yaml": JOB + OPTIONS, "脚本/训练.sh": SCRIPT, "配置/小.conf": "NAME=结果\nRATE=0.5\n"}
    texts |= {"train.py": TRAIN, ".jobkitignore": "配置\\旧\\\n"}
    write_files(project, {name: saved_on_windows(text) for name, text in texts.items()})
    write_files(project, {"数据/训练/猫/深/表.csv": b"1,2\r\n\x1a", "labels.txt": b"a\r\n", "配置/旧/a": ""})
    before = tree(project)
    submit = ("submit", "job.yaml", "--backend", "modelarts", "--json")

    followed = windows.jobkit(*submit, cwd=project, encoding="gbk")
    ours = json.loads(followed.stdout)
    assert (
        ours["state"] == "succeeded"
        and "完成 \\U0001f431" in followed.stderr
        and "> Running" in followed.stderr
    )
    windows.jobkit("pull", ours["id"], tmp_path / "从 Windows")
    theirs = json.loads(jobkit(*submit, cwd=project).stdout)
    jobkit("pull", theirs["id"], tmp_path / "linux")

    assert tree(tmp_path / "从 Windows") == tree(tmp_path / "linux") == {"结果/副本.csv": b"1,2\r\n\x1aa\r\n"}
    assert jobkit("logs", ours["id"]).stdout == jobkit("logs", theirs["id"]).stdout
    records = [record(minio, s3_bucket, run) for run in (ours, theirs)]
    for one in records:
        del one["job"]["written"]  # which holds the laptop's own paths
    assert [records[0][key] for key in ("code", "job")] == [records[1][key] for key in ("code", "job")]
    assert tree(project) == before

    for command in (["list"], ["logs", "last"], ["why", ours["id"]], ["metrics", ours["id"]]):
        windows.jobkit(*command, encoding="gbk")
    assert windows.jobkit_json("status", ours["id"]) == jobkit_json("status", ours["id"])
    table = ("metrics", ours["id"], "--csv")
    curves = windows.jobkit(*table).stdout
    assert "0.25" in curves and curves == jobkit(*table).stdout


def test_tensorboard(windows, s3_bucket, tmp_path, monkeypatch):
    script = "print('epoch: 1 step: 1, loss is 0.5')"
    monkeypatch.setenv("JOBKIT_BUCKET", f"s3://{s3_bucket}/team")
    write_files(tmp_path / "job", {"job.yaml": "run: python train.py", "train.py": script})
    run = jobkit_json("submit", tmp_path / "job")
    port, ask = free_port(), urllib.request.build_opener(urllib.request.ProxyHandler({})).open
    with started(windows, tmp_path / "board", "tensorboard", run["id"], "--port", port) as board:
        await_text(tmp_path / "board", b"Press Ctrl-C")
        tags = f"http://127.0.0.1:{port}/data/plugin/scalars/tags"
        wait_until(lambda: b"loss" in ask(tags).read(), "the curve")
        board.send_signal(signal.SIGINT)
        assert board.wait(120) == 0


@contextmanager
def started(windows, log, *arguments, **popen):
    """Wine needs pipes, and lets a process in the background keep them open. So `cat` copies them to a file."""
    command = windows.command("-m", "jobkit", *arguments)
    with log.open("wb") as file:
        copier = subprocess.Popen(["cat"], stdin=subprocess.PIPE, stdout=file)
    streams = {"stdin": subprocess.PIPE, "stdout": copier.stdin, "stderr": copier.stdin}
    with copier, subprocess.Popen(command, env=windows.environment(), **streams, **popen) as process:
        try:
            yield process
        finally:
            process.kill()
            copier.kill()


def await_text(log, text):
    wait_until(lambda: text in log.read_bytes(), f"{text} in {log}")


def test_ctrl_c_detaches_and_the_dispatcher_outlives_its_command(windows, cloud, tmp_path):
    project, go = tmp_path / "project", tmp_path / "go"
    wait = f"import os, time\nwhile not os.path.exists({str(go)!r}): time.sleep(0.1)\n"
    write_files(project, {"job.yaml": "run: python train.py ${{params}}\n" + OPTIONS, "train.py": wait})
    log, job = tmp_path / "log", ("job.yaml", "--backend=modelarts")
    with started(windows, log, "submit", *job, cwd=project) as first:
        await_text(log, b"Submitted")
        first.send_signal(signal.SIGINT)
        assert first.wait(120) == 130
        await_text(log, b"stopped following")
    with started(
        windows, log, "sweep", *job, "--grid=lr=1,2", "--after=last", "--detach", cwd=project
    ) as sweep:
        assert sweep.wait(120) == 0, log.read_bytes()
        await_text(log, b"Follow it with")
    sweep_id = re.search(r"Submitted (\S+)", log.read_text("gbk"))[1]
    # From another home, nothing here can take the dispatcher's place.
    elsewhere = {"env": {**os.environ, "JOBKIT_HOME": str(tmp_path / "elsewhere")}}
    assert [run["state"] for run in jobkit_json("status", sweep_id, **elsewhere)["runs"]] == ["queued"] * 2
    go.touch()
    jobkit("wait", sweep_id, **elsewhere)


FETCH = r"""
import json, pathlib, types
from jobkit.client.submit.package_list import read_packages
from jobkit.client.submit.wheels import fetch_wheels, target_of
wanted = read_packages([r"wheels\top-1.0-py3-none-any.whl", "--no-index", r"--find-links=.\wheels"], pathlib.Path.cwd())
cluster = types.SimpleNamespace(name="slurm", image_python=lambda run: ("3.7", None))
print(json.dumps(sorted(fetch_wheels(wanted, target_of(wanted, cluster, None, len), len))))
"""


def test_packages_are_chosen_for_linux(windows, tmp_path):
    project = tmp_path / "项目 一"
    project.mkdir()
    build_wheel(project, "top", "1.0", ["winonly; sys_platform == 'win32'", "below; os_name == 'posix'"])
    build_wheel(project, "winonly", "1.0")
    for system in ("win_amd64", "manylinux2014_x86_64"):
        build_wheel(project, "below", "1.0", tag=f"py3-none-{system}")
    (pip,) = windows.executable.parent.glob("Lib/ensurepip/_bundled/pip-*.whl")
    env = {"PYTHONPATH": f"{windows.environment()['PYTHONPATH']};{windows.path(pip)}"}
    names = json.loads(windows.python("-c", FETCH, cwd=project, env=env).stdout)
    assert [name.rpartition("/")[2] for name in names if name.endswith(".whl")] == [
        "below-1.0-py3-none-manylinux2014_x86_64.whl",
        "top-1.0-py3-none-any.whl",
    ]


SETTING_UP = """
import importlib, pkgutil, sys, jobkit
for package in ("cli", "api", "client", "backends"):
    for module in pkgutil.walk_packages([f"{jobkit.__path__[0]}/{package}"], f"jobkit.{package}."):
        importlib.import_module(module.name)
try:
    jobkit.submit("job.yaml")
except jobkit.errors.UsageError as error:
    print(error)
"""


def test_setting_up(windows, cloud, s3_bucket, tmp_path):
    script = "import argparse\nargparse.ArgumentParser().add_argument('--data', default='数据\\\\一')\n"
    keys = f"User Name,Access Key Id,Secret Access Key\r\n李,{ACCESS_KEY},{SECRET_KEY}\r\n"
    project = tmp_path / "我的 项目"
    write_files(
        project, {"src/train.py": script, "数据/一/a": "", "conf/a.yaml": "", "credentials.csv": keys}
    )
    drafted = windows.jobkit("init", "--from", project / "src/train.py", project, encoding="gbk")
    assert re.search(r'jobkit submit "Z:/.*/我的 项目/job.yaml"$', drafted.stderr)

    def dry_run(run, **keywords):
        flags = ("--set", f"run={run}", "--set", "env.A=*", "--dry-run", "--json")
        return windows.jobkit("submit", "job.yaml", *flags, cwd=project, encoding="gbk", **keywords)

    with open(project / "job.yaml", "a", encoding="utf-8") as file:
        file.write("url_map: {'obs://lab/': /mnt/数据}\n")
    job = json.loads(
        dry_run(rf"python SRC\Train.py '{windows.path(project)}\Conf\A.yaml' 🐱 ${{{{params}}}}").stdout
    )["job"]
    assert job["run"][:4] == ["python", "src/train.py", "./conf/a.yaml", "🐱"] and job["env"] == {"A": "*"}
    assert job["url_map"] == {"obs://lab/": "/mnt/数据"}
    assert "is a Windows path" in dry_run(r"python src/train.py C:\data", code=2).stderr

    assert windows.python("-c", SETTING_UP, cwd=project).stdout.startswith(
        "The local backend needs Linux or WSL."
    )
    assert windows.jobkit_json("doctor")["checks"][-1]["verdict"] == "warning"
    login = ("login", "credentials.csv", "--backend=modelarts", "--flavor", CPU_FLAVOR, "--image", BARE_IMAGE)
    windows.jobkit(*login, cwd=project)
    profile = tmp_path / os.environ["JOBKIT_HOME"] / "profiles/default.yaml"
    assert (
        SECRET_KEY in profile.read_text() and not profile.stat().st_mode & 0o077
    )  # Wine maps the access rules
    assert windows.jobkit_json("doctor")["ok"]


# Stands in for ssh.exe, which Wine lacks. It passes the bytes on through files.
SSH = """
import os, pathlib, sys, time
box = pathlib.Path(__file__).with_name("box") / str(os.getpid())
box.with_suffix(".draft").write_bytes(sys.stdin.buffer.read())
box.with_suffix(".draft").rename(box.with_suffix(".in"))
while not box.with_suffix(".code").exists():
    time.sleep(0.02)
sys.stdout.buffer.write(box.with_suffix(".out").read_bytes())
sys.stderr.buffer.write(box.with_suffix(".err").read_bytes())
code = int(box.with_suffix(".code").read_text())
box.with_suffix(".code").unlink()
sys.exit(code)
"""


@contextmanager
def login_node(box, slurm):
    ended = threading.Event()
    env = {"PATH": f"{slurm.bin}:{os.environ['PATH']}", "HOME": str(box), "JOBKIT_CACHE": str(box / "cache")}

    def serve():
        while not ended.wait(0.02):
            for request in box.glob("*.in"):
                done = subprocess.run(
                    ["bash", "-s"], input=request.read_bytes(), capture_output=True, env=env
                )
                request.with_suffix(".out").write_bytes(done.stdout)
                request.with_suffix(".err").write_bytes(done.stderr)
                request.write_text(str(done.returncode))
                request.rename(request.with_suffix(".code"))

    box.mkdir()
    server = threading.Thread(target=serve)
    server.start()
    try:
        yield
    finally:
        ended.set()
        server.join()


THROUGH_THE_API = """
import sys, jobkit
run = jobkit.submit("job.yaml", backend=sys.argv[1], bucket=sys.argv[2])
print(run.wait().state.value, run.id)
"""


def succeeds_on(windows, backend, job, bucket, project, env):
    write_files(
        project, {"job.yaml": f"run: ./训练.sh\n{job}", "训练.sh": saved_on_windows("A=猫\necho [$A]\n")}
    )
    url = f"s3://{bucket}/team"
    state, run = windows.python("-c", THROUGH_THE_API, backend, url, cwd=project, env=env).stdout.split()
    assert (state, jobkit("logs", run, "--bucket", url).stdout) == ("succeeded", "[猫]\n")


def test_slurm(windows, minio, s3_bucket, tmp_path):
    write_files(tmp_path, {"ssh.py": SSH})
    (tmp_path / "slurm").mkdir()
    ssh = {"JOBKIT_SSH_COMMAND": f"{windows.path(windows.executable)} {windows.path(tmp_path / 'ssh.py')}"}
    with Slurm(tmp_path / "slurm") as slurm, login_node(tmp_path / "box", slurm):
        slurm.forward(minio.port)
        job = f"options: {{slurm: {{host: login, python: {sys.executable}, folder: ~/作业}}}}"
        succeeds_on(windows, "slurm", job, s3_bucket, tmp_path / "project", ssh)


def test_kubernetes(windows, s3_bucket, tmp_path, monkeypatch):
    for name in [name for name in os.environ if name.lower().endswith("_proxy")]:
        monkeypatch.delenv(name)
    for name in ("plane", "pods"):
        (tmp_path / name).mkdir()
    with ControlPlane(tmp_path / "plane") as plane, Kubelet(plane, tmp_path / "pods"):
        env = {"KUBECONFIG": windows.path(plane.kubeconfig(tmp_path / "kubeconfig"))}
        succeeds_on(windows, "kubernetes", f"image: {IMAGE}", s3_bucket, tmp_path / "project", env)
