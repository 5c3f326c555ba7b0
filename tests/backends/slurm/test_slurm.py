"""The Slurm backend on a real cluster of two nodes."""

import dataclasses
import json
import os
import re
import shlex
import signal
import sys
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager, suppress
from pathlib import Path

import psutil
import pytest

from jobkit.api.run_handle import RunHandle
from jobkit.client.config.session import Session
from jobkit.client.submit import submission
from jobkit.client.submit.tickets import Reservation
from jobkit.errors import BackendError, UsageError
from tests.support.backend_contract import (
    PATIENCE,
    BackendContract,
    Harness,
    QueueContract,
    await_checkpoint,
    backend_of,
    finish,
    jobs_on,
    log_of,
)
from tests.support.job_files import write_files
from tests.support.live_probe import assert_all_held_on_a_cluster, probe
from tests.support.programs import pytorch_program
from tests.support.slurm import Slurm
from tests.support.sshd import Sshd
from tests.support.sweep_contract import SweepContract
from tests.support.templates import final_digests, hub_file
from tests.support.waiting import free_port, wait_until

pytestmark = pytest.mark.extended

AWKWARD_FOLDER = "jobs 猫 $x 'q' \"d\" 100%j"


class SlurmHarness(Harness):
    backend = "slurm"
    native = {"comment": "it's $(native) #1", "job_name": "a,b"}  # noqa: RUF012

    def __init__(self, bucket, slurm, **options):
        super().__init__(bucket)
        self.slurm = slurm
        self.job = {"options": {"slurm": options}}

    def interrupt(self, run):
        self.slurm.run("scontrol", "requeue", job_id(run))
        self.release(run)

    def release(self, run):
        """Spare a requeued job the two minutes for which Slurm holds it."""
        wait_until(lambda: self.field(run, "%T") == "PENDING", "the job to be requeued", PATIENCE)
        # A node refuses a start in the same second in which it ended the job.
        self.slurm.run("scontrol", "update", f"job={job_id(run)}", "StartTime=now+2")

    @contextmanager
    def losing_reply(self):
        sbatch = self.slurm.bin / "sbatch"
        real = sbatch.rename(sbatch.with_name("real-sbatch"))
        sbatch.write_text(
            f'#!/bin/sh\n{real} "$@" >/dev/null\n'
            "echo 'sbatch: error: Batch job submission failed: Socket timed out on send/recv operation' >&2\nexit 1\n"
        )
        sbatch.chmod(0o755)
        try:
            yield
        finally:
            real.rename(sbatch)

    @contextmanager
    def holding_queue(self):
        self.slurm.run("scontrol", "update", "PartitionName=main", "State=DOWN")
        try:
            yield
        finally:
            self.slurm.run("scontrol", "update", "PartitionName=main", "State=UP")

    def accepted(self, run):
        return self.slurm.run("squeue", "-h", "-t", "all", "-o", "%o").count(run.id)

    def busy(self, run):
        return run.id in self.slurm.run("squeue", "-h", "-o", "%o")

    def shown(self, run):
        stored = (self.slurm.folder / "state").glob(
            f"hash.*/job.{job_id(run)}/*"
        )  # its script and environment
        return self.record(run) + "".join(file.read_text("latin-1") for file in stored)

    def took_native(self, run):
        return self.field(run, "%j|%k") == "a,b|it's $(native) #1"

    def record(self, run):
        return self.slurm.run("scontrol", "--details", "show", "job", job_id(run))

    def field(self, run, code):
        return self.slurm.run("squeue", "-h", "-t", "all", "-j", job_id(run), "-o", code).strip()


def job_id(run):
    return run.submission.handle["job_id"]


def keys_file(handle):
    return Path(handle.run.submission.handle["folder"], "keys.sh")


@pytest.fixture(scope="module")
def slurm(tmp_path_factory, minio):
    with Slurm(tmp_path_factory.mktemp("slurm")) as cluster:
        cluster.forward(minio.port)
        yield cluster


@pytest.fixture
def harness(slurm, s3_bucket, tmp_path, monkeypatch):
    monkeypatch.setenv("PATH", f"{slurm.bin}:{os.environ['PATH']}")
    return SlurmHarness(f"s3://{s3_bucket}/team", slurm, folder=str(tmp_path / AWKWARD_FOLDER))


@pytest.fixture
def jobs(harness, tmp_path, monkeypatch):
    with jobs_on(harness, tmp_path, monkeypatch) as jobs:
        yield jobs


class TestSlurm(BackendContract, QueueContract, SweepContract):
    pass


LIGHTNING = """
import lightning, torch
class Model(lightning.LightningModule):
    def __init__(self):
        super().__init__()
        self.layer = torch.nn.Linear(1, 1)
    def training_step(self, batch):
        place = type(self.trainer.strategy.cluster_environment).__name__
        print(f"{place}: rank {self.global_rank} of {int(self.all_gather(torch.ones(1)).sum())}")
        return self.layer(batch).sum()
    def configure_optimizers(self):
        return torch.optim.SGD(self.parameters())
trainer = lightning.Trainer(accelerator="cpu", devices=2, num_nodes=2, max_steps=1, barebones=True)
trainer.fit(Model(), torch.utils.data.DataLoader(torch.ones(4, 1)))
"""


def test_lightning_takes_jobkits_ranks_for_slurms_tasks(harness, jobs, tmp_path):
    folder = tmp_path / "lightning"
    job = {"run": [str(pytorch_program()), "train.py"], "env": {"GLOO_SOCKET_IFNAME": "lo"}, **harness.job}
    write_files(folder, {"train.py": LIGHTNING, "job.yaml": json.dumps(job)})
    handle = jobs.submit_file(folder / "job.yaml", nodes=2, devices=2)
    assert finish(handle).state == "succeeded"
    assert sorted(re.findall(r"SLURMEnvironment: rank (\d) of 4", log_of(handle))) == ["0", "1", "2", "3"]


def test_resnet_lincls_trains_on_two_nodes_and_resumes_after_a_requeue(harness, jobs, tmp_path):
    harness.bucket = str(tmp_path / "bucket")  # a folder, as on a shared file system
    job = tmp_path / "probe.yaml"
    params = {"arch": "resnet18", "image_size": 32, "epochs": 40, "save_epochs": 4, "eval_epochs": 0}
    job.write_text(json.dumps({"extends": "resnet-lincls", "params": params, **harness.job}))
    hub_file("timm/resnet18.a1_in1k")
    handle = jobs.submit_file(job, nodes=2)
    await_checkpoint(handle)
    assert harness.field(handle.run, "%N") == "n[0-1]"
    harness.interrupt(handle.run)
    status = finish(handle)

    assert status.attempt == 2
    assert "Restarts=1" in harness.record(handle.run)
    resumed_at = int(re.search(r"Resumed from \S+ at step (\d+)", log_of(handle, attempt=2))[1])
    assert 0 < resumed_at < status.checkpoint.step
    digests = final_digests(handle.url)
    assert digests == {"0": digests["0"], "1": digests["0"]}
    assert status.metrics["top1"] > 0.85
    print(f"resumed at step {resumed_at} of {status.checkpoint.step}: {status.metrics}")


def test_warning_before_the_time_limit_leads_to_a_save_a_requeue_and_a_resume(harness, jobs):
    handle = jobs.submit("train", resources={"nodes": 2}, options={"slurm": {"time": "1h", "warning": "20m"}})
    await_checkpoint(handle)
    assert keys_file(handle).stat().st_mode & 0o777 == 0o600
    assert harness.field(handle.run, "%l") == "1:00:00"
    harness.slurm.run("scontrol", "update", f"job={job_id(handle.run)}", "TimeLimit=20")
    wait_until(lambda: harness.field(handle.run, "%T") == "PENDING", "Slurm's warning", PATIENCE)
    status = handle.status()
    assert status.state == "queued"
    assert "received SIGUSR1" in status.message
    harness.slurm.run("scontrol", "update", f"job={job_id(handle.run)}", "TimeLimit=60")
    harness.release(handle.run)
    assert finish(handle).attempt == 2
    assert log_of(handle, attempt=2, ranks=[1]) == "rank 1 resumed from parting\n"
    wait_until(lambda: not harness.busy(handle.run), "the job to end")
    assert not keys_file(handle).exists()


def test_killed_agent_is_replaced_without_losing_the_allocation(harness, jobs):
    handle = jobs.submit("train", resources={"nodes": 2})
    await_checkpoint(handle)
    agents = []
    for process in harness.slurm.processes():
        with suppress(psutil.Error):
            if process.cmdline()[-1:] == [handle.url] and process.environ()["JOBKIT_NODE"] == "1":
                agents.append(process)
    agents[0].send_signal(signal.SIGKILL)
    assert finish(handle).attempt == 2
    assert log_of(handle, attempt=2, ranks=[1]) == "rank 1 resumed from parting\n"
    assert "Restarts=0" in harness.record(handle.run)


def test_job_on_a_failed_node_is_requeued_and_resumes(harness, jobs):
    handle = jobs.submit("train", resources={"nodes": 2})
    await_checkpoint(handle)
    harness.slurm.run("scontrol", "update", "NodeName=n1", "State=DOWN", "Reason=test")
    harness.slurm.run("scontrol", "update", "NodeName=n1", "State=RESUME", check=False)  # it may be back
    harness.release(handle.run)
    assert finish(handle).attempt == 2
    assert "rank 1 resumed from" in log_of(handle, attempt=2)


def test_scancel_leaves_time_for_a_slow_save_and_is_not_answered_with_a_requeue(harness, jobs):
    handle = jobs.submit("train", "3")
    await_checkpoint(handle)
    harness.slurm.run("scancel", job_id(handle.run))
    wait_until(lambda: not harness.busy(handle.run), "the job to end", PATIENCE)
    assert not keys_file(handle).exists()  # by the job itself, since nobody has waited for it yet
    status = finish(handle, "failed")
    assert "is CANCELLED" in status.message
    assert status.checkpoint.name == "parting"


def test_slurm_receives_the_resources_and_status_says_why_a_job_waits(harness, jobs):
    resources = {"nodes": 2, "devices": 4, "device_type": "npu", "max_time": "2h"}
    options = {"partition": "brief", "account": "lab", "cpus": 6, "memory": "1G"}
    handle = jobs.submit("report", resources=resources, options={"slurm": options})
    assert harness.field(handle.run, "%P %a %D %c %m %b %l") == "brief lab 2 6 1G gres:npu:4 2:13:00"
    wait_until(lambda: "set options.slurm.time" in handle.status().message, "the reason")


def test_refusal_gives_slurms_words_and_leaves_no_keys(jobs, tmp_path):
    with pytest.raises(BackendError, match="invalid partition specified: nowhere"):
        jobs.submit("report", options={"slurm": {"partition": "nowhere"}})
    assert [file.name for file in tmp_path.rglob("*.sh") if file.name != "node.sh"] == ["job.sh"]


@pytest.mark.parametrize(
    ("options", "words"),
    [
        ({"python": "/no/python"}, "/no/python: not found"),
        ({"setup": ["true", "false"]}, "line 2 of options"),
    ],
)
def test_failure_before_the_agent_is_explained(jobs, options, words):
    handle = jobs.submit("report", options={"slurm": options})
    assert words in finish(handle, "failed").message
    assert not keys_file(handle).exists()


class TestFollowers:
    def follow(self, harness, jobs, mode):
        first = jobs.submit(mode, native={"slurm": {"hold": True}})
        second = jobs.submit_file(jobs.file("report"), after=first)
        assert harness.field(second.run, "%E") == f"afterok:{job_id(first.run)}(unfulfilled)"
        harness.slurm.run("scontrol", "release", job_id(first.run))
        return first, second

    def follow_forgotten(self, jobs, earlier):
        """As if `earlier` had ended, and Slurm had dropped it, just before the follower's sbatch."""
        order = submission.order_job(
            earlier.session, jobs.file("report"), submission.JobFlags(backend="slurm")
        )
        with Reservation(earlier.session) as reservation:
            run = submission.prepare(earlier.session, order, reservation)
        forgotten = {**earlier.run.submission.handle, "job_id": "9999", "folder": "/long/gone"}
        run = dataclasses.replace(
            run, submissions=[dataclasses.replace(run.submission, waits_for=[forgotten])]
        )
        return RunHandle(earlier.session, submission.start(earlier.session, run))

    def test_waits_in_slurm_and_starts_after_a_success(self, harness, jobs):
        first, second = self.follow(harness, jobs, "report")
        finish(second)
        finish(self.follow_forgotten(jobs, first))

    def test_never_starts_after_a_failure(self, harness, jobs):
        first, second = self.follow(harness, jobs, "fail")
        wait_until(lambda: harness.field(second.run, "%T") == "CANCELLED", "Slurm itself to end the follower")
        assert finish(second, "failed").attempt == 0
        assert not keys_file(second).exists()
        with pytest.raises(BackendError, match=f"Run {first.id} has not succeeded"):
            self.follow_forgotten(jobs, first)


def test_job_that_slurm_does_not_list_has_ended_only_on_its_own_cluster(jobs):
    handle = jobs.submit("report", native={"slurm": {"hold": True}})

    def state(**changes):
        changed = {**handle.run.submission.handle, **changes} if changes else {}
        submissions = [dataclasses.replace(handle.run.submission, handle=changed)]
        return backend_of(handle).status(dataclasses.replace(handle.run, submissions=submissions)).state

    assert state() == "queued"  # found although the submitter died before it could record the id
    assert state(folder="/long/gone") == "ended"
    assert state(folder="/long/gone", cluster="another") == "unknown"


def test_container_command_gets_the_image_and_the_mounts(harness, jobs, tmp_path, monkeypatch):
    """Apptainer is a stand-in here, which records its arguments and runs the command uncontained."""
    apptainer = tmp_path / "bin" / "apptainer"
    apptainer.parent.mkdir()
    apptainer.write_text(
        f"#!/bin/sh\nprintf '%s\\n' \"$@\" >{tmp_path}/arguments\n"
        'until [ "$1" = docker://lab/ms:2.3 ]; do shift; done; shift; exec "$@"\n'
    )
    apptainer.chmod(0o755)
    cache = tmp_path / "node cache"
    options = {
        "container": "apptainer",
        "mounts": ["/my data:/data"],
        "cache": str(cache),
        "python": sys.executable,
        "setup": f"export PATH={apptainer.parent}:$PATH",
    }
    handle = jobs.submit("report", image="lab/ms:2.3", options={"slurm": options})
    finish(handle)
    binds = ["--bind", str(keys_file(handle).parent), "--bind", "/my data:/data", "--bind", str(cache)]
    assert (tmp_path / "arguments").read_text().splitlines()[:8] == ["exec", *binds, "docker://lab/ms:2.3"]
    assert (cache / "jobkit/runtime").is_dir()


@pytest.fixture(scope="module")
def login(slurm, tmp_path_factory):
    profile = f"echo 'Welcome! 42'; echo 'Quota: fine' >&2; PATH={shlex.quote(str(slurm.bin))}:$PATH\n"
    with Sshd(tmp_path_factory.mktemp("sshd"), profile) as server:
        yield server


class TestThroughSsh:
    @pytest.fixture
    def harness(self, slurm, login, s3_bucket, monkeypatch):
        monkeypatch.setenv("JOBKIT_SSH_COMMAND", login.ssh_command)
        cache = os.environ["JOBKIT_CACHE"]
        return SlurmHarness(f"s3://{s3_bucket}/team", slurm, host="login", python=sys.executable, cache=cache)

    test_secrets = BackendContract.test_secrets_reach_the_script_and_nothing_else
    test_cancel_while_queued = QueueContract.test_cancel_while_queued_never_starts

    def test_connection_that_breaks_after_sbatch_starts_no_twin(
        self, harness, jobs, login, tmp_path, monkeypatch
    ):
        breaking = tmp_path / "ssh"
        breaking.write_text(
            "#!/bin/sh\nscript=$(cat)\n"
            f'printf "%s\\n" "$script" | {login.ssh_command} "$@" >{tmp_path}/reply\ncode=$?\n'
            f'case "$script" in *"sbatch --parsable"*) exit 255;; esac\ncat {tmp_path}/reply; exit $code\n'
        )
        breaking.chmod(0o755)
        monkeypatch.setenv("JOBKIT_SSH_COMMAND", str(breaking))
        handle = jobs.submit("report")
        finish(handle)
        assert harness.accepted(handle.run) == 1
        assert "looks for the job" in jobs.notices[-1]
        assert keys_file(handle).parent.parent == login.home / ".local/state/jobkit/slurm"

    def test_path_that_the_login_node_lacks_is_refused(self, jobs):
        with pytest.raises(UsageError, match="login has no /no/such/data"):
            jobs.submit("report", inputs={"data": {"from": "/no/such/data", "mode": "in-place"}})

    def test_unreachable_login_node_does_not_end_a_run(self, jobs, login, monkeypatch):
        handle = jobs.submit("report", native={"slurm": {"hold": True}})
        with monkeypatch.context() as broken:
            broken.setenv("JOBKIT_SSH_COMMAND", f"{login.ssh_command} -p {free_port()}")
            assert handle.status().state == "queued"
            with pytest.raises(BackendError, match=r"ssh to login failed: .*Connection refused"):
                jobs.submit("report")


def test_the_live_doctor_finds_that_all_holds(harness, jobs, monkeypatch, tmp_path):
    def release():
        session = Session(harness.bucket)
        wait_until(lambda: any(session.run_ids()), "the probe", PATIENCE)
        run_id = next(session.run_ids())
        wait_until(lambda: session.storage.stat(session.load(run_id).paths.result(1)), "its fault", PATIENCE)
        harness.release(session.load(run_id))

    place = ["--backend", "slurm", "--bucket", harness.bucket, "--set", f"options.slurm.folder={tmp_path}"]
    with ThreadPoolExecutor() as pool:
        released = pool.submit(release)
        assert_all_held_on_a_cluster(probe(monkeypatch, *place))
    released.result()
