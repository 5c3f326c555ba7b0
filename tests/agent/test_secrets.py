"""No secret or storage key reaches the bucket, and the script still has all that it needs."""

import gzip
import io
import os
import runpy
import stat

import numpy
import pytest

from jobkit.errors import StorageError
from jobkit.storage.api import Storage
from jobkit.storage.disk import make_private_folder
from tests.support.fault_proxy import error_reply
from tests.support.jobs import log_of, pulled
from tests.support.minio import SECRET_KEY
from tests.support.programs import ROOT

TOKEN = "tok_0123456789"
needs_root = pytest.mark.skipif(os.geteuid() != 0, reason="only root can give a folder to another user")


@pytest.fixture(autouse=True)
def token(monkeypatch):
    monkeypatch.setenv("MY_TOKEN", TOKEN)


def objects_with(bucket, *secrets):
    storage = Storage()
    contents = {info.key: storage.read_bytes(f"{bucket}/{info.key}") for info in storage.list(bucket)}
    return [key for key, data in contents.items() if any(secret.encode() in data for secret in secrets)]


@pytest.mark.slow
def test_files_lose_their_secrets_in_the_bucket_and_have_them_again_after_a_restart(
    jobs, s3_bucket, tmp_path
):
    script = """
    import json, pickle
    from jobkit import job
    token, save = os.environ["MY_TOKEN"], OUT / "checkpoint-1"
    if RESUME:
        settings = [json.loads(file.read_text()) for file in (save / "config.json", Path("args.json"))]
        sys.exit(print([*settings, pickle.loads((save / "args.bin").read_bytes())] == [{"token": token}] * 3))
    assert not [name for name in os.environ if name.startswith("AWS_") and "KEY" in name]
    fetch = f"from jobkit import job; print((job.stage({os.environ['DATA']!r}) / 'a').read_text())"
    subprocess.run([sys.executable, "-c", fetch], check=True)
    subprocess.run("env > $JOBKIT_OUTPUT/env.log", shell=True)
    Path("args.json").write_text(json.dumps({"token": token}))
    job.log_metrics({f"score {token}": 1})
    save.mkdir()
    (save / "config.json").write_text(json.dumps({"token": token}))
    (save / "args.bin").write_bytes(pickle.dumps({"token": token}))
    job.commit(save, wait=60)
    os.kill(os.getpid(), signal.SIGKILL)
    """
    bucket = f"s3://{s3_bucket}"
    Storage().write_bytes(f"{bucket}/data/a", b"fetched")
    run = jobs.submit(script, bucket=bucket, secrets=["MY_TOKEN"], env={"DATA": f"{bucket}/data"})
    assert run.wait().state == "succeeded"
    assert (log_of(run, attempt=1), log_of(run, attempt=2)) == ("fetched\n", "True\n")
    assert objects_with(bucket, TOKEN, SECRET_KEY) == []
    files = pulled(run, tmp_path / "out")
    assert b"\nMY_TOKEN=***\n" in b"\n" + files["env.log"]
    assert files["checkpoint-1/config.json"] == b'{"token": "SECRET_MY_TOKE"}'


@pytest.mark.slow
def test_compressed_and_private_files_are_safe_in_a_folder_bucket_and_whole_after_a_restart(jobs, tmp_path):
    script = """
    import gzip, hashlib, numpy, shutil
    from jobkit import job
    token, save = os.environ["MY_TOKEN"], OUT / "checkpoint-1"
    files = [save / "args.npz", save / "closed/model.pt", OUT / "keys/env.gz", save / "open.pt"]
    if not RESUME:
        os.umask(0o022)
        save.mkdir()
        for file in files[1:3]:
            file.parent.mkdir(0o700)
        numpy.savez_compressed(files[0], argv=["train.py", token])
        files[0].chmod(0o600)
        files[1].write_bytes(b"weights")
        files[2].write_bytes(gzip.compress(f"token={token}".encode()))
        files[3].write_bytes(b"weights")
        job.commit(save, wait=60)
    print([hashlib.sha256(file.read_bytes()).hexdigest() for file in files])
    if not RESUME:
        os.kill(os.getpid(), signal.SIGKILL)
    print([bool(file.stat().st_mode & 0o044) for file in files])
    """
    bucket = tmp_path / "folder"
    run = jobs.submit(script, bucket=str(bucket), secrets=["MY_TOKEN"])
    assert run.wait().state == "succeeded"
    assert log_of(run, attempt=2) == log_of(run, attempt=1) + "[False, False, False, True]\n"
    files = pulled(run, tmp_path / "out")
    assert list(numpy.load(io.BytesIO(files["checkpoint-1/args.npz"]))["argv"]) == [
        "train.py",
        "SECRET_MY_TOKE",
    ]
    assert gzip.decompress(files["keys/env.gz"]) == b"token=***"
    for folder in (bucket, tmp_path / "out"):
        names = ("args.npz", "model.pt", "env.gz", "open.pt")
        readable = [{bool(file.stat().st_mode & 0o044) for file in folder.rglob(name)} for name in names]
        assert readable == [{False}, {False}, {False}, {True}]


@pytest.mark.slow
def test_unsent_files_lose_a_secret_that_has_been_renewed_since(submit_through_proxy, proxy, monkeypatch):
    script = """
    (OUT / "keys.txt").write_text(f"{os.environ['MY_TOKEN']} {os.environ['AWS_SECRET_ACCESS_KEY']}")
    """
    proxy.rule = lambda request: request.key.endswith("keys.txt") and error_reply(403, "AccessDenied")
    run = submit_through_proxy(script, secrets=["MY_TOKEN", "AWS_ACCESS_KEY_ID"], timeouts={"flush": "1s"})
    assert run.wait().state == "failed"
    monkeypatch.setenv("MY_TOKEN", "another-token")
    assert run.resume().wait().state == "succeeded"
    assert Storage().read_bytes(f"{proxy.bucket}/runs/{run.id}/output/keys.txt") == b"*** ***"


def test_a_private_folder_is_closed_to_others(tmp_path):
    (tmp_path / "run").mkdir(0o755)
    make_private_folder(tmp_path / "run")
    assert stat.S_IMODE((tmp_path / "run").stat().st_mode) == 0o700


@needs_root
def test_another_users_folder_is_refused(tmp_path):
    (tmp_path / "run").mkdir()
    os.chown(tmp_path / "run", 4242, 4242)
    with pytest.raises(StorageError, match="belongs to another user"):
        make_private_folder(tmp_path / "run")


@pytest.mark.parametrize(
    "place, owner, mode",
    [
        ("digest", os.geteuid(), 0o777),
        pytest.param("digest", 4242, 0o755, marks=needs_root),
        pytest.param(".", 4242, 0o755, marks=needs_root),
    ],
)
def test_the_boot_file_imports_nothing_that_another_user_could_write(
    tmp_path, monkeypatch, place, owner, mode
):
    monkeypatch.setenv("JOBKIT_CACHE", str(tmp_path / "shared"))
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "own"))
    monkeypatch.setattr(os.path, "isdir", lambda path, isdir=os.path.isdir: path != "/cache" and isdir(path))
    shared = tmp_path / "shared/jobkit/runtime"
    (shared / "digest").mkdir(0o700, parents=True)
    safe_parent = runpy.run_path(str(ROOT / "entrypoints/boot.py"))["safe_parent"]
    assert safe_parent("digest") == str(shared)
    os.chown(shared / place, owner, -1)
    (shared / place).chmod(mode)
    assert safe_parent("digest") == str(tmp_path / "own/jobkit/runtime")
