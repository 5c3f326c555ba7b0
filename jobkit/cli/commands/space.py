"""The commands that show and free a bucket's space: du, rm and gc."""

from __future__ import annotations

import sys
from collections import Counter
from collections.abc import Sequence
from typing import TYPE_CHECKING

import click

from jobkit.cli import options
from jobkit.cli.options import Count, Duration
from jobkit.cli.output import print_json, print_table, say, say_next, warn
from jobkit.cli.views import format_age
from jobkit.errors import JobkitError, UsageError
from jobkit.units import count, format_duration, format_size

if TYPE_CHECKING:
    from jobkit.client.cleanup.garbage import Garbage
    from jobkit.client.cleanup.selection import Selection
    from jobkit.client.cleanup.usage import Usage


yes_option = click.option("--yes", "-y", is_flag=True, help="Do not ask.")
dry_run_option = click.option("--dry-run", is_flag=True, help="Show what would go, and delete nothing.")


@click.command("du")
@click.option("--limit", "-n", type=Count(), default=20, help="How many runs and sweeps. Default: 20.")
@options.location
@options.as_json
def du(limit: int, bucket: str | None, profile: str | None, as_json: bool) -> None:
    """Show what takes the space in the bucket, largest first."""
    from jobkit.client.cleanup.usage import measure
    from jobkit.client.config.session import Session

    session = Session(bucket, profile, say)
    usage = measure(session)
    if as_json:
        print_json(usage.to_json())
        return
    if usage.runs:
        _show_largest(usage, limit)
    rows = [
        [kind, format_size(size), format_size(usage.unneeded[kind]) if usage.unneeded[kind] else ""]
        for kind, size in usage.kinds.items()
    ]
    print_table(
        ["kind", "size", "needed by no run"], [*rows, ["total", format_size(sum(usage.kinds.values())), ""]]
    )
    if usage.unfinished_uploads:
        click.echo(f"The sizes leave out {count(usage.unfinished_uploads, 'unfinished upload')}.")
    if usage.runs or usage.shared:
        say_next(["rm RUN", "rm RUN --checkpoints", "gc"])


def _show_largest(usage: Usage, limit: int) -> None:
    from jobkit.client.cleanup.usage import RUN_PARTS

    groups: dict[str, Counter[str]] = {}
    notes, members = {}, Counter(run.sweep for run in usage.runs if run.id != run.sweep)
    for run in usage.runs:
        name = run.sweep or run.id
        groups.setdefault(name, Counter()).update(run.parts)
        note = count(members[run.sweep], "run") if run.sweep else ""
        notes[name] = (run.user, note if run.has_record else "partly removed, or damaged")
    largest = sorted(groups, key=lambda name: -groups[name].total())
    rows = (
        [
            name,
            *(
                format_size(size)
                for size in (groups[name].total(), *(groups[name][part] for part in RUN_PARTS))
            ),
            *notes[name],
        ]
        for name in largest[:limit]
    )
    print_table(["run or sweep", "size", *RUN_PARTS, "user", ""], rows)
    if rest := largest[limit:]:
        click.echo(f"and {len(rest):,} more, with {format_size(sum(groups[name].total() for name in rest))}")
    click.echo()


@click.command("rm")
@options.runs_argument
@click.option(
    "--checkpoints", is_flag=True, help="Remove only checkpoints, and keep the best and the latest."
)
@yes_option
@dry_run_option
@options.location
def rm(
    runs: tuple[str, ...],
    checkpoints: bool,
    yes: bool,
    dry_run: bool,
    bucket: str | None,
    profile: str | None,
) -> None:
    """Remove runs or sweeps, or only their older checkpoints.

    It shows what will go and asks. It refuses a run that is going, or that a run which has not ended needs.
    If it is interrupted, repeat it. Code and inputs stay until `jobkit gc`.
    """
    from jobkit.client.cleanup.selection import select
    from jobkit.client.config.session import Session

    selection = select(Session(bucket, profile, say), runs)
    if selection.run_ids:
        (_remove_checkpoints if checkpoints else _remove_runs)(selection, yes, dry_run)


def _remove_runs(selection: Selection, yes: bool, dry_run: bool) -> None:
    from jobkit.client.cleanup.removal import plan_removal, remove

    plan = plan_removal(selection)
    rows = []
    for run_id, parts in plan.sizes.items():
        run = plan.runs.get(run_id)
        facts = [run.user, format_age(run.created)] if run else ["", "no record"]
        rows.append([run_id, *facts, format_size(parts.total()), format_size(parts["checkpoints"])])
    print_table(["run", "user", "submitted", "size", "in checkpoints"], rows)
    for warning in plan.warnings:
        warn(warning)
    what = f"{count(len(plan.sizes), 'run')} ({format_size(plan.bytes)})"
    if _agrees(f"Remove {what}, with all checkpoints, outputs and logs?", yes, dry_run):
        remove(plan)
        say(f"Removed {what}. To free the code and inputs that no other run needs: jobkit gc")


def _remove_checkpoints(selection: Selection, yes: bool, dry_run: bool) -> None:
    from jobkit.client.cleanup.thinning import Thinning, plan_thinning, thin

    def amount(plans: Sequence[Thinning]) -> str:
        number, size = sum(len(plan.removed) for plan in plans), sum(plan.bytes for plan in plans)
        return f"{count(number, 'checkpoint')} ({format_size(size)})"

    plans = plan_thinning(selection)
    rows = [
        [
            plan.run.id,
            verdict,
            save.name,
            "" if save.step is None else str(save.step),
            format_size(save.bytes),
        ]
        for plan in plans
        for verdict, saves in (("keep", plan.kept), ("remove", plan.removed))
        for save in saves
    ]
    if rows:
        print_table(["run", "", "checkpoint", "step", "size"], rows)
    if not any(plan.manifests or plan.files for plan in plans):
        say("There is no checkpoint to remove.")
        return
    for plan in plans:
        if plan.removed and not plan.run.job.checkpoints.best:
            warn(
                f"Run {plan.run.id} names no metric in 'checkpoints.best', so jobkit cannot rank its checkpoints."
            )
    if _agrees(f"Remove {amount(plans)}?", yes, dry_run):
        say(f"Removed {amount(thin(selection, plans))}.")


@click.command("gc")
@click.option(
    "--older-than",
    type=Duration(unit=options.DAY),
    default="1d",
    help="Only what was stored this long ago: 12h, 7d, or 0 for all. Default: 1d.",
)
@yes_option
@dry_run_option
@options.location
def gc(older_than: float, yes: bool, dry_run: bool, bucket: str | None, profile: str | None) -> None:
    """Delete the code, inputs and uploads that no run needs.

    It shows what will go and asks. It removes no run, and is safe while others submit.
    """
    from jobkit.client.cleanup.garbage import collect, find_garbage
    from jobkit.client.config.session import Session

    session = Session(bucket, profile, say)
    found = find_garbage(session, older_than)
    rows = [[thing.name, format_size(thing.bytes), format_age(thing.modified)] for thing in found.things]
    rows += [[upload.path, "", "unfinished"] for upload in found.uploads]
    if rows:
        print_table(["needed by no run", "size", "stored"], rows)
    if found.too_recent:
        say(
            f"No run needs another {format_size(sum(thing.bytes for thing in found.too_recent))}, stored within the "
            f"last {format_duration(older_than)}. To delete that too, add --older-than 0."
        )
    if not rows:
        say("There is nothing to delete.")
    elif _agrees(f"Delete {_amount(found)}?", yes, dry_run):
        deleted = collect(session, found)
        if deleted.things != found.things:
            say(f"{format_size(found.bytes - deleted.bytes)} has come into use meanwhile, and stays.")
        say(f"Deleted {_amount(deleted)}.")


def _amount(garbage: Garbage) -> str:
    uploads = f" and {count(len(garbage.uploads), 'unfinished upload')}" if garbage.uploads else ""
    return format_size(garbage.bytes) + uploads


def _agrees(question: str, yes: bool, dry_run: bool) -> bool:
    if dry_run:
        say("Dry run: nothing was deleted.")
        return False
    if yes:
        return True
    click.echo(f"{question} [y/N] ", nl=False, err=True)
    answer = sys.stdin.readline() if sys.stdin else ""
    if not answer:
        say()
        raise UsageError(
            "Nothing was deleted, because nobody answered. To delete without being asked, add --yes."
        )
    if answer.strip().lower() not in ("y", "yes"):
        raise JobkitError("Nothing was deleted.")
    return True
