"""`sync`: make a destination match a source, once however many processes ask."""

from __future__ import annotations

import dataclasses
import os
from typing import Callable

from jobkit import system
from jobkit.errors import UsageError
from jobkit.staging.barrier import Barrier
from jobkit.staging.cache import datasets
from jobkit.staging.cache.loans import Borrower, current_borrower
from jobkit.staging.cache_target import CacheTarget
from jobkit.staging.contents import SavedContents
from jobkit.staging.deleting import Confirm
from jobkit.staging.destination import PathTarget, Target
from jobkit.staging.disk_names import describe_renamed
from jobkit.staging.listing import Listing
from jobkit.staging.names import is_within
from jobkit.staging.options import Outcome, Selection, SyncOptions, SyncResult, literal, short_digest
from jobkit.staging.packs.index import INDEX
from jobkit.staging.ranks import RankInfo, current_rank
from jobkit.staging.sync_down import SyncDown, explaining
from jobkit.storage.api import Storage
from jobkit.storage.location import Location, join, parse
from jobkit.storage.progress import Meter, Progress

__all__ = ["SyncOptions", "SyncResult", "sync"]

EVERYTHING = SyncOptions()


def sync(
    source: str,
    dest: str | None = None,
    options: SyncOptions = EVERYTHING,
    *,
    storage: Storage | None = None,
    cache_root: str | os.PathLike[str] | None = None,
    copier: bool | None = None,
    listed: SavedContents | None = None,
    borrower: Borrower | None = None,
    confirm: Confirm = None,
    on_progress: Callable[[Progress], None] | None = None,
    on_notice: Callable[[str], None] | None = None,
) -> SyncResult:
    """Copy a file or a folder to `dest`, or into the cache, fetching only what differs.

    The node's rank 0 copies and the other ranks wait; `copier` overrides what the rank variables say.
    With `listed`, exactly those objects are brought to this machine, whatever the source holds by now.
    A dataset in the cache is lent to `borrower`, by default this process's job, until the process ends or
    calls `release()`. `confirm` is asked before `delete` takes files that jobkit did not put there.
    Progress carries `source` as its label, and may come from any thread.
    """
    origin, goal = parse(source), None if dest is None else parse(dest)
    root = os.path.abspath(cache_root or datasets.cache_root())
    storage = storage or Storage(on_notice=on_notice)
    _check_ends(storage, origin, goal, options, root)
    options = without_cache(options, origin, root)
    meter = Meter(source, on_progress, on_notice)
    with explaining(source):
        if not options.dry_run:
            datasets.make_private(root)
        if goal is not None and not goal.is_local:
            result = _sync_up(storage, origin, goal, options, root, meter, confirm)
        else:
            address = origin.address
            target = (
                PathTarget(root, address, goal.key, options)
                if goal
                else CacheTarget(root, address, options, borrower or current_borrower())
            )

            def prepare() -> Listing:
                return Listing(storage, address, options, meter, contents=listed, names=target.names())

            request = _request(address, goal, options, listed.digest() if listed else "")
            rank = None if options.dry_run else _rank(origin, copier)
            result = _sync_down(prepare, target, root, request, rank, meter, confirm)
    meter.flush()
    return result


def _sync_down(
    prepare: Callable[[], Listing],
    target: Target,
    root: str,
    request: str,
    rank: RankInfo | None,
    meter: Meter,
    confirm: Confirm,
) -> SyncResult:
    """Bring the listed files to the target, together with the other ranks. Without `rank`, only say how."""
    if rank is None:
        with prepare() as listing:
            result = SyncDown(listing, target, root).preview()
        _report_names(listing)
        return result

    def work(may_copy: bool) -> Outcome | None:
        meter.begin("listing")
        with explaining(meter.label), prepare() as listing:
            done = SyncDown(listing, target, root, confirm).run(may_copy)
        if done and done.deleted_files and listing.names and listing.names.gave_way:
            # "a" has become "A" at the source, and only now is that name free.
            with explaining(meter.label), prepare() as listing:
                SyncDown(listing, target, root, confirm).run(may_copy)
        if done:
            _report_names(listing)
        return done

    outcome = Barrier(target.state, request, rank, meter).cross(work, target.claim)
    return SyncResult(**vars(outcome), on_release=target.release)


def _report_names(listing: Listing) -> None:
    tagged = listing.layout.tagged
    if tagged:
        listing.meter.notice(describe_renamed(listing.source, tagged, len(tagged)))


def _sync_up(
    storage: Storage,
    origin: Location,
    goal: Location,
    options: SyncOptions,
    root: str,
    meter: Meter,
    confirm: Confirm,
) -> SyncResult:
    from jobkit.staging.sync_up import SyncUp

    source, state = origin.address, datasets.state_folder(root, goal.url)

    def prepare() -> SyncUp:
        return SyncUp(Listing(storage, source, options, meter, unpack=False), goal.url, state, root, confirm)

    if options.dry_run:
        return prepare().preview()
    return SyncResult(
        **vars(upload_once(state, _request(source, goal, options), meter, lambda: prepare().run()))
    )


def upload_once(state: str, request: str, meter: Meter, upload: Callable[[], Outcome]) -> Outcome:
    """Run `upload`, or share the result of a process that does. Any rank may upload, so none waits for rank 0."""

    def work(_may_copy: bool) -> Outcome:
        meter.begin("listing")
        with explaining(meter.label):
            return upload()

    rank = RankInfo(current_rank().rank, local_rank=0, scheduler=False, job="")
    return Barrier(state, request, rank, meter).cross(work, lambda _: True)


def _rank(origin: Location, copier: bool | None) -> RankInfo:
    rank = current_rank()
    if origin.is_local:  # this rank may have just written to it, so a copy that is under way will not do
        rank = rank._replace(job="")
    if copier is None:
        return rank
    return rank._replace(local_rank=0, scheduler=False) if copier else rank._replace(local_rank=1)


def _request(source: str, goal: Location | None, options: SyncOptions, listing: str = "") -> str:
    into_folder = goal is not None and goal.key.endswith("/")
    return short_digest(
        source.rstrip("/"),
        into_folder,
        options.describe(),
        options.verify,
        options.delete,
        options.merge,
        listing,
    )


def without_cache(options: SyncOptions, origin: Location, root: str) -> SyncOptions:
    """Exclude jobkit's own cache from a source that holds it, such as /cache. It changes as it is copied."""
    source = resolved(origin)
    folders = map(os.path.realpath, (datasets.data_folder(root), datasets.targets_folder(root)))
    inside = [os.path.relpath(path, source) for path in folders if path != source and is_within(path, source)]
    return (
        dataclasses.replace(options, exclude=[*options.exclude, *map(literal, map(system.slashed, inside))])
        if inside
        else options
    )


def _check_ends(
    storage: Storage, origin: Location, goal: Location | None, options: SyncOptions, root: str
) -> None:
    if goal is None:
        return
    if options.extract and not goal.is_local:
        raise UsageError("--extract needs a local DEST. Extract to a folder first, then sync that folder.")
    if not (goal.is_local or Selection(options).is_everything) and storage.stat(join(origin.url, INDEX)):
        raise UsageError(
            f"{resolved(origin)} is a pack, which goes to a bucket only whole. "
            "Leave out --include, --exclude and --split, or pack the files that you want."
        )
    if _is_same_bucket(storage, origin, goal):
        goal = dataclasses.replace(goal, scheme=origin.scheme)
    source, dest = resolved(origin), resolved(goal)
    if is_within(dest, source):
        raise UsageError(
            f"{dest} is {'the same as' if dest == source else 'inside'} the source. Choose another DEST."
        )
    for name, path in (
        ("the source", source),
        ("jobkit's cache", os.path.realpath(datasets.data_folder(root))),
    ):
        if options.delete and is_within(path, dest):
            raise UsageError(f"--delete would remove {name}, which is inside {dest}. Choose another DEST.")


def _is_same_bucket(storage: Storage, first: Location, second: Location) -> bool:
    """Say whether two locations are in one bucket, since obs:// and s3:// often name the same store."""
    if first.is_local or first.bucket != second.bucket:
        return False
    access = storage.settings.access
    return first.scheme == second.scheme or access(first.scheme).endpoint == access(second.scheme).endpoint


def resolved(location: Location) -> str:
    """Return an address that can be compared with others: without links or a final slash."""
    return system.slashed(os.path.realpath(location.key)) if location.is_local else location.url.rstrip("/")
