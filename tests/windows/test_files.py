"""Moving data with real Windows CPython: the same bytes as on Linux, and no name that takes another's place."""

import os
import re
import subprocess
import tarfile
import threading
from pathlib import Path

import pytest

from jobkit import system
from jobkit.staging.pack import pack
from jobkit.staging.sync import sync
from jobkit.storage.api import Storage
from jobkit.storage.download import PART
from tests.support.fault_proxy import FaultProxy
from tests.support.staging import dataset, noise, read_tree, tar_bytes, write_tree, zip_bytes
from tests.support.waiting import wait_until

pytestmark = pytest.mark.extended

FILES = {
    "数据/猫 1.txt": b"unix\nwindows\r\n\x1a and on",
    "run.bat": b"echo",
    "empty": b"",
    "large.bin": noise(9 << 20),
    "long/" + "long" * 55: b"deep",
}
ODD = [
    *("CON", "aux.txt", "a:b.jpg", "a:b.json", "what?", "dot.", "dot", "space ", "C:/x", "nul/x"),
    *("back\\slash", "..\\..\\outside", "README", "readme", "Cat/1", "cat/1", "LONGFI~1.TXT"),
]
ODD_FILES = {name: name.encode() for name in ODD}


def assert_all_arrived(folder, files=ODD_FILES):
    """Each file's content is its name at the source."""
    found = read_tree(folder)
    assert sorted(found.values()) == sorted(files.values())
    assert len({name.lower() for name in found}) == len(found)
    assert not [name for name in found if re.search(r"[:?\\]|[. ]$|^(CON|aux\.txt|nul/x)$", name)]
    assert found["dot"] == b"dot"
    return {content.decode(): name for name, content in found.items()}


def modes(folder):
    return {name: os.stat(Path(folder, name)).st_mode & 0o104 for name in read_tree(folder)}


def test_a_folder_goes_up_and_comes_down_unchanged(windows, s3_bucket, tmp_path):
    files, url = {**FILES, **dataset(1200)}, f"obs://{s3_bucket}/data"
    source, dest = Path(write_tree(tmp_path / "源", files)), tmp_path / "目标"
    assert windows.jobkit_json("sync-data", source, url)["copied_files"] == len(files)
    assert windows.jobkit_json("sync-data", source, url)["copied_files"] == 0
    on_linux = sync(url, str(tmp_path / "linux")).path
    assert read_tree(on_linux) == files
    assert set(modes(on_linux).values()) == {0o004}
    windows.jobkit("sync-data", url, dest)
    assert read_tree(dest) == files
    assert windows.jobkit_json("sync-data", url, dest)["copied_files"] == 0


def test_read_only_files_are_replaced_and_deleted(windows, tmp_path):
    source, dest = Path(write_tree(tmp_path / "source", {"a": b"1", "d/b": b"2"})), tmp_path / "dest"
    windows.jobkit("sync-data", source, dest)
    write_tree(dest, {"own/c": b"3"})
    for name in read_tree(dest):
        (dest / name).chmod(0o444)
    (source / "a").write_bytes(b"new")
    (source / "d/b").unlink()
    assert "--yes" in windows.jobkit("sync-data", source, dest, "--delete", code=2).stderr
    windows.jobkit("sync-data", source, dest, "--delete", "--yes")
    assert read_tree(dest) == {"a": b"new"}


def test_every_spelling_of_a_local_folder(windows, tmp_path):
    write_tree(windows.drive_c / "My Data", {"d/a": b"1"})
    share = windows.drive_c.parent / "dosdevices/unc/server"
    share.mkdir(parents=True)
    (share / "share").symlink_to(windows.drive_c)
    spellings = [
        "C:\\My Data\\",
        "file:///C:/My Data",
        "\\\\server\\share\\My Data",
        "file://server/share/My Data",
    ]
    for number, spelling in enumerate(spellings):
        windows.jobkit("sync-data", spelling, f"copy\\{number}", cwd=tmp_path)
        assert read_tree(tmp_path / f"copy/{number}") == {"d/a": b"1"}
    assert "inside the source" in windows.jobkit("sync-data", "C:\\My Data", "c:\\my data\\d", code=2).stderr
    assert "Q:\\ does not exist" in windows.jobkit("sync-data", "C:\\My Data", "Q:\\data", code=1).stderr


def test_the_cache_is_filled_listed_and_emptied(windows, s3_bucket, tmp_path, private_home):
    url = sync(write_tree(tmp_path / "source", FILES), f"s3://{s3_bucket}/data").path
    path = windows.jobkit_json("sync-data", url)["path"]
    assert read_tree(path[2:].replace("\\", "/")) == FILES
    assert windows.jobkit_json("sync-data", url)["copied_files"] == 0
    (cached,) = windows.jobkit_json("cache", "list")["datasets"]
    assert (cached["complete"], cached["in_use"], cached["files"]) == (True, False, len(FILES))
    windows.jobkit("cache", "prune", url)
    assert not read_tree(private_home / "cache/jobkit/data")


def test_a_pack_is_the_same_as_from_linux(windows, s3_bucket, tmp_path):
    files = {**FILES, **dataset(20)}
    source, url = Path(write_tree(tmp_path / "source", files)), f"s3://{s3_bucket}/pack"
    windows.jobkit("pack", source, url)
    windows.jobkit("pack", source, tmp_path / "windows")
    assert read_tree(tmp_path / "windows") == read_tree(pack(str(source), str(tmp_path / "linux")).path)
    windows.jobkit("sync-data", url, tmp_path / "dest")
    assert read_tree(tmp_path / "dest") == files


@pytest.mark.parametrize("form", ["folder", "pack", "tar"])
def test_every_name_of_a_linux_node_gets_a_file_of_its_own(windows, s3_bucket, tmp_path, form):
    files = {name: content for name, content in ODD_FILES.items() if form != "folder" or ".." not in name}
    url, dest, flags = f"s3://{s3_bucket}/data", tmp_path / "a/b/dest", ["--extract"] * (form == "tar")
    source = write_tree(tmp_path / "source", {"x.tar": tar_bytes(files.items())} if flags else files)
    (pack if form == "pack" else sync)(source, url)
    told = windows.jobkit("sync-data", url, dest, *flags).stderr
    places = assert_all_arrived(dest, files)
    assert len(read_tree(tmp_path / "a")) == len(files)
    assert f"Renamed {sum(name != place for name, place in places.items())} files" in told
    assert places["a:b.jpg"][:-3] == places["a:b.json"][:-4]
    again = windows.jobkit_json("sync-data", url, dest, "--delete", *flags)
    assert (again["copied_files"], again["deleted_files"]) == (0, 0)


def test_names_and_modes_pass_from_bucket_to_bucket_and_into_a_pack(windows, s3_bucket, tmp_path):
    files = {name: content for name, content in ODD_FILES.items() if ".." not in name}
    source, url = write_tree(tmp_path / "source", files), f"s3://{s3_bucket}"
    Path(source, "CON").chmod(0o755)
    Path(source, "dot").chmod(0o600)
    sync(source, f"{url}/first")
    for command in ("sync-data", "pack"):
        windows.jobkit(command, f"{url}/first", f"{url}/{command}")
        copy = sync(f"{url}/{command}", str(tmp_path / command)).path
        assert (read_tree(copy), modes(copy)) == (files, modes(source))


def test_archives_and_loose_files_do_not_overwrite_each_other(windows, tmp_path):
    files = {
        "a.tar": tar_bytes([("name", b"tar\n"), ("Dir/x", b"x")]),
        "b.zip": zip_bytes(
            [("NAME", b"zip\n"), ("dir\\x", b"y"), ("in.zip", zip_bytes([("aux", b"inner")]))]
        ),
        "Name": b"loose",
    }
    source, dest = Path(write_tree(tmp_path / "source", files)), tmp_path / "dest"
    windows.jobkit("sync-data", source, dest, "--extract", "--nested")
    found = read_tree(dest)
    assert sorted(found.values()) == [b"inner", b"loose", b"tar\n", b"x", b"y", b"zip\n"]
    assert len({name.lower() for name in found}) == 6
    assert windows.jobkit_json("sync-data", source, dest, "--extract", "--nested")["copied_files"] == 0


def test_a_link_in_an_archive_becomes_what_it_leads_to(windows, tmp_path):
    links = {"latest": "step:1", "chain": "latest/w", "lost": "nowhere", "step:1/up": "..", "loop": "loop"}
    members = [("step:1/w", b"weights"), ("hard", tarfile.LNKTYPE, "step:1/w")]
    (tmp_path / "x.tar").write_bytes(
        tar_bytes([*members, *((n, tarfile.SYMTYPE, t) for n, t in links.items())])
    )
    windows.jobkit("sync-data", tmp_path / "x.tar", tmp_path / "dest", "--extract")
    found = read_tree(tmp_path / "dest")
    assert {found[name] for name in ("latest/w", "chain", "hard")} == {b"weights"}
    assert (found["lost"], found["loop"]) == (b"nowhere", b"loop")


def test_a_name_whose_case_changes_at_the_source_follows(windows, tmp_path):
    source, dest = Path(write_tree(tmp_path / "source", {"a": b"1", "dir/b": b"2"})), tmp_path / "dest"
    windows.jobkit("sync-data", source, dest)
    write_tree(dest, {"NOTES": b"the user's"})
    (source / "a").rename(source / "A")
    (source / "dir").rename(source / "Dir")
    (source / "notes").write_bytes(b"the source's")
    assert "Renamed 1 file " in windows.jobkit("sync-data", source, dest).stderr
    found = read_tree(dest)
    assert [found.pop(name) for name in ("A", "Dir/b", "NOTES")] == [b"1", b"2", b"the user's"]
    assert list(found.values()) == [b"the source's"]


def test_all_that_moves_files_can_be_imported(windows):
    root = Path(system.__file__).parents[1]
    files = [
        file for name in ("storage", "staging", "runstore") for file in root.glob(f"jobkit/{name}/**/*.py")
    ]
    # The holder reads /proc, and moxing exists only on ModelArts.
    names = [
        ".".join(file.relative_to(root).with_suffix("").parts)
        for file in files
        if file.stem not in ("holder", "mox")
    ]
    windows.python("-c", f"import jobkit.job, {', '.join(names)}")


def test_locks_are_shared_or_exclusive_and_end_with_their_process(windows, tmp_path):
    program = """
import subprocess, sys
from jobkit import system
from jobkit.staging.locks import try_lock
path = sys.argv[1]
hold = "import sys; from jobkit.staging.locks import *; try_lock(sys.argv[1], shared=True); print(flush=True); input()"
pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE}
child = subprocess.Popen([sys.executable, "-c", hold, path], **pipes, **system.DETACHED)
child.stdout.readline()
assert system.is_alive(child.pid) and child.poll() is None
assert try_lock(path) is None
try_lock(path, shared=True).release()
child.kill()
child.wait()
assert not system.is_alive(child.pid)
with try_lock(path):
    assert try_lock(path, shared=True) is None
"""
    windows.python("-c", program, tmp_path / "lock")


def test_a_large_download_goes_on_after_a_kill(windows, minio, s3_bucket, tmp_path):
    content, killed = noise(PART + (1 << 20)), threading.Event()
    url = sync(write_tree(tmp_path / "source", {"large": content}), f"s3://{s3_bucket}/data").path

    def starts():
        return [
            r.headers["Range"].split("-")[0]
            for r in proxy.requests
            if (r.method, r.key) == ("GET", "data/large")
        ]

    def hold_the_last_part(request):
        return (
            "stall"
            if str(PART) in request.headers.get("Range", "").split("-")[0] and not killed.is_set()
            else None
        )

    def finished_parts():
        return sum(journal.read_bytes().count(b"\n") - 1 for journal in tmp_path.glob("cache/**/*.ranges"))

    with FaultProxy(minio.endpoint) as proxy:
        proxy.rule = hold_the_last_part
        env = {**minio.env(proxy.endpoint), "JOBKIT_CACHE": windows.path(tmp_path / "cache")}
        arguments = ("sync-data", url, tmp_path / "dest")
        command = windows.command("-m", "jobkit", *arguments)
        quiet = dict.fromkeys(("stdin", "stdout", "stderr"), subprocess.DEVNULL)
        with subprocess.Popen(command, env=windows.environment(**env), **quiet) as first:
            wait_until(lambda: finished_parts() == 1, "the first part")
            first.kill()
        killed.set()
        proxy.requests.clear()
        windows.jobkit(*arguments, env=env)
        assert starts() == [f"bytes={PART}"]
    assert read_tree(tmp_path / "dest") == {"large": content}


def test_a_run_from_linux_is_pulled_reported_and_removed(windows, jobs, s3_bucket, tmp_path):
    bucket = f"s3://{s3_bucket}/lab"
    run = jobs.submit(
        f"""
        import numpy
        from jobkit import job
        for name in {ODD!r}:
            (OUT / "odd" / name).parent.mkdir(parents=True, exist_ok=True)
            (OUT / "odd" / name).write_text(name)
        (OUT / "12:30").mkdir()
        numpy.savez(OUT / "12:30/model.npz", w=numpy.ones(3))
        (OUT / "12:30/A").write_text("A")
        (OUT / "12:30/a").write_text("a")
        job.commit(OUT / "12:30", step=1)
        (OUT / "latest").symlink_to("12:30")
        """,
        bucket=bucket,
    )
    assert run.wait().state == "succeeded"

    def jobkit(*arguments, **keywords):
        return windows.jobkit(*arguments, "--bucket", bucket, cwd=tmp_path, **keywords)

    for _ in range(2):
        assert "Renamed" in jobkit("pull", run.id, "all").stderr
        assert_all_arrived(tmp_path / "all/odd")
        assert len(read_tree(tmp_path / "all/latest")) == 3
    printed = jobkit("pull", f"{run.id}:latest", "save").stdout
    (save,) = (tmp_path / "save").iterdir()
    assert printed.strip() == windows.path(save)
    assert read_tree(save) == read_tree(tmp_path / "all/latest")
    assert {b"A", b"a"} < set(read_tree(save).values())
    assert "ok" in jobkit("ckpt", "verify", run.id).stdout
    assert "1 tensor, 3 values" in jobkit("ckpt", "inspect", f"{run.id}:latest").stderr
    jobkit("ckpt", "convert", f"{run.id}:latest", "model.safetensors")
    jobkit("report", run.id)
    assert run.id in (tmp_path / "report.html").read_text(encoding="utf-8")
    jobkit("rm", run.id, "--yes")
    jobkit("gc", "--yes")
    assert not list(Storage().list(f"{bucket}/runs"))


def test_a_folder_on_a_drive_is_a_bucket(windows, jobs, tmp_path):
    bucket = windows.drive_c / "桶"
    run = jobs.submit('(OUT / "结果.txt").write_text("a\\nb"); print("done")', bucket=str(bucket))
    assert run.wait().state == "succeeded"
    windows.jobkit("pull", run.id, tmp_path / "out", "--bucket", "C:\\桶")
    assert read_tree(tmp_path / "out") == {"结果.txt": b"a\nb"}
    assert "done" in windows.jobkit("logs", run.id, "--bucket", "file:///C:/桶").stdout
    windows.jobkit("rm", run.id, "--yes", "--bucket", "C:/桶/")
    windows.jobkit("gc", "--yes", "--bucket", "C:\\桶")
    assert not read_tree(bucket / "runs")
