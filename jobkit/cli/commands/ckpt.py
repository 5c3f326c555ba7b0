from __future__ import annotations

from pathlib import Path

import click

from jobkit.cli import options
from jobkit.cli.output import exit_unless, print_json, print_table, say
from jobkit.cli.run_view import format_age, format_metrics
from jobkit.cli.values import LocalPath
from jobkit.errors import UsageError
from jobkit.units import count, format_size


@click.group("ckpt")
def command() -> None:
    """List, verify, inspect and convert checkpoints."""


@command.command("list")
@options.run_argument
@options.location
@options.as_json
def list_checkpoints(run: str, bucket: str | None, profile: str | None, as_json: bool) -> None:
    """List a run's committed checkpoints, newest first."""
    from jobkit.checkpoints import by_merit
    from jobkit.client.api import get_run
    from jobkit.client.state import checkpoint_json

    handle = get_run(run, bucket=bucket, profile=profile, on_notice=say)
    manifests = handle.checkpoints()
    best = by_merit(manifests, handle.run.job.checkpoints)[:1]
    if as_json:
        print_json(
            [{**checkpoint_json(handle.run, manifest), "best": manifest in best} for manifest in manifests]
        )
    elif manifests:
        rows = (
            [
                manifest.name + (" (best)" if manifest in best else ""),
                manifest.id,
                "-" if manifest.step is None else str(manifest.step),
                format_size(manifest.bytes),
                format_age(manifest.created),
                format_metrics(manifest.metrics, 4),
            ]
            for manifest in manifests
        )
        print_table(["name", "id", "step", "size", "saved", "metrics"], rows)
    else:
        say(f"Run {handle.id} has no committed checkpoint.")


@command.command()
@options.run_argument
@options.location
@options.as_json
def verify(run: str, bucket: str | None, profile: str | None, as_json: bool) -> None:
    """Read checkpoints back and check their sizes and digests.

    RUN checks all of a run's, and RUN:latest, RUN:best or RUN:NAME one. Exit 1 if any is damaged.
    """
    from jobkit.checkpoints import CheckpointStore
    from jobkit.client.api import get_run
    from jobkit.client.session import split_reference

    reference, selector = split_reference(run)
    handle = get_run(reference, bucket=bucket, profile=profile, on_notice=say)
    store = CheckpointStore(handle.session.storage, handle.run)
    ids = [store.choose(selector)[0].id] if selector else store.ids()
    results = []
    for checkpoint in ids:
        name, problem = store.verify(checkpoint)
        results.append({"id": checkpoint, "name": name, "ok": not problem, "problem": problem})
        if not as_json:
            click.echo(f"damaged  {name}: {problem}" if problem else f"ok       {name}")
    if as_json:
        print_json(results)
    if not ids:
        say(f"Run {handle.id} has no committed checkpoint.")
    exit_unless(bool(ids) and all(result["ok"] for result in results))


@command.command()
@click.argument("source")
@options.location
@options.as_json
def inspect(source: str, bucket: str | None, profile: str | None, as_json: bool) -> None:
    """List the tensors of a .ckpt, .safetensors or .npz file.

    SOURCE is a file, an object's URL, or RUN:latest, RUN:best or RUN:NAME. MindSpore is not needed.
    """
    from dataclasses import asdict

    from jobkit.cli.progress import ProgressDisplay
    from jobkit.client import weight_files
    from jobkit.client.session import Session

    session = Session(bucket, profile, say)
    with ProgressDisplay() as display, weight_files.local_copy(session, source, display.update) as path:
        tensors = weight_files.describe(path)
    values = sum(tensor.values for tensor in tensors)
    if as_json:
        print_json({"values": values, "tensors": [asdict(tensor) for tensor in tensors]})
        return
    rows = (
        [
            t.name,
            t.dtype,
            " x ".join(map(str, t.shape)) or "scalar",
            "" if t.finite else "holds NaN or infinity",
        ]
        for t in tensors
    )
    print_table(["name", "dtype", "shape", ""], rows)
    say(f"{count(len(tensors), 'tensor')}, {count(values, 'value')}")


@command.command()
@click.argument("source")
@click.argument("dest", type=LocalPath(dir_okay=False))
@click.option("--keep-prefix", "keep", multiple=True, metavar="PREFIX", help="Take only keys that begin so.")
@click.option("--drop-prefix", "drop", multiple=True, metavar="PREFIX", help="Leave out keys that begin so.")
@click.option(
    "--strip-prefix", "strip", default="", metavar="PREFIX", help="Remove this from keys' beginnings."
)
@click.option("--rename", multiple=True, metavar="OLD=NEW", help="Replace this text anywhere in a key.")
@click.option("--add-prefix", "add", default="", metavar="PREFIX", help="Put this before every key.")
@click.option("--tie", multiple=True, metavar="KEY=OTHER", help="Give KEY the tensor of the key OTHER.")
@click.option("--force", is_flag=True, help="Replace DEST if it exists.")
@options.location
@options.as_json
def convert(
    source: str,
    dest: Path,
    keep: tuple[str, ...],
    drop: tuple[str, ...],
    strip: str,
    rename: tuple[str, ...],
    add: str,
    tie: tuple[str, ...],
    force: bool,
    bucket: str | None,
    profile: str | None,
    as_json: bool,
) -> None:
    """Convert between .ckpt, .safetensors and .npz, changing keys.

    SOURCE is as for `inspect`, and DEST's extension picks the format. The rules apply in the order listed.
    """
    from jobkit.cli.progress import ProgressDisplay
    from jobkit.client import weight_files
    from jobkit.client.session import Session

    if dest.exists() and not force:
        raise UsageError(f"{dest} exists. Give --force to replace it.")
    session = Session(bucket, profile, say)
    with ProgressDisplay() as display, weight_files.local_copy(session, source, display.update) as path:
        read, written = weight_files.convert(
            path, dest, keep=keep, drop=drop, strip=strip, rename=rename, add=add, tie=tie
        )
    if as_json:
        print_json({"path": str(dest.absolute()), "read": read, "written": written})
        return
    say(f"Read {count(read, 'tensor')}, wrote {written:,}.")
    click.echo(dest)
