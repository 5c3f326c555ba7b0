"""Reads a job file of Huawei's `ma-cli ma-job submit` as one of ours. Each value keeps its line."""

from __future__ import annotations

import os
import posixpath
import re
import shlex
from collections.abc import Iterable
from pathlib import Path
from typing import Any

from jobkit.client.config.folders import local_path
from jobkit.client.config.yaml_tree import Origin, Text, Tree, locate
from jobkit.errors import did_you_mean

JOB_DIR = "/home/ma-user/modelarts/user-job-dir"
CODE_INPUT = "ma_code"
PIP_REQUIREMENTS = "pip-requirements.txt"
_OPTIONS = ("options", "modelarts")
_MOVED = {
    "description": ("description",),
    "image-url": ("image",),
    "train-instance-type": ("resources", "flavor"),
    "train-instance-count": ("resources", "nodes"),
    "env-variables": ("env",),
    "parameters": ("params",),
    "pool-id": (*_OPTIONS, "pool"),
    "workspace-id": (*_OPTIONS, "workspace"),
    "log-url": (*_OPTIONS, "log_export"),
    "framework-type": (*_OPTIONS, "engine"),
    "framework-version": (*_OPTIONS, "engine_version"),
}
_STARTS = ("user-command", "boot-file")
_OTHERS = ("name", "code-dir", "local-code-dir", "working-dir", "data-url", "input", "output", "volumes")
_KEYS = (*_MOVED, *_STARTS, *_OTHERS, "uid", "policy")


def is_ma_cli(tree: Tree) -> bool:
    """Tell whether a file is written with ma-cli's keys."""
    return not {"run", "extends"} & tree.keys() and any("-" in key and key in _KEYS for key in tree)


def translate(tree: Tree, file: Origin) -> tuple[Tree, tuple[str, ...]]:
    """Return the same job in our keys, and warnings about what will differ from ma-cli."""
    translation = _Translation(tree, file)
    return translation.job(), tuple(translation.warnings)


def installed_by_platform(paths: Iterable[str], command: str) -> list[str]:
    """Pick the lists of packages that ModelArts installs: the code folder's own, and that beside the script."""
    lists = sorted(path for path in paths if posixpath.basename(path) == PIP_REQUIREMENTS)
    return [path for path in lists if "/" not in path or f"/{posixpath.dirname(path)}/" in command]


class _Translation:
    def __init__(self, tree: Tree, file: Origin) -> None:
        self._source = {key: value for key, value in tree.items() if value not in (None, "", [], {})}
        self._file = file
        self._job: Tree = {}
        self.warnings: list[str] = []

    def job(self) -> Tree:
        for key in self._source:
            if key not in _KEYS:
                hint = (
                    did_you_mean(key.replace("_", "-"), _KEYS)
                    or " For jobkit's own keys, use `extends` or --set."
                )
                raise self._at(key).error(f"unknown key '{key}' in this ma-cli job file.{hint}")
        for key, path in _MOVED.items():
            if key in self._source:
                self._set(key, path, self._source[key])
        if "name" in self._source:
            self._set("name", ("name",), self._text("name"))
        if "log-url" in self._source:
            self._set("log-url", _MOVED["log-url"], _obs_url(self._text("log-url")))
        if {"image-url", "framework-type", "framework-version"} <= self._source.keys():
            self._set("image-url", (*_OPTIONS, "install_moxing"), "true")
        for key, usual in (("uid", "1000"), ("policy", "regular")):
            if self._source.get(key, usual) != usual:
                self._warn(key, f"'{key}' is ignored. Fields of the request can be set under `native`.")
        self._mounts()
        self._start([*self._channels(), "${{params}}"])
        return self._job

    def _channels(self) -> list[str]:
        """The arguments that ModelArts would add for them."""
        inputs = self._named_paths("input")
        if "data-url" in self._source:
            inputs.append((Text("data_url", self._at("data-url")), self._text("data-url")))
        for name, path in inputs:
            self._job.setdefault("inputs", {})[name] = Text(_obs_url(path), name.origin)
        outputs = self._named_paths("output")
        if outputs:
            self._warn(
                "output", "outputs go to the run's folder, not to 'obs_path'. Fetch them with `jobkit pull`."
            )
        return [
            *(f"--{name}=${{{{inputs.{name}}}}}" for name, _ in inputs),
            *(f"--{name}=${{{{output}}}}" + (f"/{name}" if outputs[1:] else "") for name, _ in outputs),
        ]

    def _start(self, arguments: list[str]) -> None:
        key = next((key for key in _STARTS if key in self._source), None)
        if key is None:
            raise self._file.error("this ma-cli job file needs 'user-command' or 'boot-file'.")
        code = self._text("code-dir") if "code-dir" in self._source else ""
        local = code and "://" not in code and (not code.startswith("/") or os.path.isdir(code))
        self._set("code-dir", ("code",), code if local else None)
        if code and not local:
            self._set("code-dir", ("inputs", CODE_INPUT), _obs_url(code).rstrip("/") + "/")
        folder = local_path(code, self._file.folder).name if local else posixpath.basename(code.rstrip("/"))
        command = self._command(key, code, folder)
        script = " && ".join([*self._layout(folder, bool(local), bool(code)), command])
        source = f"${{{{inputs.{CODE_INPUT}}}}}" if code and not local else "ma-cli"
        self._set(
            key,
            ("run",),
            [Text(word, self._at(key), True) for word in ["bash", "-c", script, source, *arguments]],
        )
        self._launch(key)
        if local:
            self._packages(local_path(code, self._file.folder), command)

    def _packages(self, code: Path, command: str) -> None:
        found = [path.relative_to(code).as_posix() for path in code.rglob(PIP_REQUIREMENTS)]
        if installed := installed_by_platform(found, command):
            self._set("code-dir", ("packages",), [Text(path, self._at("code-dir")) for path in installed])

    def _command(self, key: str, code: str, folder: str) -> str:
        if key == "user-command":
            command = self._text(key).strip().rstrip(";")
            for root in filter(None, (JOB_DIR, str(self._source.get("local-code-dir", "")).rstrip("/"))):
                command = command.replace(root, "${MA_JOB_DIR}")
            return f'{{ {command} "$@"\n}}'
        boot_file, prefix = (_obs_url(path.replace("\\", "/")) for path in (self._text(key), code))
        prefix = prefix.rstrip("/") + "/"
        inner = posixpath.normpath(boot_file.removeprefix(prefix))
        if not code or "://" in boot_file.removeprefix(prefix) or inner.startswith(("/", "../")):
            raise self._at(key).error("'boot-file' must be a file inside 'code-dir'.")
        if "://" not in prefix and not os.path.isfile(local_path(code, self._file.folder) / inner):
            raise self._at(key).error(f"'{inner}' is not in the code folder {self._file.folder / code}.")
        return f'exec python "$MA_JOB_DIR"/{shlex.quote(f"{folder}/{inner}")} "$@"'

    def _layout(self, folder: str, local: bool, has_code: bool) -> list[str]:
        """Shell steps that put the code at $MA_JOB_DIR/<folder>, as the platform does."""
        steps = ['export MA_JOB_DIR="$PWD/.ma-$RANK"', 'mkdir -p "$MA_JOB_DIR"']
        if has_code:
            bring = "ln -s .." if local else 'cp -R -- "$0"'
            steps.append(f'{bring} "$MA_JOB_DIR"/{shlex.quote(folder)}')
        start = self._text("working-dir") if "working-dir" in self._source else JOB_DIR
        for root in filter(
            None, (JOB_DIR, "${MA_JOB_DIR}", str(self._source.get("local-code-dir", "")).rstrip("/"))
        ):
            if (start + "/").startswith(root + "/"):
                return [*steps, f'cd "$MA_JOB_DIR"{shlex.quote(start[len(root) :] or "/")}']
        return [*steps, f"cd {shlex.quote(start)}"]

    def _launch(self, key: str) -> None:
        """The Ascend engine starts its boot file for each card, and everything else starts once on a node."""
        if key != "boot-file" or "ascend" not in str(self._source.get("framework-type", "")).lower():
            self._set(key, ("launch",), "per-node")
            return
        cards = re.search(r"\.(\d*)xlarge", str(self._source.get("train-instance-type", "")))
        self._set("train-instance-type", ("resources", "devices"), cards[1] or "1" if cards else "1")
        if not cards:
            self._warn(
                "train-instance-type", "its name does not tell the number of cards. Give it with --devices."
            )

    def _mounts(self) -> None:
        mounts = []
        for volume in self._items("volumes"):
            share = volume.get("nfs", volume)
            names = {"nfs_server_path": "from", "local_path": "to", "read_only": "read_only"}
            if not isinstance(share, dict) or "nfs_server_path" not in share or share.keys() - names.keys():
                raise self._at("volumes").error("each volume needs 'nfs_server_path' and 'local_path'.")
            mounts.append({Text(names[key], key.origin): value for key, value in share.items()})
        if mounts:
            self._set("volumes", (*_OPTIONS, "mounts"), mounts)

    def _named_paths(self, key: str) -> list[tuple[Text, str]]:
        pairs = [
            (item.get("name"), item.get("obs_path") or item.get("obs-path")) for item in self._items(key)
        ]
        whole = [(name, path) for name, path in pairs if isinstance(name, Text) and isinstance(path, str)]
        if len(whole) < len(pairs):
            raise self._at(key).error(f"each item of '{key}' needs 'name' and 'obs_path'.")
        return whole

    def _items(self, key: str) -> list[Tree]:
        value = self._source.get(key, [])
        items = value if isinstance(value, list) else [value]
        if not all(isinstance(item, dict) for item in items):
            raise self._at(key).error(f"'{key}' must be a list whose items are `key: value` lines.")
        return items

    def _text(self, key: str) -> Text:
        value = self._source[key]
        if not isinstance(value, Text):
            raise self._at(key).error(f"'{key}' must be a single value. Put it in quotes.")
        return value

    def _set(self, key: str, path: tuple[str, ...], value: Any) -> None:
        origin, section = self._at(key), self._job
        for name in path[:-1]:
            section = section.setdefault(Text(name, origin), {})
        section[Text(path[-1], origin)] = Text(value, origin) if type(value) is str else value

    def _warn(self, key: str, message: str) -> None:
        self.warnings.append(f"{self._at(key)}: {message}")

    def _at(self, key: str) -> Origin:
        return locate(self._source, [key], self._file)


def _obs_url(path: str) -> str:
    """ModelArts also writes obs://bucket/key as /bucket/key."""
    return f"obs:/{path}" if path.startswith("/") and not os.path.exists(path) else str(path)
