"""The commands that start runs: submit, rerun, resume and sweep."""

from __future__ import annotations

from typing import TYPE_CHECKING, Any

import click

import jobkit
from jobkit.cli import options
from jobkit.cli.follow import follow_or_detach
from jobkit.cli.options import Count
from jobkit.cli.output import print_json, print_table, say
from jobkit.cli.progress import ProgressDisplay
from jobkit.cli.views import describe_size
from jobkit.errors import UsageError
from jobkit.units import count

if TYPE_CHECKING:
    from jobkit.client.config.session import Session
    from jobkit.client.schedule.sweeps import SweepPlan
    from jobkit.client.submit.submission import Order


@click.command("submit")
@options.job_argument
@options.overrides
@options.backend()
@options.after
@options.location
@options.dry_run
@options.detach
@options.as_json
def submit(
    job: str,
    bucket: str | None,
    profile: str | None,
    dry_run: bool,
    detach: bool,
    as_json: bool,
    **flags: Any,
) -> None:
    """Run a job and follow it.

    JOB is a template's name (see `jobkit templates`), a job file, or a folder that holds job.yaml.
    Ctrl-C stops following and never cancels.

    With --after, the run holds no devices while it waits and never starts if the earlier run fails; an
    input may then be run://RUN/latest or run://RUN/best. Repeating such a command picks up its run.
    """
    from jobkit.client.config.session import Session
    from jobkit.client.submit.submission import JobFlags, order_job

    display = ProgressDisplay()
    session = Session(bucket, profile, display.line)
    _carry_out(session, order_job(session, job, JobFlags(**flags)), display, dry_run, detach, as_json)


@click.command("rerun")
@options.run_argument
@options.overrides
@options.backend("the old run's")
@options.after
@options.location
@options.dry_run
@options.detach
@options.as_json
def rerun(
    run: str,
    bucket: str | None,
    profile: str | None,
    dry_run: bool,
    detach: bool,
    as_json: bool,
    **flags: Any,
) -> None:
    """Start a new run from an old one's recorded code and settings.

    It trains from the beginning, and says which inputs have changed since.
    To continue the old run itself, use `jobkit resume`.
    """
    from jobkit.client.config.session import Session
    from jobkit.client.submit.rerun import order_rerun
    from jobkit.client.submit.submission import JobFlags

    display = ProgressDisplay()
    session, old = Session(bucket, profile, display.line).find(run)
    _carry_out(session, order_rerun(session, old, JobFlags(**flags)), display, dry_run, detach, as_json)


def _carry_out(
    session: Session, order: Order, display: ProgressDisplay, dry_run: bool, detach: bool, as_json: bool
) -> None:
    from jobkit.cli.preview import show_preview
    from jobkit.client.schedule import lifecycle

    if dry_run:
        show_preview(lifecycle.preview(session, order), as_json)
        return
    with display:
        run = lifecycle.start(session, order, display.update)
    follow_or_detach(jobkit.RunHandle(session, run), detach, as_json)


@click.command("resume")
@options.run_argument
@click.option(
    "--from", "checkpoint", metavar="CHECKPOINT", help="Go back to this one: best, a name or an id."
)
@click.option(
    "--set",
    "sets",
    multiple=True,
    metavar="KEY=VALUE",
    help="Change a parameter, or a key by its dotted name.",
)
@click.option("--code", metavar="FOLDER", help="Go on with the code that this folder holds now.")
@click.option("--refresh-inputs", is_flag=True, help="Go on with the inputs as they are now.")
@options.location
@options.detach
@options.as_json
def resume(
    run: str,
    checkpoint: str | None,
    sets: tuple[str, ...],
    code: str | None,
    refresh_inputs: bool,
    bucket: str | None,
    profile: str | None,
    detach: bool,
    as_json: bool,
) -> None:
    """Continue a failed or cancelled run from its newest checkpoint.

    The run keeps its id, code, settings and data, and gets a fresh budget of restarts. With --set it goes on
    with other settings, such as a smaller batch, and one that has succeeded can go on for more epochs.
    After mending a bug, give the code folder to --code.
    """
    handle = jobkit.get_run(run, bucket=bucket, profile=profile, on_notice=say)
    handle.resume(checkpoint, set=sets, refresh_inputs=refresh_inputs, code=code)
    follow_or_detach(handle, detach, as_json)


@click.command("sweep")
@options.job_argument
@click.option("--grid", multiple=True, metavar="KEY=A,B,C", help="Try each value. Several grids multiply.")
@click.option(
    "--random",
    multiple=True,
    metavar="KEY=RANGE",
    help="Draw from uniform:LOW:HIGH, log:LOW:HIGH, int:LOW:HIGH or A,B,C.",
)
@click.option("--draws", type=Count(), help="How many random draws.")
@click.option("--seed", default=0, metavar="N", help="The seed of the draws, not of the script. Default: 0.")
@click.option(
    "--max-parallel",
    type=Count(),
    help="Submit this many workers, which share the runs. Default: 1 on the local backend, else a job for each run.",
)
@click.option("--stop-early", is_flag=True, help="Stop the runs that fall behind the others.")
@options.ranking
@click.option("--again", is_flag=True, help="Start a new sweep even if this command has made one before.")
@click.option("--retry", is_flag=True, help="JOB is a sweep's id: resume its failed runs, and no others.")
@click.option("--cancelled", is_flag=True, help="With --retry, resume the cancelled runs too.")
@options.overrides
@options.backend()
@options.after
@options.location
@click.option("--dry-run", is_flag=True, help="Check and list the runs. Write nothing.")
@options.detach
@options.as_json
def sweep(
    job: str,
    grid: tuple[str, ...],
    random: tuple[str, ...],
    draws: int | None,
    seed: int,
    max_parallel: int | None,
    stop_early: bool,
    by: str | None,
    goal: str | None,
    again: bool,
    retry: bool,
    cancelled: bool,
    bucket: str | None,
    profile: str | None,
    dry_run: bool,
    detach: bool,
    as_json: bool,
    **flags: Any,
) -> None:
    """Run a job once for each of many settings, and rank the runs.

    \b
      jobkit sweep resnet-lincls --grid lr=0.1,1,30 --max-parallel 2
      jobkit sweep job.yaml --random lr=log:1e-4:1 --draws 64 --max-parallel 4 --stop-early
      jobkit sweep --retry SWEEP

    KEY is anything that --set takes. A sweep has at most 5,000 runs. Its id works with status, wait, cancel,
    compare and report. Ctrl-C stops following and never cancels; repeating the command picks the sweep up.
    """
    from jobkit.client.config.session import Session
    from jobkit.client.schedule.sweep_points import sweep_points
    from jobkit.client.schedule.sweeps import Judging, plan_sweep, start_sweep
    from jobkit.client.submit.submission import JobFlags
    from jobkit.client.submit.tickets import Reservation

    if retry:
        if any([again, dry_run, grid, random, draws, seed, stop_early, by, goal, *flags.values()]):
            raise UsageError(
                "--retry repeats runs as they were. To change one: jobkit rerun RUN --set KEY=VALUE"
            )
        handle = jobkit.get_sweep(job, bucket=bucket, profile=profile, on_notice=say)
        retried = handle.retry(cancelled, max_parallel)
        say(f"Retrying {count(len(retried), 'run')}." if retried else "No run of this sweep has failed.")
        follow_or_detach(handle, detach, as_json)
        return
    if cancelled:
        raise UsageError("--cancelled works only with --retry. Add that, or leave it out.")
    points = sweep_points(grid, random, draws, seed)
    judging = Judging(stop_early, by, goal)
    display = ProgressDisplay()
    session = Session(bucket, profile, display.line)
    with Reservation(session) as reservation:
        with display:
            plan = plan_sweep(
                session,
                job,
                points,
                JobFlags(**flags),
                max_parallel,
                None if dry_run else reservation,
                display.update,
            )
        if dry_run:
            _show_plan(plan, as_json)
            return
        started = start_sweep(session, plan, judging, again)
    follow_or_detach(jobkit.SweepHandle(session, started), detach, as_json)


def _show_plan(plan: SweepPlan, as_json: bool) -> None:
    points, backend, after = plan.points, plan.runs[0].backend, plan.runs[0].after
    if as_json:
        runs = [
            {"point": point, "params": run.job.params} for point, run in zip(points, plan.runs, strict=True)
        ]
        print_json({"backend": backend, "max_parallel": plan.max_parallel, "after": after, "runs": runs})
        return
    rows = ([str(number), *point.values()] for number, point in enumerate(points, 1))
    print_table(["run", *points[0]], rows)
    size = describe_size(len(points), plan.max_parallel)
    say(f"Dry run: nothing was written. It would be {size}, on {backend}.")
