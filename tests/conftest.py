import os
import signal
import sys

import pytest

from tests.support.minio import Minio

FOREIGN_PREFIXES = ("AWS_", "HUAWEICLOUD_", "JOBKIT_", "MODELARTS_", "MA_", "MS_", "S3_", "SLURM_", "KUBE")
RANK_VARIABLES = {"RANK", "RANK_ID", "RANK_SIZE", "LOCAL_RANK", "WORLD_SIZE", "DEVICE_ID"}


def pytest_configure():
    """No test may see this machine's keys or cluster, or look anything up outside it."""
    for name in list(os.environ):
        if name.startswith(FOREIGN_PREFIXES) or name in RANK_VARIABLES:
            del os.environ[name]
    os.environ.update(
        AWS_EC2_METADATA_DISABLED="true",
        AWS_CONFIG_FILE=os.devnull,
        AWS_SHARED_CREDENTIALS_FILE=os.devnull,
        HF_HUB_DISABLE_TELEMETRY="1",
        FLWR_TELEMETRY_ENABLED="0",
        KUBECONFIG=os.devnull,
    )


def pytest_sessionstart():
    stop_ignoring_signals()
    keep_bytecode()


def keep_bytecode():
    """Many images switch this off, and then each of thousands of processes compiles what it imports."""
    os.environ.pop("PYTHONDONTWRITEBYTECODE", None)
    sys.dont_write_bytecode = False


def stop_ignoring_signals():
    """`nohup` and `&` leave signals ignored. Child processes would inherit that, but not a handler."""
    for number in (signal.SIGHUP, signal.SIGINT, signal.SIGQUIT):
        if signal.getsignal(number) == signal.SIG_IGN:
            signal.signal(number, lambda *_: None)


def pytest_collection_modifyitems(items):
    """Files with slow tests go first, so that no worker starts a long one while the others run out."""
    slow = {item.path for item in items if item.get_closest_marker("slow")}
    items.sort(key=lambda item: item.path not in slow)


@pytest.fixture(autouse=True)
def private_home(tmp_path_factory, monkeypatch):
    """Each test has its own profiles, default bucket and cache."""
    root = tmp_path_factory.mktemp("jobkit")
    monkeypatch.setenv("JOBKIT_HOME", str(root / "home"))
    monkeypatch.setenv("JOBKIT_CACHE", str(root / "cache"))
    return root


@pytest.fixture(scope="session")
def minio(tmp_path_factory):
    with Minio(tmp_path_factory.mktemp("minio")) as server:
        yield server


@pytest.fixture
def s3_bucket(minio, monkeypatch):
    """The name of an empty bucket, with the environment set for both s3:// and obs://."""
    for name, value in minio.env().items():
        monkeypatch.setenv(name, value)
    return minio.new_bucket()
