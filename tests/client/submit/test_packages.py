"""`packages`, from wheels that are built here: no outside index is asked."""

import base64
import functools
import hashlib
import http.server
import io
import itertools
import json
import os
import shutil
import subprocess
import sys
import tarfile
import threading
import zipfile

import pytest
from packaging.specifiers import SpecifierSet

from jobkit.agent.packages import install_packages, satisfies
from jobkit.agent.ranks.hook_setup import HOOK_FOLDER
from jobkit.api import functions as api
from jobkit.client.config.session import Session
from jobkit.client.schedule import lifecycle
from jobkit.client.submit.package_list import read_packages
from jobkit.client.submit.submission import JobFlags, order_job
from jobkit.client.submit.wheels import Target, fetch_wheels
from jobkit.errors import JobkitError, UsageError
from tests.support.backend_contract import finish, log_of
from tests.support.modelarts.fixtures import BARE_IMAGE, MOXING_IMAGE

LOCAL = ["--no-index", "--find-links=wheels"]
ARM = Target("3.7", "aarch64")


@pytest.fixture(autouse=True)
def no_pip_settings(monkeypatch):
    for name in [name for name in os.environ if name.startswith("PIP_")]:
        monkeypatch.delenv(name)
    monkeypatch.setenv("PIP_CONFIG_FILE", os.devnull)


def build_wheel(folder, name, version, requires=(), tag="py3-none-any", files=None):
    info = f"{name}-{version}.dist-info"
    metadata = [
        f"Metadata-Version: 2.1\nName: {name}\nVersion: {version}",
        *(f"Requires-Dist: {r}" for r in requires),
    ]
    members = {
        f"{name}/__init__.py": f"__version__ = {version!r}\ndef main():\n    print('command of {name}')\n",
        f"{info}/METADATA": "\n".join(metadata) + "\n",
        f"{info}/WHEEL": f"Wheel-Version: 1.0\nRoot-Is-Purelib: true\nTag: {tag}\n",
        f"{info}/entry_points.txt": f"[console_scripts]\n{name}-Tool = {name}:main\n",
        f"{info}/RECORD": "",
        **(files or {}),
    }
    (folder / "wheels").mkdir(exist_ok=True)
    with zipfile.ZipFile(folder / "wheels" / f"{name}-{version}-{tag}.whl", "w") as wheel:
        for path, content in members.items():
            wheel.writestr(path, content)


def fetched(folder, *entries, notify=pytest.fail):
    """The names and versions of the wheels that an old Ascend image is sent."""
    files = fetch_wheels(read_packages(entries, folder), ARM, notify)
    return {"-".join(name.split("/")[1].split("-")[:2]) for name in files if name.endswith(".whl")}


def test_a_conflict_is_solved_by_going_back_to_older_versions(tmp_path):
    build_wheel(tmp_path, "top", "2.0", ["middle>=2"])
    build_wheel(tmp_path, "top", "1.0", ["middle"])
    build_wheel(tmp_path, "middle", "2.0", ["base>=2"])
    build_wheel(tmp_path, "middle", "1.0", ["base"])
    build_wheel(tmp_path, "other", "1.0", ["base<2"])
    for version in ("1.0", "2.0"):
        build_wheel(tmp_path, "base", version)
    assert fetched(tmp_path, *LOCAL, "top") == {"top-2.0", "middle-2.0", "base-2.0"}
    assert fetched(tmp_path, *LOCAL, "top", "other") == {"top-1.0", "middle-1.0", "base-1.0", "other-1.0"}
    with pytest.raises(UsageError, match=r"depends on base>=2"):
        fetched(tmp_path, *LOCAL, "top>=2", "other")


@pytest.mark.parametrize(
    "need", ["source", "source!=3", "source[all]==1.*; os_name == 'posix'", "intel", "old>=2,<3", "unknown"]
)
def test_a_dependency_without_a_wheel_does_not_bring_an_old_release(tmp_path, need):
    build_wheel(tmp_path, "top", "2.0", [need])
    build_wheel(tmp_path, "top", "0.1")
    build_wheel(tmp_path, "intel", "1.0", tag="cp37-cp37m-manylinux2014_x86_64")
    build_wheel(tmp_path, "old", "1.0")
    (tmp_path / "wheels" / "source-1.0.tar.gz").touch()
    notices = []
    assert fetched(tmp_path, *LOCAL, "top", notify=notices.append) == {"top-2.0"}
    assert len(notices) == 1 and "the image must have it" in notices[0]


def test_a_framework_is_shipped_only_when_named(tmp_path):
    tmp_path /= "a folder"
    tmp_path.mkdir()
    build_wheel(tmp_path, "top", "1.0", ["torch>=1.0.*"], tag="cp37-cp37m-linux_aarch64")
    build_wheel(tmp_path, "torch", "2.0", ["large"])
    build_wheel(tmp_path, "large", "1.0")
    assert fetched(tmp_path, *LOCAL, "wheels/top-1.0-cp37-cp37m-linux_aarch64.whl") == {"top-1.0"}
    assert fetched(tmp_path, *LOCAL, "top", "torch") == {"top-1.0", "torch-2.0", "large-1.0"}
    assert fetched(tmp_path, *LOCAL, "torch; python_version > '3.7'") == set()


class PrivateIndex(http.server.SimpleHTTPRequestHandler):
    def send_head(self):
        if self.headers["Authorization"] == "Basic " + base64.b64encode(b"user:hunter2").decode():
            return super().send_head()
        return self.send_error(401)


@pytest.mark.slow
def test_pips_own_settings_apply(tmp_path, monkeypatch):
    build_wheel(tmp_path, "top", "1.0", ["base"])
    shutil.move(tmp_path / "wheels", tmp_path / "top")
    for version in ("1.0", "2.0rc1", "3.0"):
        build_wheel(tmp_path, "base", version)
    (tmp_path / "empty").mkdir()
    (tmp_path / "limits.txt").write_text("base<3")
    handler = functools.partial(PrivateIndex, directory=tmp_path)
    with http.server.ThreadingHTTPServer(("127.0.0.1", 0), handler) as server:
        threading.Thread(target=server.serve_forever, daemon=True).start()
        index = f"http://user:hunter2@127.0.0.1:{server.server_port}"
        (tmp_path / "pip.conf").write_text(
            f"[global]\nindex-url = {index}/wrong\nconstraint = {tmp_path}/limits.txt\n"
            f"[download]\nindex-url = {index}\n"
        )
        monkeypatch.setenv("PIP_CONFIG_FILE", str(tmp_path / "pip.conf"))
        # This one holds nothing. It hides any that the machine's own pip.conf names.
        monkeypatch.setenv("PIP_EXTRA_INDEX_URL", (tmp_path / "empty").as_uri())
        monkeypatch.setenv("PIP_FIND_LINKS", f"{tmp_path}/gone {tmp_path}/wheels")
        try:
            assert fetched(tmp_path, "top") == {"top-1.0", "base-1.0"}
            assert fetched(tmp_path, "top", "--pre", "--trusted-host=127.0.0.1") == {"top-1.0", "base-2.0rc1"}
        finally:
            server.shutdown()
    with pytest.raises(JobkitError, match="uv, which failed") as unreachable:
        fetched(tmp_path, "top")
    assert "hunter2" not in str(unreachable.value)


@pytest.mark.slow
def test_wheels_are_for_the_images_python_and_architecture(tmp_path):
    needs = ["fast", "backport; python_version < '3.8'", "modern; python_version >= '3.8'", "mindspore>=2"]
    build_wheel(tmp_path, "top", "1.0", [*needs, "more; extra == 'all'", "unused; extra == 'docs'", "absent"])
    for tag in (
        "cp37-cp37m-manylinux2014_aarch64",
        "cp311-cp311-manylinux2014_aarch64",
        "cp37-cp37m-linux_x86_64",
    ):
        build_wheel(tmp_path, "fast", "1.0", tag=tag)
    build_wheel(tmp_path, "fast", "2.0")
    build_wheel(tmp_path, "backport", "1.0", ["fast<2"])
    for name in ("modern", "more", "unused", "mindspore"):
        build_wheel(tmp_path, name, "2.0")
    notices = []
    files = fetch_wheels(
        read_packages([*LOCAL, "Top[all]"], tmp_path), Target("3.7", "aarch64"), notices.append
    )
    assert sorted(files) == [
        "packages/backport-1.0-py3-none-any.whl",
        "packages/fast-1.0-cp37-cp37m-manylinux2014_aarch64.whl",
        "packages/more-2.0-py3-none-any.whl",
        "packages/plan.json",
        "packages/top-1.0-py3-none-any.whl",
    ]
    assert notices == [
        "'packages': no wheel of absent fits Python 3.7 on aarch64, so the image must have it."
    ]
    with pytest.raises(UsageError, match=r"(?s)no wheels for Python 3\.9 on aarch64.*fast<2"):
        fetch_wheels(read_packages([*LOCAL, "fast<2"], tmp_path), Target("3.9", "aarch64"), notices.append)


@pytest.mark.slow
def test_an_image_with_no_internet_gets_only_what_it_lacks(cloud, submit):
    script = {"top-1.0.data/scripts/plain": "#!python\nprint('plain script')\n"}
    build_wheel(
        submit.folder, "top", "1.0", ["pip>=9", "setuptools>=999"], "cp37-cp37m-manylinux2014_x86_64", script
    )
    build_wheel(
        submit.folder, "top", "1.0", ["pip>=9", "setuptools>=999"], "cp37-cp37m-manylinux2014_aarch64", script
    )
    build_wheel(submit.folder, "pip", "999")
    build_wheel(submit.folder, "setuptools", "999")
    handle = submit(
        "import os, pip, setuptools, top\n"
        "print(top.__version__, pip.__version__ == '999', setuptools.__version__)\n"
        "os.system('top-Tool; plain')\n",
        packages=[*LOCAL, "top", f"--platform={os.uname().machine}"],
    )
    status = finish(handle)
    assert log_of(handle) == "1.0 False 999\ncommand of top\nplain script\n"
    assert "Using setuptools 999 from 'packages' over the image's" in status.nodes[0].notices[0]


@pytest.mark.slow
@pytest.mark.extended
@pytest.mark.parametrize("route", ["channels", "moxing", "keys"])
def test_an_edit_does_not_store_the_wheels_again(cloud, submit, route):
    build_wheel(submit.folder, "top", "1.0", files={"top/noise.txt": os.urandom(1_000_000).hex()})
    (wheel,) = submit.folder.glob("wheels/top*.whl")
    script = f"import os, top; print(top.__version__, os.path.getsize('wheels/{wheel.name}'))"
    image = MOXING_IMAGE if route == "moxing" else BARE_IMAGE
    keys = {"packages": [*LOCAL, "top"], "options": {"storage": route, "image": image}}
    first, second = submit(script, **keys), submit(f"{script}  # edited", **keys)
    for handle in (first, second):
        finish(handle)
        assert log_of(handle) == f"1.0 {wheel.stat().st_size}\n"
    storage, bucket = first.session.storage, first.session.bucket
    assert [info.size > 1_000_000 for info in storage.list(f"{bucket}/packages")] == [True]
    assert [info.size < 1_000_000 for info in storage.list(f"{bucket}/code")] == [True, True]


@pytest.mark.slow
def test_the_flavor_tells_the_architecture_and_a_mismatch_is_named(cloud, submit):
    foreign, flavor = (
        ("aarch64", "kat1.xlarge") if os.uname().machine == "x86_64" else ("x86_64", "vm.cpu.8u")
    )
    build_wheel(submit.folder, "top", "1.0", tag=f"cp37-cp37m-manylinux2014_{foreign}")
    keys = {"resources": {"flavor": f"modelarts.{flavor}"}, "restart": {"times": 0}}
    status = finish(submit(packages=[*LOCAL, "top"], **keys), "failed")
    assert f"is for Python 3.7 on {foreign}, and this node has 3.7 on {os.uname().machine}" in status.message


@pytest.mark.slow
def test_on_the_local_backend_from_a_requirements_file(tmp_path):
    build_wheel(tmp_path, "top", "1.0", ["absent"])
    (tmp_path / "requirements.txt").write_text(
        "--no-index\r\nwheels/top-1.0-py3-none-any.whl  # ours\r\n", "utf-16"
    )
    job = {"run": ["python", "-c", "import top; print(top.__version__)"], "packages": ["requirements.txt"]}
    (tmp_path / "job.yaml").write_text(json.dumps(job))
    assert (
        "need absent, which was not shipped, and the image lacks it"
        in finish(api.submit(tmp_path), "failed").message
    )
    (tmp_path / "job.yaml").write_text(json.dumps({**job, "packages": ["requirements.txt", "--no-deps"]}))
    handle = api.submit(tmp_path)
    finish(handle)
    assert log_of(handle) == "1.0\n"
    (tmp_path / "requirements.txt").unlink()
    again = handle.rerun()
    finish(again)
    assert log_of(again) == "1.0\n"


@pytest.mark.parametrize(
    ("entry", "problem"),
    [
        ("numpy pandas", "one to an item"),
        ("git+https://user:hunter2@host/x.git", "'git.https://host/x.git' is not a requirement"),
        ("--python-verison=3.9", "Did you mean '--python-version'"),
        ("--python-version=3.6", "not a Python version that jobkit runs on"),
        ("--platform=riscv", "aarch64 or x86_64"),
        ("--find-links", "write --find-links=VALUE"),
        ("-i https://user:hunter2@host/simple", "holds a password"),
        ("-r missing.txt", "does not exist"),
        ("renamed.whl", "Keep its original name"),
        ("loop.txt", "in a circle"),
        ("bad.txt", r"bad\.txt:2: 'x=1' is not a requirement"),
    ],
)
def test_mistakes_in_the_list(tmp_path, entry, problem):
    (tmp_path / "loop.txt").write_text("-r loop.txt")
    (tmp_path / "bad.txt").write_text("# note\nx=1")
    with pytest.raises(UsageError, match=problem):
        read_packages([entry], tmp_path)


def test_a_bundle_of_0_1_0_is_installed(tmp_path):
    build_wheel(tmp_path, "top", "1.0")
    needs = {"": [{"name": "pytest", "specifier": ">=1", "through": []}]}
    plan = {
        "format": 1,
        "python": "3.7",
        "architecture": "aarch64",
        "needs": [{"name": "top", "specifier": "", "through": []}],
        "packages": {
            "top": {"version": "1.0", "wheel": "top-1.0-py3-none-any.whl", "needs": needs},
            "pytest": {"version": "", "wheel": None, "needs": {}},
        },
    }
    (tmp_path / "wheels" / "plan.json").write_text(json.dumps(plan))
    with tarfile.open(tmp_path / "bundle.tar.gz", "w:gz") as bundle:
        bundle.add(tmp_path / "wheels", "packages")
    folders = install_packages(tmp_path / "bundle.tar.gz", tmp_path / "installed", pytest.fail)
    assert sorted(os.listdir(folders["PYTHONPATH"])) == ["top", "top-1.0.dist-info"]


def test_the_agent_compares_versions_as_packaging_does():
    versions = "0.9 1.0.dev1 1.0a1 1.0b2 1.0rc1 1.0 1.0.0 1.0+cpu 1.0.post1 1.0.1 1.9 1.10 2 1!0.1".split()  # noqa: SIM905
    specifiers = [
        relation + version
        for relation in ("==", "!=", ">=", "<=", "<", ">")
        for version in ("1.0", "1.10", "1.0rc1")
    ]
    specifiers += ["", "~=1.0", "~=1.0.0", "==1.*", "!=1.0.*", ">=1,<2", "==1.0+cpu", "===1.0"]
    for version, specifier in itertools.product(versions, specifiers):
        expected = SpecifierSet(specifier).contains(version, prereleases=True)
        assert satisfies(version, specifier) == expected, (version, specifier)
    assert not satisfies("unknown", ">=1") and satisfies("unknown", "")


def test_too_large_a_wheel_is_refused_unread(tmp_path):
    (tmp_path / "big-1.0-py3-none-any.whl").touch()
    os.truncate(tmp_path / "big-1.0-py3-none-any.whl", 5 << 30)  # sparse
    with pytest.raises(UsageError, match=r"5\.0 GiB, over the limit of 4\.0 GiB.*big-1\.0"):
        fetch_wheels(read_packages(["big-1.0-py3-none-any.whl"], tmp_path), ARM, print)


@pytest.mark.slow
def test_fetched_wheels_count_towards_the_limit(tmp_path, monkeypatch):
    monkeypatch.setattr("jobkit.client.submit.wheels.MAX_SIZE", 100)
    build_wheel(tmp_path, "top", "1.0")
    with pytest.raises(UsageError, match=r"over the limit.*top-1\.0"):
        fetch_wheels(read_packages([*LOCAL, "top"], tmp_path), ARM, print)


def test_a_wheel_must_match_a_hash_that_is_listed_for_it(tmp_path):
    build_wheel(tmp_path, "our_lib", "1.0")
    digest = hashlib.sha256(next(tmp_path.glob("wheels/*")).read_bytes()).hexdigest()
    pinned = f"--no-index\n-f wheels\n--no-deps\nOur.Lib==1.0 \\\n    --hash=sha256:{'0' * 64}"
    (tmp_path / "wrong.txt").write_text(pinned)
    (tmp_path / "right.txt").write_text(f"{pinned} \\\n    --hash sha256:{digest}  # ours\n")
    with pytest.raises(UsageError, match=f"matches no --hash.*{digest}"):
        fetched(tmp_path, "wrong.txt")
    assert len(fetched(tmp_path, "right.txt")) == 1


def test_the_pth_files_of_a_wheel_take_effect(tmp_path):
    files = {"ours.pth": "inner\nimport os; os.environ['PATCHED'] = 'yes'\n", "inner/pytest.py": "OURS = 1"}
    build_wheel(tmp_path, "ours", "1.0", files=files)
    wanted = read_packages(["--no-index", "-f wheels", "--no-deps", "ours"], tmp_path)
    with tarfile.open(tmp_path / "wheels.tar", "w") as tar:
        for name, content in fetch_wheels(wanted, ARM, pytest.fail).items():
            member = tarfile.TarInfo(name)
            member.size = len(content)
            tar.addfile(member, io.BytesIO(content))
    folders = install_packages(tmp_path / "wheels.tar", tmp_path / "installed", pytest.fail)
    script = "import os, pytest; print(os.environ['PATCHED'], pytest.OURS)"
    env = {"PYTHONPATH": f"{folders['PYTHONPATH']}:{HOOK_FOLDER}"}
    assert subprocess.check_output([sys.executable, "-c", script], env=env, text=True) == "yes 1\n"


@pytest.mark.slow
def test_a_dry_run_refuses_the_packages_that_a_submission_would(tmp_path):
    build_wheel(tmp_path, "top", "1.0", ["base"])
    build_wheel(tmp_path, "base", "2.0")
    (tmp_path / "hashed.txt").write_text(f"base==2.0 --hash=sha256:{'0' * 64}\n")
    (tmp_path / "train.py").touch()
    notices = []

    def preview(package):
        job = {"run": "python train.py", "packages": [*LOCAL, package]}
        (tmp_path / "job.yaml").write_text(json.dumps(job))
        session = Session(notify=notices.append)
        lifecycle.preview(session, order_job(session, tmp_path / "job.yaml", JobFlags()))

    preview("top")
    assert "These wheels would be fetched and shipped: base==2.0, top==1.0." in notices
    with pytest.raises(UsageError, match="no wheels for"):
        preview("tpo")
    with pytest.raises(UsageError, match="matches no --hash"):
        preview("hashed.txt")
