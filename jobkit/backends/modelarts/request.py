"""Builds the body of a create request from a run, and checks it against the documented limits. It is pure."""

from __future__ import annotations

import json
import math
import posixpath
import re
import shlex
from collections.abc import Iterator, Mapping
from typing import Any

from jobkit.agent.modelarts.launch import (
    CARRIED_FOLDER,
    HISTORY_CHANNEL,
    KEY_VARIABLE,
    OUTPUT_CHANNEL,
    Channel,
)
from jobkit.backends.base import Request, merge_native, submission_name, without_blanks
from jobkit.errors import UsageError
from jobkit.model.run import Run, RunPaths
from jobkit.runstore.checkpoints import split_run_url
from jobkit.storage.location import parse

NAME = "modelarts"
_JOB_RESTARTS = "fault-tolerance/job-retry-num"
_MOST_RESTARTS = 128
_SAFE_RESTARTS = 3  # the most that older installs take
_LONGEST_AUTO_STOP = 72  # hours, in the console

_IMAGE = re.compile(
    r"([\w.-]+(:\d+)?/)?[a-z0-9][a-z0-9._-]*(/[a-z0-9][a-z0-9._-]*)+(:\w[\w.-]{0,127})?", re.ASCII
)
_LARGEST_BODY = 12_000_000
_MOST_VARIABLES = 100
_MOST_NFS_MOUNTS = 8
_RESERVED_MOUNTS = ("/", "/cache", "/home/ma-user/modelarts")
_RESERVED_CODE = re.compile(r"/home/ma-user(/(modelarts|modelarts-dev|infer)(/.*)?)?")


def render(run: Run) -> Request:
    """Return the body of the run's create request."""
    job, options = run.job, options_of(run)
    resource = {
        "flavor_id": flavor_of(run),
        "node_count": job.resources.nodes,
        "pool_id": options.get("pool"),
    }
    hours, log_export = _auto_stop_hours(run), options.get("log_export")
    body = {
        "kind": "job",
        "metadata": {
            "name": submission_name(run),
            "description": f"jobkit run {run.id}",
            "workspace_id": options.get("workspace") or "0",
            "annotations": _fault_tolerance(run),
        },
        "algorithm": {
            **_start_fields(run),
            "environments": _variables(run),
            "inputs": [channel_entry(channel) for channel in input_channels(run)],
            "outputs": [channel_entry(Channel(OUTPUT_CHANNEL, _output_folder(run)))]
            if "channels" in routes(run)
            else None,
        },
        "spec": {
            "resource": resource,
            "volumes": [_volume(mount) for mount in options.get("mounts") or []],
            "log_export_path": {"obs_url": _obs_folder(log_export)} if log_export else None,
            "auto_stop": {"time_unit": "HOURS", "duration": hours} if hours else None,
            "schedule_policy": {name: options.get(name) for name in ("priority", "preemptible")},
        },
    }
    return _with_native(without_blanks(body), job.native.get(NAME, {}))


def options_of(run: Run) -> dict[str, Any]:
    """Return the run's `options.modelarts`."""
    return run.job.options.get(NAME, {})


def flavor_of(run: Run) -> str | None:
    """Return the job's own flavor, or else the options' default."""
    return run.job.resources.flavor or options_of(run).get("flavor")


def engine_of(run: Run) -> dict[str, Any]:
    """Return the request's `engine`. The job's own image wins, so a profile's engine is only a default."""
    options = options_of(run)
    engine, version = options.get("engine"), options.get("engine_version")
    named = {"engine_name": engine, "engine_version": version}
    image = run.job.image or options.get("image")
    if options.get("install_moxing"):
        return {**named, "image_url": image, "install_sys_packages": True}
    if engine and not run.job.image:
        return named if version else {"engine_id": engine}
    return {"image_url": image}


def uses_boot_file(run: Run) -> bool:
    """Whether an engine's launcher starts the boot file. A custom image gets a command instead."""
    return engine_of(run).keys() != {"image_url"}


def routes(run: Run) -> list[str]:
    """Return the ways to the bucket that a node tries, in order.

    Channels must be declared before anyone has seen the image. The platform's own images have moxing, so they
    are spared a download that it would do better.
    """
    chosen = options_of(run).get("storage") or "auto"
    if chosen not in ("auto", "either"):
        return [chosen]
    return ["moxing"] if chosen == "auto" and uses_boot_file(run) else ["moxing", "channels"]


def url_inputs(run: Run) -> list[str]:
    """Return the names of the inputs that the script itself is to read from the bucket."""
    return [name for name, item in run.job.inputs.items() if item.mode == "url"]


def has_secrets(run: Run) -> bool:
    """Whether anything secret must reach the nodes."""
    return bool(run.job.secrets) or "keys" in routes(run)


def is_sealed(run: Run) -> bool:
    """Whether the nodes get a file of secrets. They can do without one that holds only their own key."""
    return has_secrets(run) or run.job.resources.nodes > 1


def launch_folder(run: Run) -> str:
    """Return the folder in the bucket that ModelArts downloads into each pod."""
    return f"{run.url}/launch-{run.submission.number}"


def input_channels(run: Run) -> list[Channel]:
    """Return what the platform is to download, as far as can be told without asking the bucket."""
    if "channels" not in routes(run):
        return []
    copied = [item for item in run.job.inputs.values() if item.mode == "copy"]
    urls = dict.fromkeys(
        checkpoints_url(run, item.source) if item.is_from_run else item.source for item in copied
    )
    data = [Channel(f"jobkit_input_{number}", url) for number, url in enumerate(urls, 1)]
    return [Channel(HISTORY_CHANNEL, f"{run.url}/{CARRIED_FOLDER}/"), *data]


def checkpoints_url(run: Run, source: str) -> str:
    """Return the checkpoints folder of the run that a run:// source names."""
    return RunPaths.in_bucket(run.paths.bucket, split_run_url(source)[0]).checkpoints + "/"


def channel_entry(channel: Channel) -> dict[str, Any]:
    """Return a channel as an item of the request's `inputs` or `outputs`."""
    # As a variable, because how a parameter is quoted into the command is not documented.
    return {
        "name": channel.name,
        "access_method": "env",
        "remote": {"obs": {"obs_url": _obs_path(channel.url)}},
    }


def _output_folder(run: Run) -> str:
    return f"{run.paths.bucket}/runs/" if run.trials else f"{run.url}/"


def _obs_path(url: str) -> str:
    if not url.startswith(("obs://", "s3://")):
        return url
    location = parse(url)
    return f"/{location.bucket}/{location.key}"


def _obs_folder(url: str) -> str:
    return _obs_path(url).rstrip("/") + "/"


def _with_native(own: Request, native: Mapping[str, Any]) -> Request:
    merged = merge_native(own, native)
    for section in ("metadata", "algorithm"):
        if not isinstance(merged.get(section), dict):
            raise UsageError(f"native.modelarts.{section} must be a section, to merge into jobkit's own.")
    # Under another name, an older job would be taken for this one; in another workspace, it would be sent twice.
    for field, instead in (("name", "'name'"), ("workspace_id", "options.modelarts.workspace")):
        if merged["metadata"].get(field) != own["metadata"][field]:
            raise UsageError(
                f"native.modelarts may not change metadata.{field}, by which jobkit finds the job. Set {instead}."
            )
    for kind in ("inputs", "outputs"):  # the agent needs its own channels, whatever others are added
        ours, theirs = own["algorithm"].get(kind), merged["algorithm"].get(kind) or []
        if not (isinstance(theirs, list) and all(isinstance(entry, dict) for entry in theirs)):
            raise UsageError(f"native.modelarts.algorithm.{kind} must be a list of channels.")
        if ours:
            named = [entry.get("name") for entry in theirs]
            merged["algorithm"][kind] = [*(entry for entry in ours if entry["name"] not in named), *theirs]
    return merged


def _start_fields(run: Run) -> dict[str, Any]:
    folder = launch_folder(run)
    start = {"code_dir": _obs_folder(folder), "engine": engine_of(run)}
    if uses_boot_file(run):
        return {**start, "boot_file": _obs_path(f"{folder}/boot.py")}
    python = shlex.quote(options_of(run).get("python") or "python")
    return {**start, "command": f"{python} ${{MA_JOB_DIR}}/{folder.rpartition('/')[2]}/boot.py"}


def _variables(run: Run) -> dict[str, str | None]:
    """Return what the container itself must be told. The job's `env` reaches the ranks through the bucket."""
    return {
        KEY_VARIABLE: "(made at submission)" if is_sealed(run) else None,
        "MA_HANG_DETECT_TIME": run.job.env.get("MA_HANG_DETECT_TIME"),
    }


def _fault_tolerance(run: Run) -> dict[str, str]:
    """Let the platform start the agent again as often as it will.

    The agent counts attempts in the bucket, and progress restores its budget, so no lower number is safe.
    Hangs are left to the agent too: the platform would end a long compilation after half an hour.
    """
    restart = run.job.restart
    times = options_of(run).get("platform_restarts")
    if times is None:
        times = _MOST_RESTARTS if restart.times and restart.after else 0
    if not times:
        return {}
    # Through channels, only a restart of all pods takes up the trials whose files a lost pod had not uploaded.
    together = run.trials and run.job.resources.nodes > 1 and "channels" in routes(run)
    return {
        _JOB_RESTARTS: str(times),
        **({} if together else {"fault-tolerance/pod-retry-num": str(min(times, _SAFE_RESTARTS))}),
        "fault-tolerance/job-unconditional-retry": "true",
    }


def restarts_in(request: Request) -> str:
    """Return how many restarts a request allows the platform."""
    return str(request["metadata"].get("annotations", {}).get(_JOB_RESTARTS, 0))


def with_fewer_restarts(request: Request, run: Run) -> Request | None:
    """Return the request as an older install takes it, or None if the number is not jobkit's to choose."""
    native = run.job.native.get(NAME, {}).get("metadata", {}).get("annotations") or {}
    is_stated = options_of(run).get("platform_restarts") is not None or _JOB_RESTARTS in native
    if is_stated or restarts_in(request) != str(_MOST_RESTARTS):
        return None
    return merge_native(request, {"metadata": {"annotations": {_JOB_RESTARTS: str(_SAFE_RESTARTS)}}})


def _auto_stop_hours(run: Run) -> int | None:
    """Choose when the platform stops the job. The agent enforces max_time, so this matters only if it hangs."""
    job, stated = run.job, options_of(run).get("auto_stop_hours")
    if stated or not job.resources.max_time:
        return stated
    hours = math.ceil(job.resources.max_time * (job.restart.times + 1) / 3600) + 1
    return hours if hours <= _LONGEST_AUTO_STOP else None


def _volume(mount: Mapping[str, Any]) -> dict[str, Any]:
    source, target = mount["from"], mount["to"]
    if not source.startswith(("obs://", "s3://")):
        return {
            "nfs": {
                "nfs_server_path": source,
                "local_path": target,
                "read_only": bool(mount.get("read_only")),
            }
        }
    if mount.get("read_only"):
        raise UsageError(f"ModelArts cannot mount {source} read-only: only NFS mounts take read_only.")
    kind = "pfs" if mount.get("parallel") else "obs"
    return {kind: {f"{kind}_path": _obs_folder(source), "local_path": target}}


def check_limits(body: Mapping[str, Any]) -> None:
    """Raise UsageError for all that ModelArts would refuse in a request. The SDK checks nothing."""
    try:
        found = [
            *_metadata_problems(body.get("metadata", {})),
            *_algorithm_problems(body.get("algorithm", {})),
            *_variable_problems(body.get("algorithm", {}).get("environments", {})),
            *_spec_problems(body.get("spec", {})),
        ]
    except (AttributeError, TypeError, KeyError) as error:
        found = [f"'native.modelarts' gives a field of the request the wrong form ({error})."]
    if len(json.dumps(body)) > _LARGEST_BODY:
        found.append("The request is over 12 MB: shorten 'native.modelarts'.")
    if found:
        raise UsageError("\n  ".join(["ModelArts would refuse this job:", *found]))


def image_problem(image: str) -> str:
    """Say what is wrong with an image's name, or return an empty string."""
    if _IMAGE.fullmatch(image):
        return ""
    return f"'{image}' is not an SWR image. Write ORG/NAME:TAG, in lower case."


def _metadata_problems(metadata: Mapping[str, Any]) -> Iterator[str]:
    if not re.fullmatch(r"[A-Za-z0-9_-]{1,64}", metadata.get("name", "")):
        yield "metadata.name must be 1 to 64 letters, digits, _ and -."
    if len(metadata.get("description", "")) > 256:
        yield "metadata.description is over 256 characters."
    for name, value in metadata.get("annotations", {}).items():
        if not isinstance(value, str):
            yield f"The annotation '{name}' must be text: put its value in quotes."


def _algorithm_problems(algorithm: Mapping[str, Any]) -> Iterator[str]:
    engine = algorithm.get("engine", {})
    image = engine.get("image_url")
    if not engine:
        yield "It names no image. Set 'image' (ORG/NAME:TAG in SWR), or options.modelarts.engine (`jobkit engines`)."
    if image and image_problem(image):
        yield image_problem(image)
    if engine.get("install_sys_packages") and not (
        image and engine.get("engine_name") and engine.get("engine_version")
    ):
        yield "options.modelarts.install_moxing needs an image, and the options engine and engine_version."
    boot_file = algorithm.get("boot_file")
    if boot_file and not (
        boot_file.endswith(".py") and boot_file.startswith(algorithm.get("code_dir", "\0"))
    ):
        yield "algorithm.boot_file must be a .py file inside algorithm.code_dir."
    if "\n" in algorithm.get("command", ""):
        yield "algorithm.command must be one line."
    if "local_code_dir" in algorithm:
        folder = posixpath.normpath(algorithm["local_code_dir"])
        if not folder.startswith("/home/") or _RESERVED_CODE.fullmatch(folder):
            yield "algorithm.local_code_dir must be under /home, and outside the platform's own folders."
    for parameter in algorithm.get("parameters", []):
        if not isinstance(parameter.get("value", ""), str):
            yield f"The value of algorithm.parameters '{parameter.get('name')}' must be text: put it in quotes."


def _variable_problems(variables: Mapping[str, Any]) -> Iterator[str]:
    if len(variables) > _MOST_VARIABLES:
        yield f"algorithm.environments has over {_MOST_VARIABLES} variables. The job's own 'env' has no limit."
    for name, value in variables.items():
        if not re.fullmatch(r"[A-Za-z_][A-Za-z0-9_]{0,8191}", name):
            yield f"'{name[:60]}' in algorithm.environments is not the name of a variable."
        elif not isinstance(value, str) or len(value) > 4096:
            yield f"{name} in algorithm.environments must be text of up to 4,096 characters. Put it under 'env'."


def _spec_problems(spec: Mapping[str, Any]) -> Iterator[str]:
    resource = spec.get("resource", {})
    dedicated = bool(resource.get("pool_id") or resource.get("pool_group_id"))
    flavor = resource.get("flavor_id")
    if not (flavor or dedicated):
        yield "It names no flavor. Set resources.flavor (`jobkit flavors`), or options.modelarts.pool."
    if flavor and flavor.startswith("modelarts.pool.") and not dedicated:
        yield f"{flavor} is a flavor of dedicated pools. Set options.modelarts.pool, or see `jobkit flavors`."
    priority = spec.get("schedule_policy", {}).get("priority")
    if priority is not None and not (dedicated and priority in (1, 2, 3)):
        yield "A priority is 1, 2 or 3, and needs a dedicated pool (options.modelarts.pool)."
    duration = spec.get("auto_stop", {}).get("duration", 1)
    if not isinstance(duration, int) or duration < 1:
        yield "spec.auto_stop.duration must be a whole number of hours, from 1."
    log_export = spec.get("log_export_path", {}).get("obs_url", "/bucket/")
    if not re.match(r"(obs:/)?/[^/]+/", log_export):
        yield "options.modelarts.log_export must be an obs:// folder."
    yield from _volume_problems(spec.get("volumes", []), dedicated)


def _volume_problems(volumes: list[Mapping[str, Any]], dedicated: bool) -> Iterator[str]:
    shares = [volume["nfs"] for volume in volumes if "nfs" in volume]
    if shares and not dedicated:
        yield "NFS mounts need a dedicated pool (options.modelarts.pool)."
    if len(shares) > _MOST_NFS_MOUNTS:
        yield f"It has over {_MOST_NFS_MOUNTS} NFS mounts."
    for share in shares:
        if not re.fullmatch(r"[\w.-]+:/(?!/).*", share["nfs_server_path"]):
            yield f"The mount '{share['nfs_server_path']}' is neither SERVER:/PATH nor an obs:// folder."
    targets = [posixpath.normpath(mount["local_path"]) for volume in volumes for mount in volume.values()]
    for target in dict.fromkeys(targets):
        if not target.startswith("/") or target in _RESERVED_MOUNTS:
            yield f"Nothing can be mounted at '{target}'. Choose an absolute path such as /mnt/data."
        elif targets.count(target) > 1:
            yield f"Two mounts share the path {target}. Give each its own."
