"""Reads a job's `packages`: requirements, wheel files, and the few options of pip that make sense here."""

from __future__ import annotations

import re
from collections.abc import Iterable
from dataclasses import dataclass, field
from pathlib import Path, PureWindowsPath

from packaging.requirements import InvalidRequirement, Requirement
from packaging.utils import InvalidWheelFilename, parse_wheel_filename

from jobkit.client.config.folders import local_path
from jobkit.errors import UsageError, did_you_mean
from jobkit.model.packages import normalised
from jobkit.storage.text_files import read_text, require_decoded

_SHORT = {"-r": "--requirement", "-f": "--find-links", "-i": "--index-url"}
_FLAGS = ("--no-deps", "--no-index", "--pre")
_WITH_VALUE = (*_SHORT.values(), "--extra-index-url", "--trusted-host", "--python-version", "--platform")
ARCHITECTURES = {"aarch64": "aarch64", "arm64": "aarch64", "x86_64": "x86_64", "amd64": "x86_64"}
_HASH = re.compile(r"(?:^|\s)--hash[=\s]+(\S*)")
_DEEPEST = 10


@dataclass
class PackageList:
    """What a job lists under `packages`, with its requirements files read."""

    requirements: list[Requirement] = field(default_factory=list)
    wheels: list[Path] = field(default_factory=list)
    pip_options: list[tuple[str, str]] = field(default_factory=list)  # such as ("no-index", "")
    hashes: dict[str, set[str]] = field(default_factory=dict)  # by package, such as "sha256:9f..."
    no_deps: bool = False
    python: str | None = None
    architecture: str | None = None


def read_packages(entries: Iterable[str], folder: Path) -> PackageList:
    """Check and sort the entries of `packages`. Paths start from `folder`."""
    packages = PackageList()
    for entry in entries:
        _add(packages, entry.strip(), folder, "'packages'", 0)
    return packages


def python_version(text: str) -> str:
    """Turn "39", "3.9" or "3.9.2" into "3.9", and refuse a Python that is too old for the agent."""
    match = re.fullmatch(r"3\.?(\d{1,2})(\.\d+)?", text)
    if not match or int(match[1]) < 7:
        raise UsageError(
            f"'{text}' is not a Python version that jobkit runs on. Write one such as 3.7 or \"3.10\"."
        )
    return f"3.{match[1]}"


def without_passwords(text: str) -> str:
    """Drop the user name and password from every URL, so that the text may be shown."""
    return re.sub(r"//[^/]*@", "//", text)


def _add(packages: PackageList, entry: str, folder: Path, where: str, depth: int) -> None:
    if entry.startswith("-"):
        name, value = re.findall(r"([^=\s]+)[=\s]*(.*)", entry)[0]
        _add_option(packages, _SHORT.get(name, name), value, folder, where, depth)
    elif entry.endswith(".txt"):
        _add_option(packages, "--requirement", entry, folder, where, depth)
    elif entry.endswith(".whl") and "://" not in entry:
        try:
            parse_wheel_filename(PureWindowsPath(entry).name)
        except InvalidWheelFilename:
            raise UsageError(
                f"{where}: '{entry}' is not named as a wheel is. Keep its original name."
            ) from None
        packages.wheels.append(_existing(entry, folder, where))
    elif entry:
        packages.requirements.append(_requirement(entry, where))


def _add_option(packages: PackageList, name: str, value: str, folder: Path, where: str, depth: int) -> None:
    if name not in (*_FLAGS, *_WITH_VALUE):
        known = (*_FLAGS, *_WITH_VALUE)
        raise UsageError(
            f"{where}: unknown option '{name}'.{did_you_mean(name, known) or ' Use: ' + ', '.join(known)}"
        )
    if bool(value) != (name in _WITH_VALUE):
        raise UsageError(
            f"{where}: write {name}{'=VALUE' if name in _WITH_VALUE else ''} as one item of the list."
        )
    if name == "--requirement":
        _add_file(packages, _existing(value, folder, where), depth + 1)
    elif name == "--python-version":
        packages.python = python_version(value)
    elif name == "--platform":
        packages.architecture = next(
            (known for word, known in ARCHITECTURES.items() if value.endswith(word)), None
        )
        if not packages.architecture:
            raise UsageError(f"{where}: --platform is aarch64 or x86_64, not '{value}'.")
    elif name == "--no-deps":
        packages.no_deps = True
    elif depth == 0 and without_passwords(value) != value:
        raise UsageError(
            f"{where}: {name} holds a password, and the job is stored in the bucket. Set PIP_INDEX_URL."
        )
    else:
        local = name == "--find-links" and "://" not in value
        value = str(_existing(value, folder, where)) if local else value
        packages.pip_options.append((name.removeprefix("--"), value))


def _add_file(packages: PackageList, path: Path, depth: int) -> None:
    if depth > _DEEPEST:
        raise UsageError(f"{path}: these requirements files include each other in a circle.")
    latest = ""  # hashes may follow their package on further lines
    for number, line in enumerate(read_text(path).split("\n"), 1):
        where = f"{path}:{number}"
        text = re.sub(r"(^|\s)#.*", "", line).strip().removesuffix("\\")
        entry = _HASH.sub("", text).strip()
        require_decoded(entry, where)
        _add(packages, entry, path.parent, where, depth)
        latest = entry or latest
        for digest in _HASH.findall(text):
            if not re.fullmatch(r"sha(256|384|512):[0-9a-fA-F]+", digest):
                raise UsageError(f"{where}: '{digest}' is not a hash. Write --hash=sha256:DIGITS.")
            is_wheel = latest.endswith(".whl")
            name = (
                PureWindowsPath(latest).name.partition("-")[0]
                if is_wheel
                else _requirement(latest, where).name
            )
            packages.hashes.setdefault(normalised(name), set()).add(digest.lower())


def _requirement(entry: str, where: str) -> Requirement:
    try:
        requirement = Requirement(entry)
    except InvalidRequirement:
        requirement = None
    if requirement is None or requirement.url:
        shown = without_passwords(entry)
        raise UsageError(
            f"{where}: '{shown}' is not a requirement such as einops or \"regex>=2022\", one to an item. "
            "For a folder or a repository, build a wheel with `pip wheel` and list its file."
        )
    return requirement


def _existing(text: str, folder: Path, where: str) -> Path:
    path = local_path(text, folder)
    if not path.exists():
        raise UsageError(f"{where}: {path} does not exist. Paths here start from the code folder.")
    return path
