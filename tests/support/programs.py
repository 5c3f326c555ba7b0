"""Real programs that tests need, installed on first use into .tools/."""

import fcntl
import os
import shutil
import subprocess
import sys
from contextlib import contextmanager
from pathlib import Path

import pytest

ROOT = Path(__file__).resolve().parents[2]
TOOLS = ROOT / ".tools"
_PYTORCH = ("torch==2.13.0", "transformers==5.27.1", "accelerate==1.16.0", "peft==0.22.0", "lightning==2.6.6")
# What LLaMA-Factory needs to train on text. Its whole list adds a web interface and other builds of PyTorch.
_LLAMA_FACTORY_NEEDS = (
    *("transformers==5.6.0", "accelerate==1.11.0", "peft==0.18.1", "trl==0.24.0", "datasets==4.0.0"),
    *("omegaconf==2.3.0", "pillow"),
)
# Debian's packages start their services, and enable them at boot, through these commands.
_SERVICE_COMMANDS = ("invoke-rc.d", "update-rc.d", "deb-systemd-invoke", "deb-systemd-helper")


def unavailable(reason):
    """Skip on a machine that cannot run this; in CI that would hide a hole, so fail."""
    if os.environ.get("CI") == "true":
        pytest.fail(reason, pytrace=False)
    pytest.skip(reason)


def conda_program(program, *packages, pip=()):
    """The path of `program` from these conda-forge packages, with `pip` requirements beside them."""
    return conda_environment(*packages, pip=pip) / "bin" / program


def conda_environment(*packages, pip=(), platform=None):
    """The folder of an environment with these packages, for this machine or for another `platform`."""
    names = filter(None, [*packages, *pip, platform])
    prefix = TOOLS / "+".join(names).translate(str.maketrans("=<>,[]", "------"))
    program = packages[0]
    with installing(prefix.name):
        if not (prefix / ".complete").exists():
            installer = next(filter(None, map(shutil.which, ["micromamba", "mamba", "conda"])), None)
            if installer is None:
                unavailable(f"{program} comes from conda-forge: install micromamba, mamba or conda")
            shutil.rmtree(prefix, ignore_errors=True)
            channel = ["--override-channels", "-c", "conda-forge"]
            channel += ["--platform", platform] if platform else []
            install(program, installer, "create", "-qyp", prefix, *channel, *packages, **_conda_variables())
            if pip:
                install(program, prefix / "bin/python", "-m", "pip", "install", "-q", *pip)
            (prefix / ".complete").touch()
    return prefix


def debian_program(program, *packages):
    """The path of `program`, installing these Debian packages if it is missing and we are root.

    That changes the machine, so only `extended` tests may call this.
    """
    search = os.environ["PATH"] + ":/usr/sbin:/sbin"
    with installing("apt"):
        if not shutil.which(program, path=search):
            if os.geteuid() != 0 or not shutil.which("apt-get"):
                unavailable(f"{program} is missing: apt-get install {' '.join(packages)}")
            apt = [
                "apt-get",
                "-qq",
                "-o",
                "DPkg::Lock::Timeout=300",
                "-o",
                f"DPkg::Path={_serviceless_path()}",
            ]
            install(program, *apt, "update")
            install(program, *apt, "install", "-y", "--no-install-recommends", *packages)
    return Path(shutil.which(program, path=search))


def bare_python37():
    """Python 3.7 with nothing installed: what a container may offer."""
    return conda_program("python", "python=3.7")


def pytorch_program(program="python"):
    """A program in an environment with PyTorch and its trainers, which need a newer NumPy than MindSpore."""
    return _environment(_PYTORCH) / "bin" / program


def llama_factory_python():
    """A Python with LLaMA-Factory, which needs older trainers. It borrows PyTorch, whose install takes minutes."""
    if sys.version_info < (3, 11):
        unavailable("LLaMA-Factory needs Python 3.11 or newer")
    return _environment(_LLAMA_FACTORY_NEEDS, ["llamafactory==0.9.5"], _environment(_PYTORCH)) / "bin/python"


def hydra_python():
    """A Python with Hydra and OmegaConf."""
    return _environment(["hydra-core==1.3.8"]) / "bin/python"


def _environment(requirements, without_their_needs=(), torch_from=None):
    """The folder of a virtual environment with these packages."""
    prefix = TOOLS.resolve() / "+".join(without_their_needs or requirements).replace("==", "-")
    pip = [prefix / "bin/python", "-m", "pip", "install", "-q", "--no-compile"]
    with installing(prefix.name):
        if not (prefix / ".complete").exists():
            install(prefix.name, sys.executable, "-m", "venv", "--clear", prefix)
            if torch_from:
                _borrow_torch(prefix, torch_from)
            install(prefix.name, *pip, *requirements)
            if without_their_needs:
                install(prefix.name, *pip, "--no-deps", *without_their_needs)
            (prefix / ".complete").touch()
    return prefix


def _borrow_torch(prefix, lender):
    """Link PyTorch alone, since the lender's other packages break an older transformers."""
    (packages,) = prefix.glob("lib/*/site-packages")
    for pattern in ("torch", "torchgen", "functorch", "torch-*.dist-info"):
        (folder,) = (lender / packages.relative_to(prefix)).glob(pattern)
        (packages / folder.name).symlink_to(folder)
    # LLaMA-Factory imports torchaudio, whose wheels need CUDA. Training on text never calls it.
    (packages / "torchaudio.py").touch()
    torchrun = prefix / "bin/torchrun"
    torchrun.write_text(f'#!/bin/sh\nexec "{prefix}/bin/python" -m torch.distributed.run "$@"\n')
    torchrun.chmod(0o755)


@contextmanager
def installing(name):
    TOOLS.mkdir(exist_ok=True)
    with open(TOOLS / f"{name}.lock", "w") as lock:
        fcntl.flock(lock, fcntl.LOCK_EX)
        yield


def install(program, *command, **variables):
    env = {**os.environ, "DEBIAN_FRONTEND": "noninteractive", "PIP_NO_CACHE_DIR": "1", **variables}
    done = subprocess.run(list(map(str, command)), env=env, capture_output=True, text=True, timeout=1500)
    if done.returncode:
        unavailable(f"could not install {program}: {done.stderr[-1000:]}")


def _conda_variables():
    """conda reads the user's settings, but keeps its cache and its list of environments in the checkout."""
    home = TOOLS / "cache/conda-home"
    home.mkdir(parents=True, exist_ok=True)
    settings = Path(os.environ.get("CONDARC") or Path.home() / ".condarc")
    return {
        **({"CONDARC": str(settings)} if settings.exists() else {}),
        "HOME": str(home),
        "MAMBA_ROOT_PREFIX": str(home / "mamba"),
        "CONDA_PKGS_DIRS": str(home / "mamba/pkgs"),
    }


def _serviceless_path():
    """A PATH for install scripts in which the commands that manage services do nothing."""
    folder = TOOLS / "no-services"
    folder.mkdir(exist_ok=True)
    for name in _SERVICE_COMMANDS:
        (folder / name).write_text("#!/bin/sh\n")
        (folder / name).chmod(0o755)
    return f"{folder}:/usr/sbin:/usr/bin:/sbin:/bin"
