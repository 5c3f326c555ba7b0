import hashlib
import json
import os
import re
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path

import pytest

import jobkit
from jobkit.client.jobfile import samples
from jobkit.client.jobfile.hub import HubAddress, parse_hub_url
from jobkit.client.submit import inputs as input_module
from jobkit.client.submit.inputs import prepare_inputs
from jobkit.errors import ChangedError, StorageError, UsageError
from jobkit.model.resolved_job import Input, ResolvedJob
from jobkit.storage.api import Storage
from tests.support.job_files import write_files

FILES = {"猫/a b.jpg": b"cat", "dog/100%.jpg": b"dog"}


def prepare(source, bucket, *, mode="copy", local=False, dry_run=False, on_progress=None):
    """Return the new source, and the phases that were reported."""
    phases = set()

    def note(progress):
        phases.add(progress.phase)
        if on_progress:
            on_progress(progress)

    job = ResolvedJob("job", ["ls"], inputs={"data": Input(str(source), mode)})
    job = prepare_inputs(
        job, str(bucket), Storage(), nodes_see_local_files=local, dry_run=dry_run, on_progress=note
    )
    return job.inputs["data"].source, phases


def stored(url):
    storage = Storage()
    return {info.key: storage.read_bytes(url + info.key) for info in storage.list(url)}


@pytest.fixture
def data(tmp_path):
    write_files(tmp_path / "data", FILES)
    return tmp_path / "data"


@pytest.fixture(params=["folder", pytest.param("s3", marks=pytest.mark.slow)])
def bucket(request, tmp_path):
    return (
        str(tmp_path / "bucket")
        if request.param == "folder"
        else f"s3://{request.getfixturevalue('s3_bucket')}/team"
    )


def test_a_private_file_stays_private_in_a_folder_bucket(data, tmp_path, monkeypatch):
    public = prepare(data, tmp_path / "bucket")[0]
    (data / "dog/100%.jpg").chmod(0o600)
    own = prepare(data, tmp_path / "bucket")[0]
    assert [bool(Path(own, name).stat().st_mode & 0o077) for name in FILES] == [True, False]
    monkeypatch.setattr(os, "geteuid", lambda: os.getuid() + 1)
    assert prepare(data, tmp_path / "bucket")[0] not in (public, own)


@pytest.mark.slow
def test_private_code_and_outputs_stay_private_in_a_folder_bucket(tmp_path):
    script = 'cd "$JOBKIT_OUTPUT"; echo 1 > public; umask 077; echo 2 > key\n'
    write_files(tmp_path / "job", {"job.yaml": "run: bash train.sh\n", "train.sh": script})
    (tmp_path / "job/train.sh").chmod(0o600)
    bucket = tmp_path / "bucket"
    assert jobkit.submit(tmp_path / "job", bucket=str(bucket)).wait(120).state == "succeeded"
    files = [next(bucket.glob(name)) for name in ("code/*", "runs/*/output/key", "runs/*/output/public")]
    assert [bool(file.stat().st_mode & 0o077) for file in files] == [False, False, True]


def test_a_folder_is_uploaded_once_and_named_by_its_content(data, bucket):
    url, phases = prepare(data, bucket)
    assert url.startswith(f"{bucket}/inputs/") and "uploading" in phases and stored(url) == FILES
    data = data.rename(data.with_name("moved"))
    assert prepare(data, bucket) == (url, {"verifying"})
    write_files(data, {"dog/100%.jpg": b"DOG"})
    assert prepare(data, bucket)[0] != url and stored(url) == FILES


def test_a_file_keeps_its_name(data, bucket):
    url, _ = prepare(data / "猫/a b.jpg", bucket)
    assert url.endswith("/a b.jpg") and Storage().read_bytes(url) == b"cat"


def test_an_upload_that_lost_a_file_is_made_again(data, bucket):
    url, _ = prepare(data, bucket)
    Storage().delete(url + "dog/100%.jpg")
    assert prepare(data, bucket)[0] == url and stored(url) == FILES


def test_a_bucket_url_must_exist(bucket):
    Storage().write_bytes(f"{bucket}/imagenet/a", b"a")
    assert prepare(f"{bucket}/imagenet", bucket, local=True)[0] == f"{bucket}/imagenet"
    with pytest.raises(UsageError, match=r"(?s)Input 'data'.*imagenet"):
        prepare(f"{bucket}/imagene", bucket, local=True)


def test_data_that_changes_during_its_upload_is_not_published(data, tmp_path):
    def change(progress):
        if progress.phase == "uploading" and progress.done_files == 2:
            write_files(data, {"late.jpg": b"late"})

    with pytest.raises(ChangedError, match="changed during its upload"):
        prepare(data, tmp_path / "bucket", on_progress=change)
    assert not list(tmp_path.glob("bucket/inputs/*.json"))


def test_unchanged_data_is_not_read_again(data, tmp_path, monkeypatch):
    monkeypatch.setattr(input_module, "_SETTLED_NS", 0)
    url, _ = prepare(data, tmp_path / "bucket")
    assert prepare(data, tmp_path / "bucket") == (url, set())
    write_files(data, {"dog/100%.jpg": b"a dog"})
    assert prepare(data, tmp_path / "bucket")[0] != url


def test_links_are_followed_and_keys_and_the_bucket_stay_behind(data):
    write_files(data, {".env": "KEY=1", ".git/HEAD": "", "bucket/runs/x": ""})
    (data / "again").symlink_to("dog")
    (data / "dog/up").symlink_to("..")
    assert stored(prepare(data, data / "bucket")[0]) == {**FILES, "again/100%.jpg": b"dog"}


def test_what_is_left_where_it_is(data, tmp_path):
    bucket = tmp_path / "bucket"
    assert prepare(data, bucket, local=True)[0] == str(data)
    assert prepare("/mnt/shared", bucket, mode="in-place")[0] == "/mnt/shared"
    assert prepare("run://probe-1/latest", bucket)[0] == "run://probe-1/latest"
    assert not bucket.exists()


def test_an_empty_folder_is_refused(tmp_path):
    with pytest.raises(UsageError, match="holds no files"):
        prepare(tmp_path, tmp_path / "bucket")


def test_a_dry_run_writes_nothing(data, hub, tmp_path, private_home):
    bucket = tmp_path / "bucket"
    planned = [
        prepare(source, bucket, dry_run=True)[0] for source in (data, "sample://digits", "hf://org/repo")
    ]
    assert not bucket.exists() and not os.listdir(private_home)
    assert planned[0] == prepare(data, bucket)[0]


def test_a_sample_is_made_once_for_each_version(tmp_path, monkeypatch):
    def offer(version):
        sample = samples.Sample(lambda folder: (folder / "a.txt").write_text(str(version)), version)
        monkeypatch.setitem(samples.SAMPLES, "tiny-text", sample)

    offer(1)
    url, _ = prepare("sample://tiny-text", tmp_path / "bucket")
    assert stored(url) == {"a.txt": b"1"} and prepare("sample://tiny-text", tmp_path / "bucket") == (
        url,
        set(),
    )
    offer(2)
    assert stored(prepare("sample://tiny-text", tmp_path / "bucket")[0]) == {"a.txt": b"2"}


def test_a_sample_in_a_folder_bucket_is_as_readable_as_any_new_file(tmp_path, monkeypatch):
    sample = samples.Sample(lambda folder: (folder / "a.txt").write_text("text"), 1)
    monkeypatch.setitem(samples.SAMPLES, "tiny-text", sample)
    before = os.umask(0o022)
    try:
        prepare("sample://tiny-text", tmp_path / "bucket")
    finally:
        os.umask(before)
    (file,) = (tmp_path / "bucket").rglob("a.txt")
    assert file.stat().st_mode & 0o777 == 0o644


@pytest.mark.parametrize(
    ("url", "address"),
    [
        ("hf://timm/resnet18.a1_in1k", ("timm/resnet18.a1_in1k", "model", None, "")),
        ("hf://org/repo@v1.0/onnx/a@2x.bin", ("org/repo", "model", "v1.0", "onnx/a@2x.bin")),
        ("hf://datasets/org/repo@refs/pr/3/train/", ("org/repo", "dataset", "refs/pr/3", "train/")),
    ],
)
def test_hub_addresses(url, address):
    assert parse_hub_url(url) == HubAddress(*address)


class HubHandler(BaseHTTPRequestHandler):
    """The hub's file downloads, for one repository that holds one file."""

    content = b"weights" * 1000

    def do_HEAD(self):
        found = self.path.startswith("/org/repo/") and self.path.endswith("/model.bin")
        self.send_response(200 if found else 404)
        self.send_header("X-Repo-Commit", "a" * 40)
        self.send_header("ETag", hashlib.sha256(self.content).hexdigest())
        self.send_header("Content-Length", str(len(self.content) if found else 0))
        if self.path.startswith("/org/gated/"):
            self.send_header("X-Error-Code", "GatedRepo")
        elif not self.path.startswith("/org/repo/"):
            self.send_header("X-Error-Code", "RepoNotFound")
        self.end_headers()
        return found

    def do_GET(self):
        if match := re.match(r"/api/models/org/(?:repo|gated)/tree/main(/[^?]+)?", self.path):
            entry = {"type": "file", "path": "model.bin", "size": len(self.content), "oid": "b" * 40}
            self.send_response(404 if match[1] else 200)
            self.send_header("X-Error-Code", "EntryNotFound" if match[1] else "")
            self.end_headers()
            self.wfile.write(json.dumps({} if match[1] else [entry]).encode())
        elif self.do_HEAD():
            self.server.downloads += 1
            self.wfile.write(self.content)

    def log_message(self, *arguments):
        pass


@pytest.fixture
def hub(tmp_path, monkeypatch):
    from huggingface_hub import constants

    with ThreadingHTTPServer(("127.0.0.1", 0), HubHandler) as server:
        threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
        server.downloads = 0
        endpoint = f"http://127.0.0.1:{server.server_port}"
        monkeypatch.setattr(constants, "ENDPOINT", endpoint)
        monkeypatch.setattr(
            constants, "HUGGINGFACE_CO_URL_TEMPLATE", endpoint + "/{repo_id}/resolve/{revision}/{filename}"
        )
        monkeypatch.setattr(constants, "HF_HUB_CACHE", str(tmp_path / "hub"))
        monkeypatch.setattr(constants, "HF_HUB_OFFLINE", False)
        monkeypatch.setattr(constants, "HF_HUB_DISABLE_IMPLICIT_TOKEN", True)
        yield server
        server.shutdown()


@pytest.mark.slow
def test_a_dry_run_asks_the_hub_and_downloads_nothing(hub, tmp_path):
    for source in ("hf://org/repo", "hf://org/repo/model.bin"):
        assert prepare(source, tmp_path / "bucket", dry_run=True)[0] == source
    for source, message in {
        "hf://org/other": "no model 'org/other'",
        "hf://org/gated": "is gated",
        "hf://org/repo/typo.bin": "was not found",
        "hf://org/repo/typo/": "has no file or folder",
    }.items():
        with pytest.raises(UsageError, match=message):
            prepare(source, tmp_path / "bucket", dry_run=True)
    assert not hub.downloads


@pytest.mark.slow
def test_a_hub_file_is_stored_and_then_works_offline(hub, tmp_path, capfd):
    url, phases = prepare("hf://org/repo/model.bin", tmp_path / "bucket", local=True)
    assert Path(url).name == "model.bin" and Path(url).read_bytes() == HubHandler.content
    assert "copying" in phases and capfd.readouterr() == ("", "")
    with pytest.raises(UsageError, match="no model 'org/other'"):
        prepare("hf://org/other/model.bin", tmp_path / "bucket")
    with pytest.raises(UsageError, match="was not found"):
        prepare("hf://org/repo/typo.bin", tmp_path / "bucket")

    hub.shutdown()
    hub.server_close()
    prepare("hf://org/repo/model.bin", tmp_path / "other", dry_run=True)
    assert Path(prepare("hf://org/repo/model.bin", tmp_path / "other")[0]).read_bytes() == HubHandler.content
    assert stored(prepare("hf://org/repo", tmp_path / "other")[0]) == {"model.bin": HubHandler.content}
    with pytest.raises(StorageError, match="HF_ENDPOINT"):
        prepare("hf://org/never-fetched", tmp_path / "other")
