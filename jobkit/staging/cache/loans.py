"""Who has a copy of a cached dataset. A copy is lent to one run at a time, which may write in it.

Beside the copy v1 lie v1.lock, which the borrower's processes hold, and v1.loan, which names the borrower.
"""

from __future__ import annotations

import json
import os
from typing import NamedTuple

from jobkit import system
from jobkit.staging.locks import lock_if_free, try_lock
from jobkit.staging.ranks import RANK, current_rank

ATTEMPT_LOCK = "attempt.lock"  # in a job's control folder; the agent holds it while the ranks run

_MEETING_POINTS = ("MASTER_ADDR", "MASTER_PORT", "MS_SCHED_HOST", "MS_SCHED_PORT", "RANK_TABLE_FILE")


class Borrower(NamedTuple):
    """The processes that may see each other's writes in a dataset."""

    name: str
    lock: str = ""  # while someone holds this file, the loan outlasts the process that asked
    group: str = ""  # the process group, where no launcher says who belongs together

    def is_with(self, other: Borrower) -> bool:
        """Say whether the two may share a copy."""
        return self.name == other.name or (bool(self.group) and self.group == other.group)


def current_borrower() -> Borrower:
    """Return this process's jobkit run, else the job of its launcher, else its process group."""
    env = os.environ
    if env.get("JOBKIT_RUN"):
        lock = os.path.join(env.get("JOBKIT_CONTROL", ""), ATTEMPT_LOCK)
        return Borrower(env["JOBKIT_RUN"], lock if os.path.isabs(lock) and os.path.exists(lock) else "")
    group = f"process group {system.process_group()} on {system.host_name()}"
    job = " ".join([current_rank().job, *(env.get(name, "") for name in _MEETING_POINTS)]).strip()
    if any(env.get(name) for name in RANK):
        return Borrower(f"ranks {job}", group="" if job else group)
    return Borrower(group, group=group)


def lend(copy: str, borrower: Borrower) -> None:
    """Record who gets this copy. The caller holds the dataset's lock."""
    with open(copy + ".loan", "w", encoding="ascii") as file:
        json.dump(borrower, file)


def last_borrower(copy: str) -> Borrower:
    """Return who has or last had this copy. The name is empty if that is unknown."""
    try:
        with open(copy + ".loan", encoding="ascii") as file:
            return Borrower(*json.load(file))
    except (FileNotFoundError, ValueError, TypeError):
        return Borrower("")


def is_lent(copy: str) -> bool:
    """Say whether anyone is using this copy."""
    with lock_if_free(copy + ".lock") as is_free:
        return not is_free or outlasts_its_process(copy)


def outlasts_its_process(copy: str) -> bool:
    """Say whether the attempt in which a script asked for this copy is still going."""
    path = last_borrower(copy).lock
    if not os.path.exists(path):
        return False
    lock = try_lock(path, shared=True)
    if lock is not None:
        lock.release()
    return lock is None
