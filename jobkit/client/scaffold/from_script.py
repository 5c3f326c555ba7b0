"""Drafts a job file for an existing script, for `jobkit init --from`."""

from __future__ import annotations

import ast
import dataclasses
import os
import posixpath
import re
import shlex
from pathlib import Path
from typing import Any

import yaml

from jobkit.client.config.folders import local_path
from jobkit.client.jobfile.checks import braced
from jobkit.client.scaffold.from_template import JOB_FILE, write_new_files
from jobkit.client.scaffold.script_reading import Finding, Flag, Project, argument, literal, read_project
from jobkit.client.scaffold.script_traps import find_traps, find_uploads
from jobkit.client.submit.package_list import read_packages
from jobkit.errors import UsageError

_LIBRARIES = ("moxing", "openi", "aicc_tools")
_KNOW_THE_OUTPUT = ("jobkit", "c2net", "hydra.core.hydra_config")
_BUCKET_URL = re.compile(r"(obs|s3)://[A-Za-z0-9][\w.-]*(?=/|$)")
_DATA = re.compile(r"((train|val|eval|test)_)?(data|dataset)(_(url|dir|path|root|folder))?")
_WEIGHTS = re.compile(r"(checkpoint|ckpt|pretrained)_url|pre_?train(ed)?(_(ckpt|model))?(_path)?")
_OUTPUT_URL = re.compile(r"(train|output|result|model)_url|obs_path")
_OUTPUT = re.compile(
    r"(out|outputs?|save|work|results?|train_output|default_root)(_(dir|path|folder))?"
    r"|(ckpt|checkpoints?)_dir|((ckpt|checkpoint|model)_save|save_(ckpt|checkpoint|model))_(dir|path)"
)
_RESUME = re.compile(r"(auto_)?resume(_from)?(_(ckpt|checkpoint))?(_(path|file))?")
_EITHER_WAY = re.compile(r"(ckpt|checkpoint)_path")  # some scripts save there, and others load from it
_FRAMEWORK = re.compile(r"(torch(vision|audio|[-_]npu)?|(mindspore|tensorflow)([-_](gpu|ascend))?)", re.I)
_PER_RANK = {"device_id": "local_rank", "local_rank": "local_rank", "rank_id": "rank", "rank": "rank"}
_PER_RANK |= dict.fromkeys(["device_num", "rank_size", "world_size"], "world_size")
_PATH_TYPES = ("", "str", "Path", "pathlib.Path")
_METRICS_SKELETON = [
    "# Common frameworks' metrics are read as they are. If the script prints its own, describe the line:",
    r"# metrics: {patterns: ['epoch (?P<step>\d+) loss (?P<loss>\S+)']}",
]
_SWITCHES = ("store_true", "store_false", "store_const", "count", "BooleanOptionalAction")


@dataclasses.dataclass(frozen=True)
class DraftedJob:
    """The job file that was written, and what the user still has to look at."""

    job: Path
    warnings: list[Finding]
    needs: list[str]  # flags for `jobkit submit`, for what the script does not say


def draft_job(script: Path, folder: Path | None = None) -> DraftedJob:
    """Write job.yaml in `folder`, the code folder, which is by default the script's own."""
    folder = script.parent if folder is None else folder
    project = read_project(script, folder)
    outline = _Outline(project)
    write_new_files(folder, {JOB_FILE: _job_text(outline).encode()}, "Rename that file first.")
    warnings = sorted({*project.problems, *outline.warnings, *find_traps(project)})
    return DraftedJob(folder / JOB_FILE, warnings, outline.needs)


class _Outline:
    """Decides what each of a script's flags is for: an input, the output, a rank's number or a parameter."""

    def __init__(self, project: Project) -> None:
        self.project = project
        self.words = ["python", shlex.quote(project.script)]
        self.is_hydra = any("hydra.main" in ast.unparse(call) for _, call in project.calls("main"))
        self.words += [f"hydra.run.dir={braced('output')}"] if self.is_hydra else []
        self.on_resume: list[str] = []
        self.inputs: dict[str, dict[str, str]] = {}
        self.params: list[Flag] = []
        self.warnings: list[Finding] = []
        self.needs: list[str] = []
        self._copies = project.uses(*_LIBRARIES)
        self._has_urls = self._copies and any(flag.dest.endswith("_url") for flag in project.flags)
        self._replaced: list[Any] = []  # the defaults of flags that get a placeholder
        for flag in sorted(project.flags, key=lambda flag: flag.spelling.startswith("-")):
            self._add(flag)
        if project.uses("c2net") and not self.inputs:
            self._input("data", None, as_url=False)

    def outputs(self) -> list[str]:
        """List the folders outside the output folder in which the script keeps results."""
        project = self.project
        folders = [upload.source for upload in find_uploads(project)]
        for file, call in project.calls("ModelCheckpoint"):
            folders.append(project.text_of(file, argument(call, 1, "directory")))
        if any(project.calls("moxing_wrapper")):
            defaults = {flag.dest: flag.default for flag in project.flags}
            folders.append(defaults.get("output_path", "/cache/train"))
        paths = [posixpath.normpath(at) for at in folders if isinstance(at, str) and at not in self._replaced]
        chosen: dict[str, str] = {}
        for path in sorted(paths):
            is_folder = re.fullmatch(r"(/cache/|/tmp/)?\w[\w/-]*", path)
            if is_folder and not any(path.startswith(f"{other}/") for other in chosen.values()):
                chosen.setdefault(os.path.basename(path), path)
        return list(chosen.values())

    def fixed_buckets(self) -> list[str]:
        """List the buckets that the script names in its own text."""
        matches = (_BUCKET_URL.match(text) for *_, text in self.project.texts() if text not in self._replaced)
        by_name = {match.group().partition("//")[2]: f"{match.group()}/" for match in matches if match}
        return sorted(by_name.values())  # obs:// and s3:// are one store

    def warn(self, kind: str, message: str, file: str = "") -> str:
        """Record a warning about the draft as a whole, and return it as a comment for the job file."""
        self.warnings.append(Finding(file or self.project.script, 1, kind, message))
        return f"# {' '.join(message.split())}"

    def _add(self, flag: Flag) -> None:
        joint = "=" if flag.spelling.startswith("--") else " "
        spelling = shlex.quote(flag.name if self.is_hydra else flag.spelling)
        start = spelling + joint if flag.spelling[0] == "-" else ""
        # Only an attempt that resumes gets this flag, since many scripts take an empty value for a path.
        if _RESUME.fullmatch(flag.dest) and flag.action == "store_true":
            self.on_resume.append(spelling)
        elif _takes_checkpoint(flag) and not flag.required and start:
            self.on_resume.append(start + braced("resume"))
        if value := self._placeholder(flag):
            self._replaced.append(flag.default)
            self.words.append(start + value)
        elif re.fullmatch(r"--\w[\w./+-]*", flag.spelling):
            self.params.append(flag)
            if flag.required:
                self.needs.append(f"--set params.{flag.name}=VALUE")
        elif flag.required:
            message = f"The script requires '{flag.spelling}', which cannot be a parameter. Add it to 'run'."
            self.warnings.append(Finding(flag.file, flag.line, "required-argument", message))

    def _placeholder(self, flag: Flag) -> str | None:
        name = flag.dest
        if name == "enable_modelarts" and self._copies and flag.action not in _SWITCHES:
            return "True"
        if flag.action in _SWITCHES or isinstance(flag.default, bool):
            return None
        if name in _PER_RANK:
            return braced(_PER_RANK[name])
        if flag.type not in _PATH_TYPES or flag.choices:
            return None
        if name == "multi_data_url":
            self._input("data", None, as_url=False)
        if name in ("multi_data_url", "pretrain_url"):
            return braced(name)
        if _OUTPUT_URL.fullmatch(name):
            return braced("output_url" if self._copies else "output")
        if _takes_checkpoint(flag):
            return braced("resume") if flag.required else None
        if self._has_urls and not name.endswith("_url"):
            return None  # the script copies to and from this path itself
        is_folder = flag.default and not os.path.splitext(str(flag.default))[1]
        if _OUTPUT.fullmatch(name) or (_EITHER_WAY.fullmatch(name) and is_folder):
            return braced("output")
        return self._input_for(flag)

    def _input_for(self, flag: Flag) -> str | None:
        default = flag.default if isinstance(flag.default, str) else ""
        is_here = default.strip("./") and os.path.exists(local_path(default, self.project.folder))
        source = default if _BUCKET_URL.match(default) or is_here else None
        # `--dataset cifar10` is a name and not a path.
        is_data = _DATA.fullmatch(flag.dest) and (
            "_" in flag.dest or source or _has_separator(default) or not default
        )
        if not (is_data or (_WEIGHTS.fullmatch(flag.dest) and (source or flag.required))):
            return None
        if flag.dest == "data_url" and any(other.dest == "multi_data_url" for other in self.project.flags):
            source = None
        name = re.sub(r"_(url|dir|path|root|folder)$", "", flag.dest)
        if name in self.inputs and source:
            name = flag.dest
        self._input(name, source, as_url=self._copies and flag.dest.endswith("_url"))
        return braced(f"inputs.{name}")

    def _input(self, name: str, source: str | None, as_url: bool) -> None:
        if name not in self.inputs:
            self.inputs[name] = {**({"from": source} if source else {}), "mode": "url" if as_url else "copy"}
            self.needs += [] if source else [f"--input {name}=SOURCE"]


def _has_separator(text: str) -> bool:
    return "/" in text or "\\" in text


def _takes_checkpoint(flag: Flag) -> bool:
    loads = _EITHER_WAY.fullmatch(flag.dest) and not (flag.default or flag.required)
    return bool(loads or _RESUME.fullmatch(flag.dest)) and flag.type in _PATH_TYPES and not flag.action


def _job_text(outline: _Outline) -> str:
    """Write an outline as a job file that is pleasant to edit."""
    project = outline.project
    words = [*outline.words, "${{params}}"]
    lines = ["# Drafted by `jobkit init --from`, which goes by the names of the script's flags.", "run: >-"]
    lines += [f"  {' '.join(words[:2])}", *(f"  {word}" for word in words[2:])]
    outputs = outline.outputs()
    lines += _saving(outline, outputs)
    parallel = (literal(argument(call, 1, "use_parallel")) for _, call in project.calls("context_init"))
    if project.uses("mindspore.communication") or any(value is not False for value in parallel):
        lines.append("launch: mindspore")
    lines.append("resources: {nodes: 1, devices: 1}")
    texts = [*outputs, *(text for _, _, text in project.texts())]
    if any(re.match(r"/(cache|tmp)(/|$)", text) for text in texts):
        lines.append("sandbox: true  # the script uses /cache or /tmp")
    if any("from" not in item for item in outline.inputs.values()):
        lines.append("# Where an input has no source, add `from: SOURCE`, or pass --input NAME=SOURCE.")
    lines += _section("inputs", outline.inputs)
    if buckets := outline.fixed_buckets():
        lines += ["# The script names these buckets. To run without them:", "# url_map:"]
        lines += [f"#   {bucket}: ./{bucket.split('/')[2]}" for bucket in buckets]
    if not project.uses("jobkit"):
        lines += _METRICS_SKELETON
    return "\n".join([*lines, *_packages(outline), *_params(outline)]) + "\n"


def _saving(outline: _Outline, outputs: list[str]) -> list[str]:
    """Write how checkpoints are stored and resumed, or a skeleton for what the script did not show."""
    lines = _section("on_resume", " ".join(outline.on_resume)) + _section("outputs", outputs)
    # Hydra's own folder holds the checkpoints only if the script asks for it.
    wired = " ".join(word for word in outline.words + outline.on_resume if not word.startswith("hydra."))
    if not (outputs or "${{output" in wired or outline.project.uses(*_KNOW_THE_OUTPUT)):
        message = "It is not clear where the script saves. Give it ${{output}}, or fill in 'outputs'."
        lines += [outline.warn("no-output", message), "# outputs: [FOLDER]"]
    if not (outline.on_resume or "${{resume}}" in wired or outline.project.uses("jobkit")):
        message = "No flag to resume was found. Add it to 'on_resume', unless the script finds its last save."
        lines += [outline.warn("no-resume", message), "# on_resume: FLAG=${{resume}}"]
    return lines


def _packages(outline: _Outline) -> list[str]:
    """Ship what requirements.txt lists, except a framework, since the image has the build for its devices."""
    beside = posixpath.join(posixpath.dirname(outline.project.script), "requirements.txt")
    found = [name for name in (beside, "requirements.txt") if (outline.project.folder / name).is_file()][:1]
    try:
        listed = read_packages(found, outline.project.folder).requirements
    except UsageError as error:
        return [outline.warn("unread", f"No packages are shipped. {error}", found[0]), "# packages: [NAME]"]
    others = [str(item) for item in listed if not _FRAMEWORK.fullmatch(item.name)]
    return _section("packages", found if len(others) == len(listed) else others)


def _params(outline: _Outline) -> list[str]:
    project, style = outline.project, {}
    skeleton = "# Not all of the script's settings were read. Pass any with --set NAME=VALUE, or in 'params'."
    if outline.is_hydra:
        return ["param_style: hydra", skeleton]
    if any(flag.action in _SWITCHES for flag in outline.params):
        style["booleans"] = "flag"
    if first := next(filter(_is_list, outline.params), None):
        style["lists"] = "repeat" if first.action == "append" else "space"
    # With several parsers, exclusive flags or a configuration, a passed default could be refused or win.
    parsers = ("ArgumentParser", "add_subparsers", "add_mutually_exclusive_group", "set_defaults")
    passed = filter(_can_pass_default, outline.params) if len([*project.calls(*parsers)]) == 1 else []
    lines = _section("param_style", style)
    lines += _section("params", {flag.name: flag.default for flag in passed}, flow=False)
    # `declare` refuses other names, so it must know them all.
    if project.makes_flags() or any(project.calls("HfArgumentParser", "TrlParser")) or not project.flags:
        return [*lines, skeleton]
    return lines + _section("declare", {flag.name: _declaration(flag, style) for flag in outline.params})


def _can_pass_default(flag: Flag) -> bool:
    """Say whether a default can go in the job file: it is no secret, and the script reads it back unchanged."""
    kinds = {"int": (int,), "float": (int, float), "str": (str,), "": (str,)}.get(flag.type, ())
    text = str(flag.default)
    is_plain = text.lower() not in ("", "true", "false") and "${{" not in text and not _has_separator(text)
    is_private = re.search(r"key|token|secret|passw|^[as]k$", flag.dest)
    is_allowed = not flag.choices or flag.default in flag.choices
    is_single = not flag.action and flag.nargs is None
    return type(flag.default) in kinds and is_plain and is_single and is_allowed and not is_private


def _declaration(flag: Flag, style: dict[str, str]) -> dict[str, Any]:
    kind = flag.type if flag.type in ("int", "float") else "str"
    kind = "bool" if flag.action in _SWITCHES else f"list[{kind}]" if _is_list(flag) else kind
    text = flag.help.replace("%(default)s", str(flag.default)).replace("%%", "%")
    if kind == "str" and isinstance(flag.default, bool) and "booleans" in style and flag.type != "bool":
        text += " (write 1 or 0, since true would be passed as a bare flag)"
    choices = list(flag.choices) if not _is_list(flag) and flag.type in ("", "str", "int") else []
    return {key: value for key, value in {"type": kind, "choices": choices, "help": text}.items() if value}


def _is_list(flag: Flag) -> bool:
    return flag.action == "append" or flag.nargs not in (None, "?")


def _section(key: str, value: Any, flow: bool | None = None) -> list[str]:
    style: dict[str, Any] = {"default_flow_style": False if isinstance(value, str) else flow, "width": 10_000}
    return [yaml.safe_dump({key: value}, sort_keys=False, allow_unicode=True, **style)[:-1]] if value else []
