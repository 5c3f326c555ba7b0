"""Respells the paths that a job hands to its script, as typed on Windows, for the nodes, which run Linux.

Any text may hold a backslash, so one changes only where it is known to be a path: it starts from a placeholder
for a folder, or leads into the code folder.
"""

from __future__ import annotations

import dataclasses
import os
import re
from pathlib import Path
from typing import Any

from jobkit.client.config.yaml_tree import Origin
from jobkit.client.jobfile.layers import Draft
from jobkit.model.resolved_job import ResolvedJob

ON_A_DRIVE = re.compile(r"([A-Za-z]:\\|[A-Z]:/(?!/)|\\\\[\w.$-]{2,}\\\w)[^:\n]*")

_OPTION = re.compile(r"[-+\w.]+=")
_FROM_A_FOLDER = re.compile(r"\$\{\{ *(code|output|output_url|resume|inputs\.[\w.-]+) *\}\}[\\/]")
_LIKE_A_PATH = re.compile(r"[\w.-]+(\\[\w.-]{2,})+\\?")


def with_node_paths(job: ResolvedJob, code: Path | None, draft: Draft) -> ResolvedJob:
    """Respell the command, the parameters and the variables. A rerun has no code folder to look into."""
    changed: dict[str, str] = {}

    def respell(value: Any, *key: str) -> Any:
        origin = draft.at(*key)
        for text in value if isinstance(value, list) else [value or ""]:
            if origin.is_written:  # what is recorded has been through this
                option = match[0] if (match := _OPTION.match(text)) else ""
                changed[text] = option + _for_the_node(text[len(option) :], code, origin, draft)
        return _replaced(value, changed)

    job = dataclasses.replace(
        job,
        run=respell(job.run, "run"),
        on_fresh_start=respell(job.on_fresh_start, "on_fresh_start"),
        on_resume=respell(job.on_resume, "on_resume"),
        params={name: respell(value, *_key_of(name, draft)) for name, value in job.params.items()},
        env={name: respell(value, "env", name) for name, value in job.env.items()},
    )
    if job.written is None:
        return job
    sections = {
        key: _replaced(getattr(job.written, key), changed) for key in ("params", "presets", "declare")
    }
    return dataclasses.replace(job, written=dataclasses.replace(job.written, **sections))


def in_code_folder(text: str, code: Path) -> str:
    """Spell a path in the code folder as Linux needs it: relative, with slashes, and in its files' own case."""
    path = text.replace("\\", "/")
    if ON_A_DRIVE.fullmatch(text) and Path(path).is_relative_to(code):
        path = "./" + Path(path).relative_to(code).as_posix()
    parts = path.split("/")
    folder = code
    for index, part in enumerate(parts):
        # Windows and macOS find a name in any case.
        if part.strip(".") and os.path.isdir(folder) and os.path.lexists(folder / part):
            names = os.listdir(folder)
            if part not in names:
                parts[index] = next((name for name in names if name.lower() == part.lower()), part)
        folder /= part
    return "/".join(parts)


def _for_the_node(text: str, code: Path | None, origin: Origin, draft: Draft) -> str:
    path = text.replace("\\", "/")
    if _FROM_A_FOLDER.match(text) and not re.search(r"\s", re.sub(r"\{\{.*?\}\}", "", text)):
        return path
    if ON_A_DRIVE.fullmatch(text):
        if code and Path(path).is_relative_to(code):
            return in_code_folder(text, code)
        message = (
            f"'{text}' is a Windows path, which the nodes do not have. Make what the script reads an input, "
            "as in ${{inputs.data}}, and let it write to ${{output}}."
        )
        if os.path.isabs(text) and os.path.exists(os.path.dirname(text)):
            raise origin.error(message)
        draft.warn(origin, message)  # it may be text, such as a prefix to strip from the names in a table
        return text
    if code and not path.startswith("/") and _leads_into(code, text):
        return in_code_folder(text, code)
    if _LIKE_A_PATH.fullmatch(text):
        draft.warn(
            origin,
            f"the nodes run Linux, where \\ separates no folders. If '{text}' is a path, write {path}.",
        )
    return text


def _leads_into(code: Path, text: str) -> bool:
    if "\\" not in text:  # a plain word such as ResNet is a name, even beside a folder resnet
        return bool(re.search(r"/|\.\w", text)) and ".." not in text and os.path.exists(code / text)
    first, *rest = [part for part in re.split(r"[\\/]", text) if part not in ("", ".")] or [".."]
    if first == ".." or (os.sep == "/" and os.path.exists(code / text)):
        return False
    is_named = os.path.exists(code.joinpath(first, *rest))
    return is_named or (os.path.isdir(code / first) and not re.search(r"[\s+|^()]|\\\w\b(?!\.)", text))


def _key_of(name: str, draft: Draft) -> tuple[str, ...]:
    if name in draft.spec.params:
        return "params", name
    preset = draft.spec.preset or ""
    return ("presets", preset, name) if name in draft.spec.presets.get(preset, {}) else ("declare", name)


def _replaced(value: Any, changed: dict[str, str]) -> Any:
    if isinstance(value, dict):
        return {key: _replaced(item, changed) for key, item in value.items()}
    if isinstance(value, list):
        return [_replaced(item, changed) for item in value]
    return changed.get(value, value) if isinstance(value, str) else value
