import io
import os
import shutil
import subprocess
import sys
import tarfile
from pathlib import Path

import pytest

from jobkit.client.jobfile.code_files import why_left_out
from jobkit.client.submit import bundle
from jobkit.client.submit.bundle import build_bundle, runtime_archive
from jobkit.errors import UsageError
from tests.support.job_files import write_files


def members(code, **keywords):
    with build_bundle(code, **keywords) as built, tarfile.open(built.path) as tar:
        found = {member.name[len("code/") :]: member for member in tar if member.name.startswith("code/")}
        return found, built


def shipped(code, **keywords):
    return {name for name, member in members(code, **keywords)[0].items() if not member.isdir()}


def test_the_name_and_the_bytes_depend_on_the_content_alone(tmp_path):
    files = {"train.py": "a", "模型/net.py": "b"}
    write_files(tmp_path / "one", files)
    write_files(tmp_path / "two", dict(reversed(files.items())))
    os.utime(tmp_path / "two/train.py", (1, 1))
    (tmp_path / "two/train.py").chmod(0o640)
    with build_bundle(tmp_path / "one") as one, build_bundle(tmp_path / "two") as two:
        assert (one.digest, one.path.read_bytes(), one.files) == (two.digest, two.path.read_bytes(), 2)
    assert not one.path.exists()
    digests, script = {one.digest}, tmp_path / "two/train.py"
    for change in (
        lambda: script.write_text("c"),
        lambda: script.chmod(0o755),
        lambda: script.rename(f"{script}x"),
    ):
        change()
        digests.add(members(tmp_path / "two")[1].digest)
    assert len(digests) == 4


def test_the_runtime_imports_with_nothing_installed(tmp_path):
    with tarfile.open(fileobj=io.BytesIO(runtime_archive())) as tar:
        write_files(tmp_path, {member.name: tar.extractfile(member).read() for member in tar})
    names = os.listdir(tmp_path / "runtime/jobkit")
    assert {"agent", "storage", "job.py"} <= set(names) and not {"cli", "client", "__main__.py"} & set(names)
    script = "import jobkit.job, jobkit.model.command, jobkit.storage.api; print(jobkit.__file__)"
    found = subprocess.check_output([sys.executable, "-S", "-c", script], cwd=tmp_path / "runtime", text=True)
    assert found.startswith(str(tmp_path))


@pytest.mark.skipif(not shutil.which("git"), reason="git is not installed")
@pytest.mark.parametrize(
    "rules",
    [
        {".gitignore": "*.log\n/top.txt\ndata/\n!data/keep.txt\n", "app/src/.gitignore": "!a.log\nb.py\n"},
        {".gitignore": "\ufeff*.log\r\napp/src/deep\r\nbroken\\\r\n", "app/.gitignore": "/top.txt\n"},
        {"app/.gitignore": "*\n!*/\n!*.py\n"},
        {"app/.gitignore": "data/*\n!data/keep.txt\n**/deep/*.log\n"},
        {".gitignore": "*.log\ndeep/\n", "app/src/.gitignore": "!deep/\n"},
        {"app/.gitignore": "/*\n!/src \n!**/deep\n*.log\n# a note\nsrc/**/c.py\n"},
        {"app/.gitignore": "data/**\n!keep.txt\ntop.txt/\n[ab].*\n!\n/\n"},
        {"app/.gitignore": "src**py\n/**.log\n[z-a]\n./top.txt\n**/deep/\n data\n"},
    ],
)
def test_gitignore_is_read_as_git_reads_it(tmp_path, rules):
    names = ["top.txt", "a.log", "data/keep.txt", "data/x", "src/top.txt", "src/a.log", "src/b.py"]
    names += ["src/deep/c.py", "src/deep/d.log"]
    write_files(tmp_path, {**rules, **{f"app/{name}": "" for name in names}})
    subprocess.run(["git", "init", "-q", tmp_path], check=True)
    listing = ["git", "ls-files", "--others", "--exclude-per-directory=.gitignore"]
    by_git = set(subprocess.check_output(listing, cwd=tmp_path / "app", text=True).split())
    assert shipped(tmp_path / "app") == by_git
    for name in names:
        assert (why_left_out(tmp_path / "app", Path(name)) is None) == (name in by_git)


def git(folder, *words):
    identity = ["-c", "user.name=test", "-c", "user.email=test@example.org"]
    subprocess.run(["git", *identity, *words], cwd=folder, check=True, capture_output=True)


def repository(folder, files, *tracked):
    write_files(folder, files)
    git(folder, "init")
    git(folder, "add", "--force", *tracked)
    git(folder, "commit", "-m", "Start")


def test_what_git_tracks_is_shipped_whatever_gitignore_says(tmp_path, monkeypatch):
    tracked = ["app/猫 a.json", "app/data/deep/labels", "app/data/mine", "app/docs/a.json", "app/gone.json"]
    untracked = ["app/b.json", "app/data/big", "app/data/deep/big", "app/new.py"]
    rules = {".gitignore": "*.json\ndata/\nlib*\n", ".jobkitignore": "docs/\nmine\n"}
    inner = {".gitignore": "*.so\n", "data/loader.py": "", "kept.so": "", "built.so": "", "new.json": ""}
    repository(tmp_path / "app/library", inner, "data", "kept.so")
    repository(tmp_path / "app/data/clone", {"a.py": ""}, "a.py")
    repository(tmp_path, {**rules, **dict.fromkeys(tracked + untracked, "")}, *tracked, "app/library")
    (tmp_path / "app/gone.json").unlink()
    monkeypatch.setenv("GIT_INDEX_FILE", str(tmp_path / ".git/index"))
    expected = {"猫 a.json", "data/deep/labels", "new.py"}
    expected |= {f"library/{name}" for name in inner if name != "built.so"}
    assert shipped(tmp_path / "app") == expected
    for name in [*expected, "b.json", "data/big", "data/mine", "data/clone/a.py", "library/built.so"]:
        assert (why_left_out(tmp_path / "app", Path(name)) is None) == (name in expected)


@pytest.mark.parametrize("global_file", ["git/ignore", "mine"])
def test_the_repositorys_and_the_users_own_excludes_count(tmp_path, monkeypatch, global_file):
    settings = {"config": "[core]\nexcludesFile = ~/mine\n" if global_file == "mine" else ""}
    write_files(tmp_path, {**settings, global_file: "*.key\n*.notes\n"})
    for name, value in {"HOME": "", "XDG_CONFIG_HOME": "", "GIT_CONFIG_GLOBAL": "config"}.items():
        monkeypatch.setenv(name, str(tmp_path / value))
    tracked = {"app/.gitignore": "!wanted.key\n", "app/test.key": "", "app/local/kept": ""}
    repository(tmp_path / "main", tracked, ".")
    write_files(tmp_path / "main", {".git/info/exclude": "/app/local/\n!public.notes\n"})
    git(tmp_path / "main", "worktree", "add", "../other")
    for app in (tmp_path / "main/app", tmp_path / "other/app"):
        write_files(app, dict.fromkeys(["my.key", "wanted.key", "local/x", "a.notes", "public.notes"], ""))
        assert shipped(app) == {".gitignore", "test.key", "local/kept", "wanted.key", "public.notes"}
        assert "info/exclude leaves it out" in why_left_out(app, Path("local/x"))


def test_what_git_tracks_and_cannot_be_shipped_is_named(tmp_path):
    repository(tmp_path / "third", {"a.py": ""}, "a.py")
    repository(tmp_path, {".env": "", ".env.local": "", "train.py": ""}, ".env", "third")
    shutil.rmtree(tmp_path / "third")
    (tmp_path / "third").mkdir()
    found, built = members(tmp_path)
    assert set(found) == {"third", "train.py"}
    keys, submodule = built.warnings
    assert ".env is left out" in keys and "third is a submodule that is not checked out" in submodule


def test_ignored_files_are_not_dropped_when_git_cannot_say_what_it_tracks(tmp_path, monkeypatch):
    repository(tmp_path, {".gitignore": "*.json\n", "a.json": ""}, "a.json")
    (tmp_path / ".git/index").write_text("damaged")
    with pytest.raises(UsageError, match=r"Cannot ask git.*index"):
        shipped(tmp_path)
    monkeypatch.setenv("PATH", "/nowhere")
    with pytest.raises(UsageError, match="`git ls-files` works"):
        shipped(tmp_path)
    (tmp_path / "a.json").unlink()
    assert shipped(tmp_path) == {".gitignore"}


def test_a_folder_that_its_repository_ignores_is_still_shipped(tmp_path):
    write_files(tmp_path, {".git/HEAD": "", ".gitignore": "*\n", "scratch/train.py": ""})
    assert shipped(tmp_path / "scratch") == {"train.py"}


def test_jobkitignore_has_the_last_word(tmp_path):
    rules = {
        ".gitignore": "data/\n*.so\n",
        ".jobkitignore": ".*\ndocs/\n!*.so\n!data/meta/labels.txt\n!.env\n",
    }
    names = ["op.so", "docs/a.md", "data/big.bin", "data/meta/labels.txt", "data/meta/other.txt", ".env"]
    write_files(tmp_path, {**rules, **dict.fromkeys(names, "")})
    assert shipped(tmp_path) == {"op.so", "data/meta/labels.txt"}


def test_what_is_always_left_out(tmp_path):
    kept = {"train.py", "env/maze.py", ".env.example", "credentials.py"}
    left = [
        ".git/HEAD",
        "py/pyvenv.cfg",
        "py/lib/x.py",
        "conda/conda-meta/history",
        "env/__pycache__/maze.pyc",
    ]
    left += [".env", ".env.local", "conf/credentials (1).csv", ".aws/config", "bucket/runs/x", "weights.ckpt"]
    write_files(tmp_path, dict.fromkeys([*kept, *left], ""))
    os.mkfifo(tmp_path / "pipe")
    assert shipped(tmp_path, exclude=[tmp_path / "bucket", tmp_path / "weights.ckpt"]) == kept


def test_modes_links_and_empty_folders(tmp_path):
    code = tmp_path / "code"
    write_files(tmp_path, {"code/run.sh": "ls\n", "code/lib/a.py": "", "common.py": "abc", "data/x": ""})
    (code / "run.sh").chmod(0o700)
    (code / "logs").mkdir()
    links = {
        "lib/up": code / "run.sh",
        "same": "lib",
        "common.py": "../common.py",
        "data": "../data",
        "loop": "loop",
    }
    for name, target in links.items():
        (code / name).symlink_to(target)
    with pytest.raises(UsageError, match=r"data links to a folder outside.*add the line /data to"):
        members(code)
    write_files(tmp_path, {"code/.jobkitignore": "/data\n", "env/pyvenv.cfg": ""})
    (code / "env").symlink_to("../env")
    found, built = members(code)
    assert (found["run.sh"].mode, found["lib/a.py"].mode, found["logs"].isdir()) == (0o755, 0o644, True)
    assert (found["lib/up"].linkname, found["same"].linkname, found["common.py"].size) == (
        "../run.sh",
        "lib",
        3,
    )
    assert [warning.split()[0] for warning in built.warnings] == ["loop"]
    assert not {"data", "env", "loop"} & set(found)


def test_a_file_that_holds_a_secret_is_refused(tmp_path):
    write_files(tmp_path, {"config.py": "short = 'abc'\nkey = 'dummy-secret-value'\n"})
    assert shipped(tmp_path, secrets=["abc", ""]) == {"config.py"}
    with pytest.raises(UsageError, match=r"config\.py:2 ") as caught:
        shipped(tmp_path, secrets=["dummy-secret-value"])
    assert "dummy-secret-value" not in str(caught.value)


def test_too_much_is_refused_with_the_largest_items(tmp_path):
    write_files(tmp_path, {"train.py": "", "data/a.bin": "", "model.ckpt": ""})
    os.truncate(tmp_path / "data/a.bin", 40 << 30)  # sparse: reading it would take minutes
    os.truncate(tmp_path / "model.ckpt", 90 << 20)
    with pytest.raises(
        UsageError, match=r"(?s)256.0 MiB.*40.0 GiB  data/.*90.0 MiB  model.ckpt.*jobkitignore"
    ):
        shipped(tmp_path)


def test_too_many_files_are_refused(tmp_path, monkeypatch):
    monkeypatch.setattr(bundle, "MAX_FILES", 5)
    write_files(tmp_path, {f"images/{n}.jpg": "" for n in range(9)})
    with pytest.raises(UsageError, match="files  images/"):
        shipped(tmp_path)
