"""The commands that set this machine up: login, doctor, flavors, engines and completion."""

from __future__ import annotations

import sys
from dataclasses import asdict
from pathlib import Path
from typing import TYPE_CHECKING, Any

import click

from jobkit import system
from jobkit.cli import options
from jobkit.cli.output import exit_unless, print_json, print_table, say, warn
from jobkit.errors import UsageError

if TYPE_CHECKING:
    from jobkit.storage.keys import Keys

_COLOURS = {"ok": "green", "warning": "yellow", "failed": "red", "skipped": None}


@click.command("login")
@click.argument("file", required=False, type=click.Path(dir_okay=False, path_type=Path))
@click.option(
    "--link", is_flag=True, help="Read FILE at each use instead of copying it: for keys that are renewed."
)
@click.option(
    "--region", metavar="NAME", envvar="HUAWEICLOUD_SDK_REGION", show_envvar=True, help="Such as cn-north-4."
)
@click.option(
    "--bucket", metavar="URL", envvar="JOBKIT_BUCKET", show_envvar=True, help="Where runs are stored."
)
@click.option(
    "--project-id",
    metavar="ID",
    envvar="HUAWEICLOUD_SDK_PROJECT_ID",
    show_envvar=True,
    help="Default: looked up.",
)
@click.option(
    "--endpoint",
    metavar="URL",
    envvar="MODELARTS_ENDPOINT",
    show_envvar=True,
    help="A private install's API.",
)
@click.option(
    "--obs-endpoint", metavar="URL", envvar="S3_ENDPOINT", show_envvar=True, help="A private install's OBS."
)
@click.option(
    "--backend", metavar="NAME", help="Where jobs run unless `submit` names another. Default: unchanged."
)
@click.option("--ca-file", metavar="FILE", help="A private install's CA.")
@click.option("--workspace", metavar="ID", help="The workspace for jobs.")
@click.option("--pool", metavar="ID", help="A dedicated pool for jobs.")
@click.option("--flavor", metavar="ID", help="The flavor for jobs that set none.")
@click.option("--image", metavar="ORG/NAME:TAG", help="The image for jobs that set none.")
@click.option("--engine", metavar="ID", help="A preset engine for jobs that set no image.")
@options.profile
@options.as_json
def log_in(file: Path | None, link: bool, profile: str | None, as_json: bool, **given: str | None) -> None:
    """Save ModelArts keys and settings in a private profile.

    The keys come from FILE (the console's credentials.csv), else from HUAWEICLOUD_SDK_AK and
    HUAWEICLOUD_SDK_SK, else from a prompt. Run it again with a flag to change just that. Nothing is contacted.

    Jobs go to ModelArts, which costs money, only with --backend modelarts: here, or on `submit`.
    """
    from jobkit.client.config import login
    from jobkit.client.config.destination import choose_backend
    from jobkit.client.config.folders import default_bucket
    from jobkit.client.config.profiles import DEFAULT, profile_name, profile_path
    from jobkit.storage.keys import read_keys
    from jobkit.storage.settings import keys_in_variables

    if link and not file:
        raise click.UsageError("--link needs a file of keys, as in: jobkit login --link credentials.csv")
    name = profile_name(profile)
    saved = login.saved_values(name)
    storage = saved.get("storage") if isinstance(saved.get("storage"), dict) else None
    has_keys = bool(storage and (storage.get("secret_key") or storage.get("credentials_file")))
    keys = read_keys(str(file)) if file else keys_in_variables("obs")
    source = click.get_current_context().get_parameter_source
    has_flags = any(source(option) == click.core.ParameterSource.COMMANDLINE for option in given)
    if keys is None and not (has_keys and has_flags):
        keys = _ask_for_keys()
    if sys.stdin.isatty():
        _ask_for_the_rest(given, saved, storage or {})
    new = login.save_login(name, "modelarts", file.absolute() if file and link else keys, given)
    path, backend = profile_path(name), choose_backend(None, new)
    if keys and keys.session_token and not link:
        warn("These keys are temporary. With --link, a renewed file is picked up by itself.")
    if as_json:
        print_json({"profile": name, "path": str(path), "backend": backend})
    else:
        click.echo(f"Saved {path}")
    if new.bucket and new.bucket != saved.get("bucket"):
        earlier = system.quote(system.slashed(str(saved.get("bucket") or default_bucket())))
        say(f"Runs are now stored in {new.bucket}, even with --backend local, and `jobkit list` looks there.")
        say(f"For your earlier runs, or to keep a new one where those are, add: --bucket {earlier}")
    _say_what_follows(backend, "" if name == DEFAULT else f" --profile {name}")


def _say_what_follows(backend: str, profile_flag: str) -> None:
    if backend == "modelarts":
        say(
            f"`jobkit submit{profile_flag}` starts a paid job on ModelArts. To run one here, add --backend local."
        )
        say(f"Check it with: jobkit doctor{profile_flag}")
        return
    say(
        f"`jobkit submit{profile_flag}` runs on {'this machine' if backend == 'local' else backend}. "
        "For ModelArts, add --backend modelarts, or make that the default: "
        f"jobkit login --backend modelarts{profile_flag}"
    )
    say(f"Check it with: jobkit doctor --backend modelarts{profile_flag}")


def _ask_for_keys() -> Keys:
    from jobkit.storage.keys import Keys

    if not sys.stdin.isatty():
        raise UsageError(
            "No keys were given, and there is no terminal to ask on. Run `jobkit login credentials.csv`, "
            "or set HUAWEICLOUD_SDK_AK and HUAWEICLOUD_SDK_SK."
        )
    access_key = click.prompt("Access key id (not shown)", hide_input=True, err=True)
    secret_key = click.prompt("Secret access key (not shown)", hide_input=True, err=True)
    return Keys(access_key.strip(), secret_key.strip())


def _ask_for_the_rest(given: dict[str, str | None], saved: dict[str, Any], storage: dict[str, Any]) -> None:
    if not (given["region"] or given["endpoint"] or storage.get("region") or storage.get("endpoint")):
        given["region"] = click.prompt("Region, such as cn-north-4", err=True)
    if not (given["bucket"] or saved.get("bucket")):
        given["bucket"] = click.prompt(
            "Bucket for runs, as obs://BUCKET/FOLDER", "", show_default=False, err=True
        )


@click.command("doctor")
@click.argument("job", required=False)
@click.option("--live", is_flag=True, help="Then run a short real job that tests how the platform behaves.")
@click.option("--yes", is_flag=True, help="With --live, do not ask before starting a job that costs money.")
@options.overrides
@options.backend()
@options.location
@options.as_json
def doctor(
    job: str | None,
    live: bool,
    yes: bool,
    backend: str | None,
    bucket: str | None,
    profile: str | None,
    as_json: bool,
    **flags: Any,
) -> None:
    """Check keys, clock, bucket and backend.

    It writes, reads and deletes one small object. On ModelArts it also checks the region, the flavor and the
    image: those of JOB if one is given, else the profile's. Only --live starts a job.
    Exit 1 if a check fails, or an assumption is broken.
    """
    from jobkit.cli import live_doctor
    from jobkit.client.config.session import Session
    from jobkit.client.doctor import examine
    from jobkit.client.submit.submission import JobFlags, order_job

    if not (job or live) and any(flags.values()):
        raise click.UsageError("--set, --input, --nodes and --devices change a job, so name the job too.")
    session = Session(bucket, profile, say)
    loaded = order_job(session, job, JobFlags(**flags)).job if job else None
    findings = []
    for finding in examine(session, backend, loaded):
        findings.append(finding)
        if not as_json:
            verdict = click.style(f"{finding.verdict:8}", fg=_COLOURS[finding.verdict])
            click.echo(f"{verdict} {finding.check:10} " + finding.detail.replace("\n", "\n" + " " * 18))
    healthy = all(finding.verdict != "failed" for finding in findings)
    outcome = {}
    if live and healthy:
        outcome = live_doctor.probe_platform(session, loaded, JobFlags(backend=backend, **flags), yes)
        healthy = live_doctor.has_held(outcome)
    if as_json:
        print_json({"ok": healthy, "checks": [asdict(finding) for finding in findings], **outcome})
    elif outcome:
        live_doctor.show_outcome(session, outcome)
    exit_unless(healthy)


@click.command("flavors")
@click.option(
    "--type",
    "kind",
    type=click.Choice(["cpu", "gpu", "ascend"], case_sensitive=False),
    help="Only this type.",
)
@options.profile
@options.as_json
def flavors(kind: str | None, profile: str | None, as_json: bool) -> None:
    """List ModelArts' machine types, for resources.flavor."""
    from jobkit.client.config.session import Session

    session = Session(profile=profile)
    offered = session.backend("modelarts").flavors(session.profile.options.get("modelarts", {}))
    flavors = [flavor for flavor in offered if kind in (None, flavor.type.lower())]
    if as_json:
        print_json([asdict(flavor) for flavor in flavors])
        return
    rows = (
        [
            f.id,
            f.type,
            f.devices and f"{f.devices} x {f.device}",
            f.architecture,
            f.cores,
            f.memory,
            f.max_nodes,
        ]
        for f in flavors
    )
    header = ["flavor", "type", "devices", "architecture", "cores", "memory", "max nodes"]
    print_table(header, ([str(cell or "-") for cell in row] for row in rows))
    say(
        "In a dedicated pool, use modelarts.pool.visual.xlarge, .2xlarge, .4xlarge or .8xlarge for 1 to 8 devices."
    )


@click.command("engines")
@options.profile
@options.as_json
def engines(profile: str | None, as_json: bool) -> None:
    """List ModelArts' preset images, for options.modelarts.engine."""
    from jobkit.client.config.session import Session

    session = Session(profile=profile)
    engines = session.backend("modelarts").engines(session.profile.options.get("modelarts", {}))
    if as_json:
        print_json([asdict(engine) for engine in engines])
    else:
        print_table(["engine", "name", "version"], ([one.id, one.name, one.version] for one in engines))


@click.command("completion")
@click.argument("shell", type=click.Choice(["bash", "zsh", "fish"]))
@click.pass_context
def completion(ctx: click.Context, shell: str) -> None:
    """Print the script that completes commands, templates and runs.

    Add to your shell's start-up file: eval "$(jobkit completion bash)"
    """
    from click.shell_completion import get_completion_class

    completion = get_completion_class(shell)
    assert completion
    click.echo(completion(ctx.find_root().command, {}, "jobkit", "_JOBKIT_COMPLETE").source())
