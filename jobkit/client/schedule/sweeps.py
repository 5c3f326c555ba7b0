"""Plans and starts sweeps. Every point is checked before any is submitted."""

from __future__ import annotations

import dataclasses
import json
import os
import time
from contextlib import suppress
from dataclasses import dataclass

from jobkit.client.config.session import Session
from jobkit.client.jobfile import JobSpec, LoadedJob
from jobkit.client.runs.holds import GroupLocks
from jobkit.client.runs.reader import PARALLEL_RUNS
from jobkit.client.runs.sweeps import SweepReader, read_sweep, save_sweep
from jobkit.client.schedule import chains, control, dispatcher
from jobkit.client.schedule.sweep_control import cancel_sweep, check_max_parallel
from jobkit.client.schedule.sweep_points import Point
from jobkit.client.submit import submission
from jobkit.client.submit.inputs import OnProgress
from jobkit.client.submit.run_inputs import data_fingerprint
from jobkit.client.submit.submission import JobFlags, Order
from jobkit.client.submit.tickets import Reservation
from jobkit.errors import JobkitError, UsageError
from jobkit.model import records
from jobkit.model.run import Run, RunPaths
from jobkit.model.states import RunState
from jobkit.model.sweep import SWEEP_MARK, Sweep
from jobkit.runstore.history import read_record
from jobkit.storage.pool import map_in_threads

_LONGEST_NAME = 18  # leaves room for the mark and a run's number within Kubernetes' 63 characters


@dataclass(frozen=True)
class Judging:
    """How a sweep's runs are judged. Without a metric, it is that of `checkpoints.best` or a likely one."""

    stop_early: bool = False
    by: str | None = None
    goal: str | None = None

    def __post_init__(self) -> None:
        if self.goal not in (None, "max", "min"):
            raise UsageError(f"The goal is max or min, not '{self.goal}'.")
        if self.goal and not self.by:
            raise UsageError("--goal needs the metric that it is for. Add --by METRIC.")


@dataclass(frozen=True)
class SweepPlan:
    """The runs that a sweep will have, one for each point."""

    points: list[Point]
    runs: list[Run]  # prepared, but not yet named or recorded
    max_parallel: int | None


def plan_sweep(
    session: Session,
    job: str | os.PathLike[str],
    points: list[Point],
    flags: JobFlags,
    max_parallel: int | None,
    reservation: Reservation | None,
    on_progress: OnProgress | None = None,
) -> SweepPlan:
    """Prepare a run for each point. With a reservation, upload the code and inputs, each once."""
    after = submission.find_earlier(session, flags.after)
    check_max_parallel(max_parallel)
    _refuse_overlap(points[0], flags)
    loaded = [_load_point(job, point, flags) for point in points]
    for warning in dict.fromkeys(warning for one in loaded for warning in one.warnings):
        session.notify(warning)
    prepared: dict[str, Run] = {}
    runs = []
    for one in loaded:
        # Parameters are nearly always all that differs, and they need no preparing.
        rest = json.dumps({**dataclasses.asdict(one.job), "params": None, "written": None})
        if rest not in prepared:
            order = Order(one.job, one.code, flags.backend, after, siblings=[other.job for other in loaded])
            prepared[rest] = submission.prepare(session, order, reservation, on_progress)
        complete = dataclasses.replace(prepared[rest].job, params=one.job.params, written=one.job.written)
        runs.append(dataclasses.replace(prepared[rest], job=complete))
        session.backend(runs[-1].backend).render(runs[-1])
    if max_parallel is None and runs[0].backend == "local":
        max_parallel = 1  # no scheduler shares this machine out
    return SweepPlan(points, runs, max_parallel)


def start_sweep(session: Session, plan: SweepPlan, judging: Judging, again: bool = False) -> Sweep:
    """Record and start the sweep, unless the same command has done so before."""
    wishes = {name: str(value) for name, value in dataclasses.asdict(judging).items() if value}
    claim = chains.claim_url(session, [dataclasses.replace(run, labels=wishes) for run in plan.runs])
    claimed = None if again else read_record(session.storage, chains.Claim, claim)
    twin = read_sweep(session, claimed.id) if claimed else None
    code, data = plan.runs[0].code, data_fingerprint(session, plan.runs)
    if claimed and claimed.code != code:
        if twin:
            is_done = SweepReader(session, twin).status().done
            session.notify(chains.other_code_notice(session, plan.runs[0], claimed, is_done))
        claimed = twin = None
    if claimed and twin and claimed.data != data:
        status = SweepReader(session, twin).status()
        is_listed = session.storage.is_folder(RunPaths.in_bucket(session.bucket, twin.id).url)
        if is_listed or any(run.has_started for run in status.runs):
            news = f"The data has changed since the same command made {twin.id}, so this is a new sweep."
            session.notify(news if status.done else chains.outdated_notice(twin.id, "data"))
            claimed = twin = None
        else:  # its runs will read today's data
            session.storage.write_bytes(claim, records.dump(dataclasses.replace(claimed, data=data)))
    if twin and _pick_up(reader := SweepReader(session, twin), plan.max_parallel):
        return reader.sweep
    sweep_id = claimed.id if claimed and not twin else _new_id(session, plan.runs[0])
    created = claimed.created if claimed and claimed.created and not twin else time.time()
    session.storage.write_bytes(claim, records.dump(chains.Claim(sweep_id, code, data, created)))
    with GroupLocks(sweep_id).dispatching():
        sweep = _record(session, sweep_id, created, plan, judging)
        try:
            dispatcher.dispatch(session, sweep_id, take_over=bool(claimed))
        except JobkitError:
            # What the scheduler refused of the first run it would refuse of all: leave none waiting.
            with suppress(JobkitError):
                reader = SweepReader(session, sweep)
                if all(status.hold or status.done for status in reader.statuses()):
                    cancel_sweep(reader, wait=False)
                else:
                    session.notify(f"Some runs have started. For the rest: jobkit sweep --retry {sweep_id}")
            raise
    return sweep


def _load_point(job: str | os.PathLike[str], point: Point, flags: JobFlags) -> LoadedJob:
    varied = [f"{key}={value}" for key, value in point.items()]
    try:
        return dataclasses.replace(flags, sets=[*flags.sets, *varied]).load(job)
    except UsageError as error:
        message = str(error)
        for key in point:
            message = message.replace(f"--set {key}: ", f"Sweeping {key}: ", 1)
        raise UsageError(message) from error


def _refuse_overlap(point: Point, flags: JobFlags) -> None:
    fixed = {_plain(assignment.partition("=")[0]): "--set" for assignment in flags.sets}
    fixed |= {f"inputs.{assignment.partition('=')[0].strip()}": "--input" for assignment in flags.inputs}
    fixed |= {f"resources.{name}": f"--{name}" for name in ("nodes", "devices") if getattr(flags, name)}
    for key in point:
        if flag := fixed.get(_plain(key)):
            raise UsageError(f"'{key}' is both swept and fixed by {flag}. Keep one of the two.")
        if key != _plain(key) and _plain(key) in point:
            raise UsageError(f"'{key}' and '{_plain(key)}' are the same parameter. Keep one of the two.")
    if "code" in point:
        raise UsageError("The runs of a sweep share their code. Submit each code folder by itself.")


def _plain(key: str) -> str:
    """A parameter may be written with or without "params.", unless a key of the job has its name."""
    name = key.strip().removeprefix("params.")
    return key.strip() if name.partition(".")[0] in JobSpec.model_fields else name


def _pick_up(reader: SweepReader, max_parallel: int | None) -> bool:
    """Go on with the sweep that the same command made. Return False if a new one should replace it."""
    session, status = reader.session, reader.status(control.supervise)
    if status.done:
        if RunState.CANCELLED in status.counts or not any(run.attempt for run in status.runs):
            return False
        session.notify(f"This sweep has already run, as {status.id}. To run it all anew, add --again.")
        return True
    session.notify(f"This sweep is already submitted, as {status.id}. No second sweep is made.")
    if max_parallel != reader.sweep.max_parallel and reader.sweep.workers:
        session.notify(
            "Its trials are shared out among its workers already, so --max-parallel stays as it was."
        )
    elif max_parallel != reader.sweep.max_parallel:
        reader.sweep = dataclasses.replace(reader.sweep, max_parallel=max_parallel)
        save_sweep(session, reader.sweep)
    holds = [run.hold for run in status.runs if run.hold]
    if hold := min(holds, key=lambda one: one.is_here, default=None):
        dispatcher.pick_up(session, hold)
    return True


def _new_id(session: Session, run: Run) -> str:
    job = dataclasses.replace(run.job, name=run.job.name[:_LONGEST_NAME])
    name, _, unique = submission.new_run(session, job, run.backend, run.code).id.rpartition("-")
    return f"{name}{SWEEP_MARK}{unique}"


def _record(session: Session, sweep_id: str, created: float, plan: SweepPlan, judging: Judging) -> Sweep:
    labels = {"sweep": sweep_id, "by": judging.by, "goal": judging.goal}

    def add(number: int) -> str:
        run_id = f"{sweep_id}-{number}"
        run = dataclasses.replace(
            plan.runs[number - 1],
            id=run_id,
            url=RunPaths.in_bucket(session.bucket, run_id).url,
            created=created - (len(plan.runs) - number) * 0.002,  # so that they list in order
            submissions=[submission.new_submission(1, 1)],
            labels={name: value for name, value in labels.items() if value},
        )
        recorded = session.load(run_id)  # by an interrupted command
        if not recorded:
            submission.write_hold(session.storage, run, sweep_id)
        session.add(recorded or chains.clamp_created_time(session, run))
        return run_id

    run_ids = map_in_threads(add, range(1, len(plan.runs) + 1), PARALLEL_RUNS)
    sweep = Sweep(sweep_id, created, run_ids, plan.points, plan.max_parallel, **dataclasses.asdict(judging))
    save_sweep(session, sweep)
    session.bookmark(sweep_id)
    return sweep
