"""Takes a job file, or a recorded job, and the flags through every step to a resolved job."""

from __future__ import annotations

import dataclasses
import os
import re
from collections.abc import Mapping, Sequence
from pathlib import Path

from jobkit.client.config.folders import entrypoints_dir, slashed_pattern, templates_dir
from jobkit.client.config.validation import backend_options, require_backend
from jobkit.client.config.yaml_tree import Origin, Text, Tree
from jobkit.client.jobfile.checks import check_references, refuse_secrets
from jobkit.client.jobfile.flags import flag_layers
from jobkit.client.jobfile.launch import require_readable_script, with_launchers
from jobkit.client.jobfile.layers import (
    Draft,
    Layer,
    describe_missing,
    find_job,
    find_template,
    merged,
    read_layers,
)
from jobkit.client.jobfile.node_paths import with_node_paths
from jobkit.client.jobfile.params import over_preset, resolve_params, resolve_style
from jobkit.client.jobfile.platform_variables import with_platform_variables
from jobkit.client.jobfile.run_line import (
    START_KEYS,
    check_start_args_arrive,
    resolve_words,
    script_index,
    with_checked_script,
)
from jobkit.client.jobfile.shell_scripts import ScriptReader, read_script
from jobkit.client.jobfile.sources import resolve_code, resolve_inputs, resolve_outputs, resolve_url_map
from jobkit.client.jobfile.spec import JobSpec
from jobkit.errors import UsageError
from jobkit.model import resolved_job
from jobkit.model.command import placeholders
from jobkit.model.resolved_job import Input, ResolvedJob, Written, default_goal

_RECORDED = "the recorded job"


@dataclasses.dataclass(frozen=True)
class LoadedJob:
    """A resolved job, the folder to ship with it, and what the user should be told about it."""

    job: ResolvedJob
    code: Path | None
    warnings: list[str]


def load_job(
    job: str,
    *,
    sets: Sequence[str] = (),
    inputs: Sequence[str] = (),
    nodes: int | None = None,
    devices: int | None = None,
) -> LoadedJob:
    """Load a job file, a folder's job.yaml or a template, with the flags of `jobkit submit` applied."""
    path = _find(job)
    files = read_layers(path)
    flags = flag_layers(merged(files), sets, inputs, nodes, devices)
    draft = Draft([*files, *flags])
    if os.path.isfile(os.path.join(job, "job.yaml")) and not path.parent.samefile(job):
        draft.warnings.append(
            f"'{job}' is the built-in template. For the folder of that name, write ./{job}."
        )
    # A base's name is not inherited: runs of different files should be told apart.
    own_name = draft.spec.name if "name" in merged([files[-1], *flags]) else None
    resolved = _resolve(draft, own_name or _default_name(path))
    code = resolve_code(draft)
    resolved = dataclasses.replace(resolved, run=with_checked_script(resolved.run, code, draft))
    resolved = with_node_paths(resolved, code, draft)
    check_start_args_arrive(resolved, code, draft)
    reader = ScriptReader(lambda script: read_script(code, script) if code else None, {})
    resolved = with_launchers(resolved, reader, draft)
    _warn_of_inherited_watch(draft, code)
    return LoadedJob(resolved, code, draft.warnings)


def override_job(
    job: ResolvedJob,
    *,
    sets: Sequence[str] = (),
    inputs: Sequence[str] = (),
    nodes: int | None = None,
    devices: int | None = None,
    code: Path | None = None,
) -> ResolvedJob:
    """Apply flags to a recorded job. Its code stays as it was, unless `code` is a folder to check it against."""
    recorded = _as_layers(job)
    draft = Draft([*recorded, *flag_layers(merged(recorded), sets, inputs, nodes, devices)])
    if "code" in draft.tree:
        raise draft.at("code").error(
            "the run has its recorded code. Submit anew, or use `jobkit resume --code`."
        )
    resolved = with_node_paths(_resolve(draft, draft.spec.name or job.name), code, draft)
    check_start_args_arrive(resolved, code, draft)
    if code:
        resolved = dataclasses.replace(resolved, run=with_checked_script(resolved.run, code, draft))
        reader = ScriptReader(lambda script: read_script(code, script), {})
    else:
        reader = ScriptReader(lambda script: None, (job.written or Written()).scripts)
    resolved = with_launchers(resolved, reader, draft)
    require_readable_script(resolved, draft)
    return _with_stored_inputs(resolved, job, draft)


def load_template(name: str) -> JobSpec:
    """Return a template as it is written, with its bases merged in."""
    return Draft(read_layers(find_template(name))).spec


def template_code(name: str) -> tuple[Path, Path]:
    """Return a template's code folder, and the script in it that the job starts."""
    draft = Draft(read_layers(find_template(name)))
    code, words = resolve_code(draft), resolve_words(draft, "run")
    index = script_index(words)
    if code is None or index is None:
        raise UsageError(
            f"The template '{name}' has no script to copy. Write `extends: {name}` in a job file."
        )
    return code, code / words[index]


def _find(job: str) -> Path:
    if job.endswith((".py", ".sh")):
        program = "python" if job.endswith(".py") else "bash"
        writer = f" `jobkit init --from {job}` writes one." if program == "python" else ""
        raise UsageError(
            f"{job} is a script. Submit a job.yaml that holds the line `run: {program} {job}`.{writer}"
        )
    path = find_job(job, Path.cwd())
    if path is None:
        message = describe_missing(job, Path.cwd())
        raise UsageError(message[0].upper() + message[1:])
    return path


def _warn_of_inherited_watch(draft: Draft, code: Path | None) -> None:
    """A template's script commits its own checkpoints, and a script that replaces it may not."""
    inherited = draft.at("checkpoints", "watch").folder == templates_dir()
    if inherited and not draft.spec.checkpoints.watch and code != entrypoints_dir():
        draft.warn(
            draft.at("code"),
            "the template turns 'checkpoints.watch' off, so only jobkit.job.commit makes a checkpoint. "
            "Set it to true for a script that does not call that, or to false to confirm.",
        )


def _default_name(path: Path) -> str:
    name = path.parent.name if path.stem.lower() in ("job", "jobkit") else path.stem
    return re.sub(r"[^\w.+-]+", "-", name).strip(".+-")[:64] or "job"


def _resolve(draft: Draft, name: str) -> ResolvedJob:
    spec = draft.spec
    command = {key: resolve_words(draft, key) for key in ("run", *START_KEYS)}
    params = resolve_params(draft)
    refuse_secrets(draft, command, params)
    check_references(draft, command, params)
    for backend in spec.native:
        require_backend(backend, draft.at("native", backend))
    notify = resolved_job.Notify(**dict(spec.notify))
    job = ResolvedJob(
        name=name,
        run=command["run"],
        on_fresh_start=command["on_fresh_start"],
        on_resume=command["on_resume"],
        image=spec.image or None,
        launch=spec.launch,
        resources=resolved_job.Resources(**dict(spec.resources)),
        outputs=resolve_outputs(draft),
        ignore_outputs=[slashed_pattern(pattern) for pattern in spec.ignore_outputs],
        params={key: value for key, (value, _) in params.items()},
        param_style=resolve_style(draft, params),
        env=spec.env,
        secrets=list(dict.fromkeys([*spec.secrets, *notify.secrets])),
        checkpoints=_checkpoints(draft),
        metric_patterns=spec.metrics.patterns,
        restart=resolved_job.Restart(**dict(spec.restart)),
        processes=resolved_job.Processes(**dict(spec.processes)),
        timeouts=resolved_job.Timeouts(**dict(spec.timeouts)),
        notify=notify,
        sandbox=spec.sandbox,
        url_map=resolve_url_map(draft),
        packages=spec.packages,
        options=backend_options(spec.options, draft.tree, draft.file),
        native=spec.native,
    )
    job = with_platform_variables(job, draft)
    inputs = resolve_inputs(draft, job)
    return dataclasses.replace(job, inputs=inputs, written=_as_written(draft, inputs))


def _checkpoints(draft: Draft) -> resolved_job.Checkpoints:
    checkpoints = resolved_job.Checkpoints(**dict(draft.spec.checkpoints))
    checkpoints = dataclasses.replace(checkpoints, patterns=list(map(slashed_pattern, checkpoints.patterns)))
    if checkpoints.best and not checkpoints.goal:
        return dataclasses.replace(checkpoints, goal=default_goal(checkpoints.best))
    return checkpoints


def _as_written(draft: Draft, inputs: Mapping[str, Input]) -> Written:
    """Record what resolving loses, so that a rerun can apply its flags as a submission would."""
    spec, own = draft.spec, over_preset(draft)
    unsettled = {
        name: item.model_dump(by_alias=True, exclude_unset=True) if item else None
        for name, item in spec.inputs.items()
        if name not in inputs or (item and placeholders(item.source or ""))
    }
    return Written(
        declare={
            name: rule.model_dump(exclude_defaults=True, exclude={"help"})
            for name, rule in spec.declare.items()
        },
        presets=spec.presets,
        preset=spec.preset,
        params=spec.params,
        over_preset=[name for name in spec.params if name in own],
        inputs=unsettled,
        folders={
            name: str(draft.at("inputs", name, "from").folder)
            for name in unsettled
            if name not in inputs or "://" not in inputs[name].source
        },
        sources={name: item.source for name, item in inputs.items()},
    )


def _as_layers(job: ResolvedJob) -> list[Layer]:
    """Make the layers that would give this job: one with the presets, and one with what overrides them."""
    written = job.written or Written(params=job.params)
    tree = dataclasses.asdict(dataclasses.replace(job, written=None))
    del tree["written"], tree["launchers"]
    if job.launchers or job.launch == "per-device":
        tree["launch"] = written.launch
    tree["metrics"] = {"patterns": tree.pop("metric_patterns")}
    tree["secrets"] = [name for name in job.secrets if name not in job.notify.secrets]
    tree["inputs"] = _recorded_inputs(job, written)
    tree.update(declare=written.declare, presets=written.presets, params=written.params)
    if job.checkpoints.best and job.checkpoints.goal == default_goal(job.checkpoints.best):
        tree["checkpoints"]["goal"] = None  # so that it follows a new metric
    own = {"preset": written.preset, "params": {name: written.params[name] for name in written.over_preset}}
    return [Layer(Origin(_RECORDED, Path.cwd()), part) for part in (tree, own)]


def _with_stored_inputs(job: ResolvedJob, recorded: ResolvedJob, draft: Draft) -> ResolvedJob:
    """An input that no flag touched is the copy that the old run read, whatever became of the original."""
    inputs = dict(job.inputs)
    for name, source in (recorded.written or Written()).sources.items():
        if name in inputs and inputs[name].source == source and not draft.at("inputs", name, "from").is_flag:
            inputs[name] = dataclasses.replace(inputs[name], source=recorded.inputs[name].source)
    return dataclasses.replace(job, inputs=inputs)


def _recorded_inputs(job: ResolvedJob, written: Written) -> Tree:
    inputs: Tree = {}
    for name, item in job.inputs.items():
        inputs[name] = {key: value for key, value in dataclasses.asdict(item).items() if value is not None}
        inputs[name]["from"] = written.sources.get(name, inputs[name].pop("source"))
    for name, keys in written.inputs.items():
        origin = Origin(_RECORDED, Path(written.folders.get(name) or Path.cwd()))
        inputs[name] = keys and {**keys, "from": keys["from"] and Text(keys["from"], origin)}
    return inputs
