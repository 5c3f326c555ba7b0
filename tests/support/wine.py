"""Real Windows CPython under Wine, running the checkout's source on a machine that is set to Chinese (GBK)."""

import configparser
import hashlib
import json
import os
import shutil
import struct
import subprocess
import sys
from pathlib import Path

import pytest

from tests.support.leftovers import owned
from tests.support.programs import (
    ROOT,
    TOOLS,
    conda_environment,
    debian_program,
    install,
    installing,
)

_WITHOUT_WHEELS = ("esdk-obs-python", "crcmod")
# pip follows neither the needs of those two, nor needs that only Windows has.
_ALSO_NEEDED = ("pycryptodome", "colorama", "numpy<2")  # NumPy 2 calls C functions that Wine 8.0 lacks
_LOCALE = "zh_CN.UTF-8"


class Windows:
    """One Windows machine. Its drive Z: is this machine's root, and `drive_c` is the folder behind C:."""

    def __init__(self, folder):
        self._wine = debian_program("wine", "wine", "wine64")
        self._server = debian_program("wineserver", "wine", "wine64")
        self._folder = folder
        self.drive_c = folder / "prefix/drive_c"

    def __enter__(self):
        self.executable = conda_environment("python=3.11", platform="win-64").resolve() / "python.exe"
        self._packages = _packages()
        # Wine takes the code page from the locale's name.
        (self._folder / _LOCALE).symlink_to("/usr/lib/locale/C.utf8")
        self._make_prefix()
        # Wine's services start now, so that they neither hold a test's pipes nor end with that test.
        self._control(self._server, "--persistent")
        self._control(self._wine, "cmd", "/c", "exit")
        return self

    def __exit__(self, *_):
        self._stop()

    @staticmethod
    def path(path):
        """How Windows spells an absolute path of this machine."""
        return "Z:" + str(path).replace("/", "\\")

    def command(self, *arguments):
        """The command line that runs Python. An absolute `Path` among the arguments gets its Windows spelling."""
        spelled = (self.path(a) if isinstance(a, Path) and a.is_absolute() else str(a) for a in arguments)
        return [str(self._wine), str(self.executable), *spelled]

    def environment(self, **variables):
        """The test's variables, as a Windows program needs them."""
        folders = {
            name: self.path(os.environ[name])
            for name in ("JOBKIT_HOME", "JOBKIT_CACHE", "AWS_CA_BUNDLE")
            if name in os.environ
        }
        return {
            **{name: value for name, value in os.environ.items() if not name.startswith(("PYTHON", "XDG_"))},
            **self._wine_variables(),
            **folders,
            "AWS_CONFIG_FILE": "nul",
            "AWS_SHARED_CREDENTIALS_FILE": "nul",
            "KUBECONFIG": "nul",
            "PYTHONPATH": f"{self.path(ROOT)};{self.path(self._packages)}",
            "WINEPATH": self.path(self.executable.parent / "Library/bin"),
            **variables,
        }

    def python(self, *arguments, code=0, timeout=500, env=None, encoding="utf-8", input="", **popen):
        """Run Python and check its exit code, unless `code` is None. `env` adds variables."""
        done = subprocess.run(
            self.command(*arguments),
            env=self.environment(**env or {}),
            input=input,
            capture_output=True,
            encoding=encoding,
            errors="replace",
            timeout=timeout,
            **popen,
        )
        assert code in (None, done.returncode), f"exit {done.returncode}\n{done.stdout}\n{done.stderr}"
        return done

    def jobkit(self, *arguments, **keywords):
        return self.python("-m", "jobkit", *arguments, **keywords)

    def jobkit_json(self, *arguments, **keywords):
        return json.loads(self.jobkit(*arguments, "--json", **keywords).stdout)

    def _wine_variables(self):
        return {
            "WINEPREFIX": str(self.drive_c.parent),
            "WINEDEBUG": "-all",
            "WINEDLLOVERRIDES": "mscoree,mshtml,winemenubuilder.exe=",  # or Wine downloads Mono and Gecko
            "DISPLAY": "",
            "HOME": str(self._folder),
            "LOCPATH": str(self._folder),
            "LC_ALL": _LOCALE,
        }

    def _make_prefix(self):
        """Share the large system folder, which is made once. A prefix of its own gives a server of its own."""
        prefix, model = self.drive_c.parent, TOOLS.resolve() / "wine-prefix"
        with installing(model.name):
            if not (model / ".complete").exists():
                shutil.rmtree(model, ignore_errors=True)
                self._control(self._wine, "wineboot", "--init")
                self._stop()
                shutil.move(prefix, model)
                library = model / "drive_c/windows/system32/bcryptprimitives.dll"
                if not library.exists():
                    library.write_bytes(_forwarding_library(b"ProcessPrng", b"advapi32.SystemFunction036"))
                (model / ".complete").touch()
        shutil.copytree(model, prefix, symlinks=True, ignore=shutil.ignore_patterns("windows"))
        (self.drive_c / "windows").symlink_to(model / "drive_c/windows")

    def _stop(self):
        self._control(self._server, "--kill", check=False)
        self._control(self._server, "--wait")

    def _control(self, *command, check=True):
        env = owned({"PATH": os.environ["PATH"], **self._wine_variables()})
        quiet = dict.fromkeys(("stdin", "stdout", "stderr"), subprocess.DEVNULL)
        subprocess.run(command, env=env, check=check, timeout=500, **quiet)


@pytest.fixture(scope="session")
def windows(tmp_path_factory):
    with Windows(tmp_path_factory.mktemp("windows")) as machine:
        yield machine


def _forwarding_library(function, target):
    """A DLL with no code, whose one function is another DLL's.

    All that is written in Rust, such as pydantic and uv, takes random bytes from a function that Wine 8.0
    has only under an older name.
    """
    at = 0x1000  # the address of the only section, which is the table of exports
    exports = struct.pack("<12x7I", at + 52, 1, 1, 1, at + 40, at + 44, at + 48)
    exports += struct.pack("<3I", at + 53 + len(function), at + 52, 0) + function + b"\0" + target + b"\0"
    header = b"MZ".ljust(60, b"\0") + struct.pack("<I4s2H12x2H", 64, b"PE", 0x8664, 1, 240, 0x2022)
    header += struct.pack("<H22xQ2IH6xH6x2I4x2H", 0x20B, 0x180000000, at, 512, 6, 6, 2 * at, 512, 3, 0x140)
    header += struct.pack("<36x3I120x", 16, at, len(exports))
    header += struct.pack("<8s4I12xI", b".edata", len(exports), at, 512, 512, 0x40000040)
    return header.ljust(512, b"\0") + exports.ljust(512, b"\0")


def _packages():
    """A folder with jobkit's dependencies, as Windows wheels."""
    setup = configparser.ConfigParser()
    setup.read(ROOT / "setup.cfg", encoding="utf-8")
    needs = setup["options"]["install_requires"].strip().splitlines()
    wheels = [*(need for need in needs if not need.startswith(_WITHOUT_WHEELS)), *_ALSO_NEEDED]
    folder = TOOLS.resolve() / f"windows-packages-{hashlib.sha256(str(wheels).encode()).hexdigest()[:8]}"
    pip = [sys.executable, "-m", "pip", "install", "-q", "--no-compile", "--target", folder]
    with installing(folder.name):
        if not (folder / ".complete").exists():
            shutil.rmtree(folder, ignore_errors=True)
            target = ["--platform", "win_amd64", "--python-version", "3.11", "--only-binary=:all:"]
            install(folder.name, *pip, *target, *wheels)
            install(folder.name, *pip, "--no-deps", *_WITHOUT_WHEELS)
            (folder / ".complete").touch()
    return folder
