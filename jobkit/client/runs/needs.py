"""What runs need of the things that they share in their bucket: code, packages, inputs and other runs."""

from __future__ import annotations

import dataclasses
import json
import re
from dataclasses import dataclass

from jobkit.client.config.session import Session
from jobkit.client.runs.reader import PARALLEL_RUNS, RunReader
from jobkit.errors import CorruptError, JobkitError, NewerFormatError
from jobkit.model.run import Run
from jobkit.storage.pool import map_in_threads

UPLOADED_INPUT = r"inputs/(?:[0-9a-f]{32}(?:-file)?|sample-[a-z0-9_-]+-v\d+)"
# Whatever stands before it: one bucket may be spelled obs://, s3:// or as a mount.
_MENTION = re.compile(rf"/({UPLOADED_INPUT}|runs/[a-z0-9-]+)|run://([a-z0-9-]+)")


@dataclass(frozen=True)
class Records:
    """The records of all runs in a bucket."""

    runs: dict[str, Run]
    unreadable: dict[str, JobkitError]

    def needing(self, run_ids: set[str]) -> list[tuple[Run, str]]:
        """Each run that follows or reads one of these, with the id of that one."""
        return [
            (run, needed) for run in self.runs.values() for needed in sorted(runs_needed_by(run) & run_ids)
        ]


def read_records(session: Session) -> Records:
    """Read every run's record. The index will not do, since a killed submitter may have left a run out of it."""
    found = Records({}, {})

    def read(run_id: str) -> None:
        try:
            if (run := session.load(run_id)) and not run.trials:  # a worker needs what its trials do
                found.runs[run_id] = run
        except (CorruptError, NewerFormatError) as error:
            found.unreadable[run_id] = error

    map_in_threads(read, session.storage.list_folder(f"{session.bucket}/runs")[0], PARALLEL_RUNS)
    return found


def needs_of(run: Run) -> set[str]:
    """The paths in the bucket without which the run cannot start, resume or be rerun, and its earlier code.

    An address counts wherever it stands in the job, since a script may be given one as a parameter.
    """
    mentions = _MENTION.findall(job_text(run))
    names = {path or f"runs/{run_id}" for path, run_id in mentions} | {f"runs/{one}" for one in run.after}
    archives = [("code", run.code), ("packages", run.packages)]
    folders = {"code": "code", "wheels": "packages"}
    changes = (change for submission in run.submissions for change in submission.changes)
    archives += [(folders[change.key], change.before) for change in changes if change.key in folders]
    return names | {f"{folder}/{digest}" for folder, digest in archives if digest}


def runs_needed_by(run: Run) -> set[str]:
    """The ids of the runs that this one follows or reads."""
    return {name.removeprefix("runs/") for name in needs_of(run) if name.startswith("runs/")}


def job_text(run: Run) -> str:
    """All that the run's nodes are told, as one text to search."""
    return json.dumps(dataclasses.asdict(dataclasses.replace(run.job, written=None)), ensure_ascii=False)


def has_ended(session: Session, run: Run) -> bool:
    """Whether the run has reached a final state."""
    return RunReader(session, run).status().done
