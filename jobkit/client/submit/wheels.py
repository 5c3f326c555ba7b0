"""Fetches the wheels of a job's `packages` for the nodes' Python and architecture.

uv chooses the versions, because pip would judge markers by this machine's Python. pip then downloads them,
because uv cannot. Both use the indexes that the user has set up for pip.
"""

from __future__ import annotations

import ast
import email
import hashlib
import os
import platform
import re
import subprocess
import sys
import tempfile
import zipfile
from collections.abc import Callable, Collection, Iterable
from dataclasses import dataclass
from pathlib import Path

from packaging.requirements import Requirement
from packaging.utils import parse_wheel_filename

from jobkit.backends.base import Backend
from jobkit.client.submit.package_list import ARCHITECTURES, PackageList, python_version, without_passwords
from jobkit.errors import JobkitError, UsageError
from jobkit.model import records
from jobkit.model.packages import GRAPH_FILE, WHEEL_FOLDER, Need, Package, PackageGraph, normalised
from jobkit.model.run import Run
from jobkit.units import format_size

# Built for the image's drivers: never replaced merely because something depends on them.
FRAMEWORKS = {"mindspore", "mindspore-ascend", "mindspore-gpu", "torch", "torch-npu", "tensorflow", "moxing"}
MAX_SIZE = 4 * 1024**3

_NEWEST_GLIBC = 28  # EulerOS 2.8, under the Ascend images, has glibc 2.28
_UV_FOUND_NO_SOLUTION = 1  # its exit code; other failures have 2
_DEPENDENCY = re.compile(
    r"depends? on (?:one of:\s+([\w.-]+)|([\w.-]+)(?:\[\S*\])?(?:\{.*?\})?([<>=]\S*[\w*])?)"
)


@dataclass(frozen=True)
class Target:
    """The Python and architecture that wheels must fit."""

    python: str
    architecture: str
    is_this_machine: bool = False  # otherwise it is Linux with an old glibc

    def __str__(self) -> str:
        return f"Python {self.python} on {self.architecture}"

    @property
    def full_version(self) -> str:
        """The patch level is not known, and images carry a late one."""
        return f"{self.python}.99"


def target_of(wanted: PackageList, backend: Backend, run: Run, notify: Callable[[str], None]) -> Target:
    """Find out what the nodes run: from `packages`, else from the backend, else assume this machine's."""
    python, architecture = wanted.python, wanted.architecture
    if not (python and architecture):
        known_python, known_architecture = backend.image_python(run)
        python = python or (known_python and python_version(known_python))
        architecture = architecture or known_architecture
    if backend.name == "local" and python and not architecture:
        return Target(python, platform.machine(), is_this_machine=True)
    own_python = "{}.{}".format(*sys.version_info)
    own_architecture = ARCHITECTURES.get(platform.machine().lower(), platform.machine())
    target = Target(python or own_python, architecture or own_architecture)
    guessed = [
        option for option, value in (("--python-version", python), ("--platform", architecture)) if not value
    ]
    if guessed:
        notify(
            f"Fetching wheels for {target}. If the nodes differ, add {' and '.join(guessed)} to 'packages'."
        )
    return target


def fetch_wheels(wanted: PackageList, target: Target, notify: Callable[[str], None]) -> dict[str, bytes]:
    """Return the files of the packages' archive, by name: the wheels, and the graph of what needs what."""
    needs = _named_needs(wanted, target)
    with tempfile.TemporaryDirectory(prefix="jobkit-wheels-") as folder:
        pins = _Resolver(wanted, target, Path(folder)).choose_versions(needs)
        wheels = _download(pins, wanted, target, Path(folder))
        _check_size(wheels)
        _check_hashes(wheels, wanted)
        graph = _graph(needs, wheels, target, follow=not wanted.no_deps)
        for name, package in graph.packages.items():
            if not package.wheel and name not in FRAMEWORKS:
                notify(f"'packages': no wheel of {name} fits {target}, so the image must have it.")
        contents = {f"{WHEEL_FOLDER}/{path.name}": path.read_bytes() for path in wheels}
        return {GRAPH_FILE: records.dump(graph), **contents}


def check_wheels(wanted: PackageList, target: Target) -> list[str]:
    """Return the versions that `fetch_wheels` would ship. Wheels are downloaded only to check their hashes."""
    needs = _named_needs(wanted, target)
    with tempfile.TemporaryDirectory(prefix="jobkit-wheels-") as folder:
        pins = _Resolver(wanted, target, Path(folder)).choose_versions(needs)
        if any(wanted.hashes.values()):
            _check_hashes(_download(pins, wanted, target, Path(folder)), wanted)
    return pins


def _named_needs(wanted: PackageList, target: Target) -> list[Need]:
    _check_size(wanted.wheels)
    files = [Requirement("==".join(_name_and_version(path))) for path in wanted.wheels]
    return _needs([*wanted.requirements, *files], target)


class _NoSolutionError(UsageError):
    """No versions meet all requirements. The message holds uv's explanation."""


class _Resolver:
    """Asks `uv pip compile` for versions. A result is a list of lines such as "einops==0.6.1"."""

    def __init__(self, wanted: PackageList, target: Target, folder: Path) -> None:
        self._wanted, self._target, self._folder = wanted, target, folder
        self._lines = [f"{_name_and_version(path)[0]} @ {path.absolute().as_uri()}" for path in wanted.wheels]
        self._command = [sys.executable, "-m", "uv", "pip", "compile", "-", "--no-config", "--color=never"]
        self._command += ["--no-header", "--no-annotate", "--only-binary=:all:", "--system-certs"]
        self._command += ["--index-strategy=unsafe-best-match"]  # as pip does: the best version of any index
        self._command += [f"--cache-dir={folder / 'cache'}", f"--python={sys.executable}"]
        self._command += [f"--python-version={target.full_version}"]
        if not target.is_this_machine:
            self._command += [f"--python-platform={target.architecture}-manylinux_2_{_NEWEST_GLIBC}"]
        # uv's own settings could name an index that pip then does not have.
        self._environment = {name: value for name, value in os.environ.items() if not name.startswith("UV_")}
        self._environment["UV_NO_WRAP"] = "1"
        for name, value in _pip_settings(wanted):
            self._adopt(name, value)

    def choose_versions(self, needs: list[Need]) -> list[str]:
        """Pin the needs and their dependencies, except for those that are left to the image."""
        named = {need.name for need in needs}
        lines = [f"{need.name}[{','.join(need.through)}]{need.specifier}" for need in needs]
        newest = self._compile(lines, "--no-deps")
        if self._wanted.no_deps:
            return newest
        try:
            # Left to itself, uv would avoid a dependency that has no wheel by going back to an old release.
            return self._with_dependencies([*lines, *newest], named)
        except _NoSolutionError:
            return self._with_dependencies(lines, named)

    def _with_dependencies(self, lines: list[str], named: set[str]) -> list[str]:
        left_to_image = FRAMEWORKS - named
        excludes = self._folder / "excludes.txt"
        while True:
            excludes.write_text("\n".join(left_to_image))
            try:
                return self._compile(lines, f"--excludes={excludes}")
            except _NoSolutionError as error:
                lacking = self._without_a_wheel(str(error), skip=named | left_to_image)
                if not lacking:
                    raise
                left_to_image |= lacking

    def _without_a_wheel(self, explanation: str, skip: Collection[str]) -> set[str]:
        """Of the dependencies that a failure mentions, find those that fail even when asked for alone."""
        lacking = set()
        for listed, single, specifier in set(_DEPENDENCY.findall(explanation)):
            name = listed or single
            if name not in skip and name != "Python":
                try:
                    self._compile([name + specifier], "--no-deps")
                except _NoSolutionError:
                    lacking.add(name)
        return lacking

    def _compile(self, lines: list[str], *options: str) -> list[str]:
        done = _run([*self._command, *options], "\n".join([*self._lines, *lines]), self._environment)
        if done.returncode == 0:
            return done.stdout.splitlines()
        if done.returncode != _UV_FOUND_NO_SOLUTION:
            raise JobkitError(f"'packages' are resolved with uv, which failed: {_complaint(done)}")
        raise _NoSolutionError(
            f"'packages': no wheels for {self._target} meet what is listed. Check the names and the versions, "
            f"or build a wheel with `pip wheel` and list its file.\n{_complaint(done)}"
        )

    def _adopt(self, name: str, value: str) -> None:
        """Hand one of pip's settings to uv. URLs go through its input, where no other user sees a password."""
        if name in ("index-url", "extra-index-url", "find-links", "constraint"):
            path = Path(value).expanduser().absolute()
            if "://" in value or path.exists():  # pip passes over a missing folder, and uv would stop
                self._lines.append(f"--{name} {value if '://' in value else path.as_uri()}")
        elif name in ("no-index", "pre") and value.lower() in ("", "1", "true", "yes", "on"):
            self._command.append(f"--{name}")
        elif name in ("trusted-host", "cert"):
            self._command.append(f"--{name}={value}")
        elif name == "client-cert":
            self._environment["SSL_CLIENT_CERT"] = value
        elif name in ("timeout", "default-timeout"):
            self._environment["UV_HTTP_TIMEOUT"] = value.partition(".")[0]
        elif name == "proxy":
            self._environment.update(HTTP_PROXY=value, HTTPS_PROXY=value)


def _pip_settings(wanted: PackageList) -> list[tuple[str, str]]:
    """List what `pip download` will go by: its files, then its variables, then the job's own options."""
    listed = re.findall(r"^(global|download|:env:)\.([\w-]+)=(.*)$", _pip("config", "list"), re.MULTILINE)
    listed.sort(key=lambda setting: ("global", "download", ":env:").index(setting[0]))
    configured = {name: ast.literal_eval(value) for _, name, value in listed}
    several = ("extra-index-url", "find-links", "trusted-host", "constraint")
    settings = {
        name: value.split() if name in several else [value] for name, value in configured.items() if value
    }
    for name, value in wanted.pip_options:
        settings[name] = [*settings.get(name, []), value] if name in several else [value]
    return [(name, value) for name, values in settings.items() for value in values]


def _download(pins: list[str], wanted: PackageList, target: Target, folder: Path) -> list[Path]:
    options = ["--quiet", "--no-deps", "--only-binary=:all:", "--ignore-requires-python", f"--dest={folder}"]
    options += [f"--{name}={value}" if value else f"--{name}" for name, value in wanted.pip_options]
    abi = f"cp{target.python.replace('.', '')}" + ("m" if target.python == "3.7" else "")
    options += [f"--python-version={target.python}", "--implementation=cp", f"--abi={abi}"]
    if not target.is_this_machine:
        tags = [*(f"manylinux_2_{minor}" for minor in range(_NEWEST_GLIBC, 4, -1)), "manylinux2014", "linux"]
        options += [f"--platform={tag}_{target.architecture}" for tag in tags]
    if pins:
        _pip("download", *options, *pins)
    return sorted(folder.glob("*.whl"))


def _check_hashes(wheels: list[Path], wanted: PackageList) -> None:
    for wheel in wheels:
        allowed = wanted.hashes.get(_name_and_version(wheel)[0], set())
        kinds = {digest.partition(":")[0] for digest in allowed}
        found = {f"{kind}:{hashlib.new(kind, wheel.read_bytes()).hexdigest()}" for kind in kinds}
        if allowed and not allowed & found:
            raise UsageError(
                f"'packages': {wheel.name} matches no --hash that is listed for it. "
                f"If you trust this wheel, add --hash={min(found)}."
            )


def _graph(needs: list[Need], wheels: list[Path], target: Target, follow: bool) -> PackageGraph:
    """Record what each wheel needs, so that a node can skip all that lies below a package that it has."""
    by_name: dict[str, Path] = {_name_and_version(path)[0]: path for path in wheels}
    packages: dict[str, Package] = {}
    pending = list(needs)
    for need in pending:
        wheel = by_name.get(need.name)
        if wheel is None:
            packages[need.name] = Package()
            continue
        package = packages.setdefault(need.name, Package(_name_and_version(wheel)[1], wheel.name))
        for extra in ["", *need.through] if follow else []:
            if extra not in package.needs:
                found = _needs(_requirements_of(wheel), target, extra)
                package.needs[extra] = [one for one in found if one not in package.needs.get("", [])]
                pending += package.needs[extra]
    return PackageGraph(target.python, target.architecture, needs, packages)


def _needs(requirements: Iterable[Requirement], target: Target, extra: str = "") -> list[Need]:
    """Keep the requirements whose markers hold on the target."""
    markers = {"extra": extra, "python_version": target.python, "python_full_version": target.full_version}
    if not target.is_this_machine:
        markers.update(os_name="posix", sys_platform="linux", platform_system="Linux")
        markers.update(implementation_name="cpython", platform_python_implementation="CPython")
        markers.update(platform_machine=target.architecture)
    return [
        Need(normalised(item.name), str(item.specifier), sorted(map(normalised, item.extras)))
        for item in requirements
        if item.marker is None or item.marker.evaluate(markers)
    ]


def _requirements_of(path: Path) -> list[Requirement]:
    with zipfile.ZipFile(path) as wheel:
        member = next(name for name in wheel.namelist() if re.fullmatch(r"[^/]+\.dist-info/METADATA", name))
        lines = email.message_from_bytes(wheel.read(member)).get_all("Requires-Dist", [])
    # Old wheels say things like ">=1.0.*", which `packaging` refuses.
    return [Requirement(re.sub(r"([<>]=?[\d.]+)\.\*", r"\1", line)) for line in lines]


def _name_and_version(wheel: Path) -> tuple[str, str]:
    name, version, _, _ = parse_wheel_filename(wheel.name)
    return name, str(version)


def _check_size(wheels: list[Path]) -> None:
    """Refuse wheels that are too large to ship."""
    sizes = {path.name: path.stat().st_size for path in wheels}
    if (total := sum(sizes.values())) > MAX_SIZE:
        raise UsageError(
            f"'packages': the wheels hold {format_size(total)}, over the limit of {format_size(MAX_SIZE)}. "
            f"The largest is {max(sizes, key=sizes.__getitem__)}. Install such packages in the image."
        )


def _pip(*arguments: str) -> str:
    command = [sys.executable, "-m", "pip", "--disable-pip-version-check", "--no-input", *arguments]
    done = _run(command, environment={**os.environ, "PYTHONIOENCODING": "utf-8"})
    if done.returncode:
        raise JobkitError(f"'packages' are fetched with pip, which failed: {_complaint(done)}")
    return done.stdout


def _run(
    command: list[str], text: str = "", environment: dict[str, str] | None = None
) -> subprocess.CompletedProcess[str]:
    return subprocess.run(
        command, input=text, env=environment, capture_output=True, encoding="utf-8", errors="replace"
    )


def _complaint(done: subprocess.CompletedProcess[str]) -> str:
    return without_passwords(done.stderr.strip())
