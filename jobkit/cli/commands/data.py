"""The commands that move datasets: sync-data, pack and cache."""

from __future__ import annotations

import re
import sys
import time
from typing import TYPE_CHECKING

import click

from jobkit import system
from jobkit.cli import options
from jobkit.cli.options import Duration
from jobkit.cli.output import print_json, print_table, say
from jobkit.cli.progress import ProgressDisplay
from jobkit.cli.views import format_age
from jobkit.errors import UsageError
from jobkit.units import count, format_duration, format_size

if TYPE_CHECKING:
    from jobkit.staging.cache.datasets import CachedDataset
    from jobkit.staging.options import SyncOptions, SyncResult


@click.command("sync-data", short_help="Copy a dataset to this node, or a folder to a bucket.")
@click.argument("source", type=click.Path(readable=False))
@click.argument("dest", required=False, type=click.Path(readable=False))
@click.option("--extract", is_flag=True, help="Unpack SOURCE, or the archives and compressed files in it.")
@click.option("--nested", is_flag=True, help="Also unpack each inner archive into a folder of its name.")
@click.option(
    "--encoding", metavar="NAME", help="Encoding of names in archives. Default: UTF-8, or else GB2312."
)
@options.selection
@click.option(
    "--split", metavar="I/N|auto", help="Only share I (from 0) of N. auto: this node's share in its job."
)
@click.option("--verify", is_flag=True, help="Check the content of every file, and replace wrong ones.")
@click.option("--delete", is_flag=True, help="Also delete whatever else is in DEST.")
@click.option("--yes", is_flag=True, help="Let --delete remove files that jobkit did not put there, unasked.")
@click.option("--dry-run", is_flag=True, help="List what would be copied and deleted, and change nothing.")
@options.profile
@options.as_json
def sync_data(
    source: str,
    dest: str | None,
    extract: bool,
    nested: bool,
    encoding: str | None,
    include: tuple[str, ...],
    exclude: tuple[str, ...],
    split: str | None,
    verify: bool,
    delete: bool,
    yes: bool,
    dry_run: bool,
    profile: str | None,
    as_json: bool,
) -> None:
    """Copy the file or folder SOURCE to DEST, or into the cache, and print where it is.

    Each end is obs://, s3:// or a path. Only what differs is copied, and an interrupted copy goes on where
    it stopped. Every rank may run the same command at once: the node's rank 0 copies, and the others get
    the whole dataset or its error.

    \b
    jobkit sync-data obs://lab/imagenet/
    jobkit sync-data obs://lab/coco.zip /cache/coco --extract
    jobkit sync-data ./results obs://lab/results/ --exclude '*.tmp'
    """
    from jobkit.client.config.profiles import load_profile
    from jobkit.staging.cache import datasets
    from jobkit.staging.sync import SyncOptions, sync
    from jobkit.storage.api import Storage

    started = time.monotonic()
    if encoding and not extract:
        raise UsageError("--encoding is about names in archives, so it needs --extract.")
    if nested and not extract:
        raise UsageError("--nested is about archives inside archives, so it needs --extract.")
    wanted = SyncOptions(
        extract, encoding, include, exclude, _share(split), verify, delete, dry_run, nested=nested
    )
    dataset = None if dest or dry_run or not system.LINUX else _dataset_to_hold(source, wanted)
    if dataset:
        from jobkit.staging.cache import holder  # it reads /proc

        holder.end_holds_of_caller(dataset)
    with ProgressDisplay() as display:

        def confirm(loss: str) -> None:
            if not sys.stdin.isatty():
                raise UsageError(f"{loss} To see them, add --dry-run. To delete them, add --yes.")
            display.finish(source)
            if not click.confirm(f"{loss} Delete them?", err=True):
                raise UsageError("Nothing was copied or deleted.")

        storage = Storage(load_profile(profile).storage, on_notice=display.line)
        result = sync(
            source,
            dest,
            wanted,
            storage=storage,
            confirm=None if yes else confirm,
            on_progress=display.update,
            on_notice=display.line,
        )
    if dataset:
        holder.hold_for_caller(datasets.copy_holding(dataset, result.path))
    if as_json:
        print_json(_sync_json(result, dry_run))
    elif dry_run:
        for action, name in result.changes:
            click.echo(f"{action} {name}")
        say(f"Dry run: {count(len(result.changes), 'change')} to make in {result.path}.")
    else:
        say(_describe_sync(result, time.monotonic() - started))
        click.echo(result.path)


def _dataset_to_hold(source: str, wanted: SyncOptions) -> str | None:
    """Return the folder of the dataset that is to stay lent to the caller. In a job, the agent sees to that."""
    from jobkit.staging.cache.datasets import cache_root
    from jobkit.staging.cache.loans import current_borrower
    from jobkit.staging.cache_target import dataset_folder
    from jobkit.staging.sync import without_cache
    from jobkit.storage.location import parse

    root, origin = str(cache_root()), parse(source)
    return (
        None
        if current_borrower().lock
        else dataset_folder(root, origin.address, without_cache(wanted, origin, root))
    )


def _share(text: str | None) -> tuple[int, int] | None:
    from jobkit.staging.ranks import current_node

    if text is None:
        return None
    if text == "auto":
        node = current_node()
        if node is None:
            raise UsageError("--split auto: no launcher has said which node this is. Write --split I/N.")
        return node
    match = re.fullmatch(r"([0-9]+)/([0-9]+)", text)
    if not match:
        raise UsageError(f"--split takes a share such as 0/4, or auto, not '{text}'.")
    return int(match[1]), int(match[2])


def _sync_json(result: SyncResult, dry_run: bool) -> dict[str, object]:
    names = ("path", "files", "bytes", "copied_files", "copied_bytes", "deleted_files", "fingerprint")
    document = {name: getattr(result, name) for name in names}
    if dry_run:
        document["changes"] = [{"action": action, "name": name} for action, name in result.changes]
    return document


def _describe_sync(result: SyncResult, seconds: float) -> str:
    copied = f"copied {result.copied_files:,} ({format_size(result.copied_bytes)})"
    deleted = f", deleted {result.deleted_files:,}" if result.deleted_files else ""
    return (
        f"{count(result.files, 'file')} ({format_size(result.bytes)}) ready in {format_duration(seconds)}: "
        f"{copied if result.copied_files else 'nothing to copy'}{deleted}."
    )


@click.command("pack", short_help="Write a dataset as tar shards, which stage much faster.")
@click.argument("source", type=click.Path(readable=False))
@click.argument("dest", type=click.Path(readable=False))
@click.option("--shard-size", default="256M", metavar="SIZE", help="Content per shard. Default: 256M.")
@options.selection
@options.profile
@options.as_json
def pack_dataset(
    source: str,
    dest: str,
    shard_size: str,
    include: tuple[str, ...],
    exclude: tuple[str, ...],
    profile: str | None,
    as_json: bool,
) -> None:
    """Write the files of SOURCE into the folder DEST as plain tar shards and an index.

    Each end is obs://, s3:// or a path. Give DEST to sync-data or to a job as an input, and the node gets
    the same loose files as from SOURCE.

    \b
    jobkit pack ./imagenet obs://lab/imagenet-packed/
    """
    from jobkit.client.config.profiles import load_profile
    from jobkit.staging.cache.space import parse_size
    from jobkit.staging.options import SyncOptions
    from jobkit.staging.pack import pack
    from jobkit.storage.api import Storage

    with ProgressDisplay() as display:
        result = pack(
            source,
            dest,
            SyncOptions(include=include, exclude=exclude),
            shard_size=parse_size(shard_size, "--shard-size"),
            storage=Storage(load_profile(profile).storage, on_notice=display.line),
            on_progress=display.update,
            on_notice=display.line,
        )
    if as_json:
        print_json(result._asdict())
        return
    files, shards = count(result.files, "file"), count(result.shards, "shard")
    say(f"Packed {files} ({format_size(result.bytes)}) into {shards}.")
    click.echo(result.path)


@click.group("cache")
def cache_group() -> None:
    """See and remove the datasets cached on this machine."""


@cache_group.command("list")
@options.as_json
def list_datasets(as_json: bool) -> None:
    """Show the cached datasets, most recently used first."""
    from jobkit.staging.cache import datasets

    root = str(datasets.cache_root())
    cached = datasets.list_datasets(root)[::-1]
    if as_json:
        print_json({"root": root, "datasets": [_dataset_json(dataset) for dataset in cached]})
    elif cached:
        print_table(["source", "files", "size", "last used", "state", "path"], map(_row, cached))
    else:
        say(f"No datasets are cached in {datasets.data_folder(root)}.")


@cache_group.command("prune")
@click.argument("sources", nargs=-1, metavar="[SOURCE]...")
@click.option(
    "--older-than", type=Duration(unit=options.DAY), help="Only those unused for 12h, 30d or so many days."
)
@click.option("--max-size", metavar="SIZE", help="Only until the cache is this small, such as 200G.")
@click.option("--dry-run", is_flag=True, help="Show what would be removed, and remove nothing.")
@options.as_json
def prune_datasets(
    sources: tuple[str, ...], older_than: float | None, max_size: str | None, dry_run: bool, as_json: bool
) -> None:
    """Remove the cached datasets that no process is using: all of them, or those of each SOURCE.

    The least recently used go first.
    """
    from jobkit.staging.cache import datasets
    from jobkit.staging.cache.datasets import prune
    from jobkit.staging.cache.space import parse_size

    pruned = prune(
        str(datasets.cache_root()),
        sources=sources,
        unused_for=older_than,
        max_size=None if max_size is None else parse_size(max_size, "--max-size"),
        dry_run=dry_run,
    )
    if as_json:
        removed, in_use = (list(map(_dataset_json, group)) for group in (pruned.removed, pruned.in_use))
        print_json(
            {"removed": removed, "in_use": in_use, "freed_bytes": pruned.freed_bytes, "dry_run": dry_run}
        )
        return
    for dataset in pruned.removed:
        click.echo(_name(dataset))
    for dataset in pruned.in_use:
        say(f"{_name(dataset)} stays, because it is in use.")
    verb = "Would remove" if dry_run else "Removed"
    say(f"{verb} {count(len(pruned.removed), 'dataset')} ({format_size(pruned.freed_bytes)}).")


def _name(dataset: CachedDataset) -> str:
    about = dataset.about
    return f"{about.source} ({about.selection})" if about.selection else about.source


def _row(dataset: CachedDataset) -> list[str]:
    about = dataset.about
    states = {
        (True, True): "in use",
        (True, False): "ready",
        (False, True): "copying",
        (False, False): "partial",
    }
    return [
        _name(dataset),
        f"{about.files:,}" if about.complete else "-",
        format_size(dataset.size),
        format_age(dataset.last_used),
        states[about.complete, dataset.in_use],
        about.path or dataset.folder,
    ]


def _dataset_json(dataset: CachedDataset) -> dict[str, object]:
    about = dataset.about
    return {
        "source": about.source,
        "selection": about.selection,
        "path": about.path or dataset.folder,
        "files": about.files,
        "bytes": dataset.size,
        "complete": about.complete,
        "in_use": dataset.in_use,
        "last_used": dataset.last_used,
    }
