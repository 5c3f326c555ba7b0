"""Resolves what a job names outside itself: its inputs, mapped URLs, outputs and code folder."""

from __future__ import annotations

import os
import posixpath
import re
from pathlib import Path

from jobkit import system
from jobkit.client.config.folders import local_path, slashed_pattern
from jobkit.client.config.yaml_tree import Origin
from jobkit.client.jobfile.hub import parse_hub_url
from jobkit.client.jobfile.layers import Draft
from jobkit.client.jobfile.node_paths import ON_A_DRIVE
from jobkit.client.jobfile.samples import load_sample
from jobkit.client.jobfile.spec import Input
from jobkit.errors import UsageError, did_you_mean
from jobkit.model import resolved_job
from jobkit.model.command import PLACEHOLDER, expand_text
from jobkit.storage.location import SCHEMES

INPUT_SCHEMES = (*SCHEMES, "hf", "sample", "run")

_COPY_SETTINGS = ("extract", "nested", "encoding", "include", "exclude", "split", "verify")


def resolve_inputs(draft: Draft, job: resolved_job.ResolvedJob) -> dict[str, resolved_job.Input]:
    """Give each input its final source. `job` supplies the parameters that sources refer to."""
    inputs = {}
    variables: dict[str, str] = {}
    for name, item in draft.spec.inputs.items():
        if item is None:
            continue
        origin = draft.at("inputs", name, "from")
        if "from" not in draft.tree["inputs"][name]:
            raise origin.error(f"the input '{name}' has no 'from'. Add it, or pass --input {name}=SOURCE.")
        try:
            source = expand_text(item.source or "", job, {}).strip()
            if not source:
                continue
            source = _source(source, item, origin)
        except UsageError as error:
            raise origin.error(f"input '{name}': {error}") from None
        other = variables.setdefault(name.upper().replace("-", "_"), name)
        if other != name:
            raise origin.error(f"the inputs '{other}' and '{name}' would share one variable. Rename one.")
        patterns = {key: list(map(slashed_pattern, getattr(item, key))) for key in ("include", "exclude")}
        inputs[name] = resolved_job.Input(**{**item.model_dump(), **patterns, "source": source})
    return inputs


def resolve_url_map(draft: Draft) -> dict[str, str]:
    """Check the prefixes of `url_map`, and make the folders that stand in for them absolute."""
    url_map = {}
    for prefix, target in draft.spec.url_map.items():
        origin = draft.at("url_map", prefix)
        try:
            if _scheme(prefix, SCHEMES) is None:
                raise UsageError(f"'{prefix}' is not a URL. Write the start of one, as in obs://lab/data/.")
            if not target:
                raise UsageError(f"'{prefix}' needs a URL or a folder to stand in for it.")
            if not re.fullmatch(r"(?i)(obs|s3)://[^/]+.*|file://.+", prefix):
                raise UsageError(f"'{prefix}' names no bucket. Write the start of a URL, as in obs://lab/.")
            is_final = PLACEHOLDER.match(target) or _scheme(target, SCHEMES)
            url_map[prefix] = target if is_final else _shared_path(target, origin)
        except UsageError as error:
            raise origin.error(f"'url_map': {error}") from None
    return url_map


def resolve_outputs(draft: Draft) -> list[str]:
    """Check the folders of `outputs`, each of which is shipped under its last segment."""
    names: dict[str, str] = {}
    folders = [folder.replace("\\", "/") for folder in draft.spec.outputs]
    for index, folder in enumerate(folders):
        origin, path = draft.at("outputs", index), posixpath.normpath(folder)
        name = posixpath.basename(path)
        if ON_A_DRIVE.fullmatch(written := draft.spec.outputs[index]):
            raise origin.error(f"'outputs' lists folders on the node, and '{written}' is a Windows path.")
        if "://" in folder:
            raise origin.error(f"'outputs' lists folders on the node, and '{folder}' is a URL.")
        if name in ("", ".", "..", "~") or path in ("/cache", "/tmp"):
            raise origin.error(
                f"'outputs': '{folder}' holds more than results. Name the folder that the script writes them to."
            )
        for other in names.values():
            if posixpath.basename(other) == name:
                raise origin.error(f"'outputs': '{other}' and '{folder}' would both be shipped as '{name}'.")
            if f"{path}/".startswith(f"{other}/") or other.startswith(f"{path}/"):
                raise origin.error(
                    f"'outputs': one of '{other}' and '{folder}' is inside the other. Keep one."
                )
        names[name] = path
    return folders


def resolve_code(draft: Draft) -> Path | None:
    """Return the folder to ship, or None if the job ships no code."""
    if "code" not in draft.tree:
        files = [layer for layer in draft.layers if not layer.origin.is_flag]
        return next((layer for layer in reversed(files) if "run" in layer.tree), files[-1]).origin.folder
    if draft.spec.code is None:
        return None
    origin = draft.at("code")
    try:
        folder = _existing(_path(draft.spec.code, origin))
    except UsageError as error:
        raise origin.error(f"'code': {error}") from None
    if not folder.is_dir():
        raise origin.error(f"'code' must be a folder, and {folder} is a file. Name the script in 'run'.")
    return folder


def _source(source: str, item: Input, origin: Origin) -> str:
    scheme = _scheme(source, INPUT_SCHEMES)
    if item.mode != "copy" and (settings := [key for key in _COPY_SETTINGS if getattr(item, key)]):
        raise UsageError(f"'{settings[0]}' works only with `mode: copy`. Remove one of the two.")
    if item.nested and not item.extract:
        raise UsageError("'nested' is about archives inside archives, so it needs `extract: true`.")
    if item.mode == "in-place" and scheme not in (None, "file"):
        raise UsageError("`mode: in-place` needs a path that the nodes share. For a URL use copy or url.")
    if scheme is None:
        if item.mode == "in-place":
            return _shared_path(source, origin)
        if origin.is_written:
            return str(_existing(_path(source, origin)))
        # A recorded path was checked at its submission, perhaps on another system.
        return (
            source if source.startswith("/") or ON_A_DRIVE.fullmatch(source) else str(_path(source, origin))
        )
    source = scheme + source[len(scheme) :]
    if source.endswith("://"):
        raise UsageError(f"'{source}' needs something after the slashes.")
    if scheme == "hf":
        parse_hub_url(source)
    elif scheme == "sample":
        load_sample(source.removeprefix("sample://").rstrip("/"))
    return source


def _scheme(text: str, schemes: tuple[str, ...]) -> str | None:
    match = re.match(r"([A-Za-z][\w+.-]+)([:：][/\\]+)", text)
    if not match:
        return None
    scheme = match[1].lower()
    if scheme in ("http", "https"):
        raise UsageError(
            "web addresses are not supported. Download the file and give its path, or use a bucket URL."
        )
    if scheme not in schemes:
        known = ", ".join(f"{name}://" for name in schemes)
        raise UsageError(f"unknown scheme '{scheme}'.{did_you_mean(scheme, schemes)} Use {known} or a path.")
    if not match[2].startswith("://"):
        raise UsageError(f"write '{scheme}://' in place of '{match[0]}'.")
    return scheme


def _shared_path(text: str, origin: Origin) -> str:
    """Return a path that the nodes open themselves, and that need not be on this machine."""
    path = posixpath.normpath(text) if text.startswith("/") else str(_path(text, origin))
    if not path.startswith("/"):
        raise UsageError(
            f"the nodes cannot open {path} on this Windows machine. Give the path that they see, "
            "such as /mnt/data, or copy the files to a bucket with `jobkit sync-data`."
        )
    return path


def _path(text: str, origin: Origin) -> Path:
    if not system.WINDOWS and re.match(r"[A-Za-z]:[\\/]|\\\\", text):
        raise UsageError(f"'{text}' is a Windows path. Give the path on this machine, or a relative one.")
    return local_path(text, origin.folder)


def _existing(path: Path) -> Path:
    if os.path.exists(path):
        return path
    try:
        hint = did_you_mean(path.name, os.listdir(path.parent))
    except OSError:
        hint = ""
    if "$" in str(path):
        hint = " Variables are not expanded in a job file."
    raise UsageError(f"{path} does not exist.{hint}")
