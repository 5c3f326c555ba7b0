"""`jobkit ckpt`: the commands that list, verify, inspect and convert checkpoints."""

from __future__ import annotations

from dataclasses import asdict
from pathlib import Path
from typing import TYPE_CHECKING

import click

import jobkit
from jobkit.cli import options
from jobkit.cli.options import LocalPath
from jobkit.cli.output import exit_unless, print_json, print_table, say
from jobkit.cli.progress import ProgressDisplay
from jobkit.cli.views import format_age, format_metrics
from jobkit.errors import UsageError
from jobkit.units import count, format_size

if TYPE_CHECKING:
    from jobkit.client.runs.weight_files import WeightFile


@click.group("ckpt")
def ckpt() -> None:
    """List, verify, inspect and convert checkpoints."""


@ckpt.command("list")
@options.run_argument
@options.location
@options.as_json
def list_checkpoints(run: str, bucket: str | None, profile: str | None, as_json: bool) -> None:
    """List a run's committed checkpoints, newest first."""
    from jobkit.client.runs.state import checkpoint_json
    from jobkit.runstore.checkpoints import CheckpointStore
    from jobkit.runstore.choosing import by_merit

    handle = jobkit.get_run(run, bucket=bucket, profile=profile, on_notice=say)
    store = CheckpointStore(handle.session.storage, handle.run)
    saves = store.manifests(say, unconfirmed=True)
    manifests = [save for save in saves if save.whole]
    best = by_merit(manifests, handle.run.job.checkpoints)[:1]
    if as_json:
        print_json(
            [{**checkpoint_json(handle.run, manifest), "best": manifest in best} for manifest in manifests]
        )
    elif manifests:
        # A bare number, as in weights_8.npz, may count anything, so such a save has neither.
        known = [key for key in ("epoch", "step") if any(getattr(one, key) is not None for one in manifests)]
        rows = (
            [
                manifest.name + (" (best)" if manifest in best else ""),
                manifest.id,
                *("-" if getattr(manifest, key) is None else str(getattr(manifest, key)) for key in known),
                f"{len(manifest.files):,}",
                format_size(manifest.bytes),
                format_age(manifest.created),
                format_metrics(manifest.metrics, 4),
            ]
            for manifest in manifests
        )
        print_table(["name", "id", *known, "files", "size", "saved", "metrics"], rows)
    else:
        say(store.why_none())
    unconfirmed = [f"{save.name} ({save.id})" for save in saves if not save.whole]
    if unconfirmed:
        say(
            f"These saves may be cut short, so they are used only if you name them: {', '.join(unconfirmed[:5])}."
        )


@ckpt.command()
@options.run_argument
@options.location
@options.as_json
def verify(run: str, bucket: str | None, profile: str | None, as_json: bool) -> None:
    """Read checkpoints back and check their sizes and digests.

    RUN checks all of a run's, and RUN:latest, RUN:best or RUN:NAME one. Exit 1 if any is damaged.
    """
    from jobkit.client.config.session import Session
    from jobkit.client.runs.sweeps import find_checkpoint
    from jobkit.runstore.checkpoints import CheckpointStore

    session, found, selector = find_checkpoint(Session(bucket, profile, say), run)
    handle = jobkit.RunHandle(session, found)
    store = CheckpointStore(handle.session.storage, handle.run)
    unreadable: list[str] = []
    manifests = store.choose(selector)[:1] if selector else store.manifests(unreadable.append)
    checked = [(m.id, m.name, store.verify(m)) for m in manifests]
    for problem in unreadable:
        checkpoint = next(checkpoint for checkpoint in store.ids() if checkpoint in problem)
        checked.append((checkpoint, checkpoint, problem))
    checked.sort(reverse=True)
    if as_json:
        print_json(
            [{"id": id_, "name": name, "ok": not fault, "problem": fault} for id_, name, fault in checked]
        )
    for _, name, problem in () if as_json else checked:
        click.echo(f"damaged  {name}: {problem}" if problem else f"ok       {name}")
    if not checked:
        say(store.why_none())
    exit_unless(bool(checked) and not any(problem for _, _, problem in checked))


@ckpt.command()
@click.argument("source")
@options.location
@options.as_json
def inspect(source: str, bucket: str | None, profile: str | None, as_json: bool) -> None:
    """List the tensors of a weight file, or of each one in a save.

    SOURCE is a PyTorch, .ckpt, .safetensors or .npz file, a folder, an object's URL, or RUN:latest, RUN:best or
    RUN:NAME. Neither MindSpore nor PyTorch is needed, and nothing is unpickled. Exit 1 if a file is damaged.
    """
    from jobkit.client.config.session import Session
    from jobkit.client.runs import weight_files

    session = Session(bucket, profile, say)
    with (
        ProgressDisplay() as display,
        weight_files.local_copy(session, source, display.update, whole=True) as path,
    ):
        files, others = weight_files.describe(path)
        is_folder = path.is_dir()
    tensors = [(file.path, tensor) for file in files for tensor in file.tensors]
    values = sum(tensor.values for _, tensor in tensors)
    if as_json:
        print_json(
            {
                "values": values,
                "tensors": [{**asdict(tensor), "file": name} for name, tensor in tensors],
                "files": [{"path": one.path, "fields": one.fields, "problem": one.problem} for one in files],
                "other_files": others,
            }
        )
    else:
        for file in files:
            _show_weight_file(file, with_heading=is_folder)
        if others:
            click.echo(f"Other files: {_printable(', '.join(others))}")
        say(f"{count(len(tensors), 'tensor')}, {count(values, 'value')}")
    exit_unless(not any(file.problem for file in files))


def _show_weight_file(file: WeightFile, with_heading: bool) -> None:
    if with_heading:
        click.echo(_printable(file.problem or f"{file.path}: {count(len(file.tensors), 'tensor')}"))
    for key, value in file.fields.items():
        click.echo(_printable(f"{key} = {value!r}"))
    rows = [
        [
            _printable(tensor.name),
            _printable(tensor.dtype),
            " x ".join(map(str, tensor.shape)) or "scalar",
            "holds NaN or infinity" if tensor.finite is False else "",
        ]
        for tensor in file.tensors
    ]
    if rows:
        print_table(["name", "dtype", "shape", ""], rows)
    if with_heading:
        click.echo()


def _printable(text: str) -> str:
    """Names come from a stranger's file, and must not steer the terminal."""
    return text if text.isprintable() else repr(text)[1:-1]


@ckpt.command()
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

    SOURCE is as for `inspect`. Of a folder, the one model is taken, which may be sharded with an index.
    DEST's extension picks the format. The rules apply in the order listed.
    """
    from jobkit.client.config.session import Session
    from jobkit.client.runs import weight_files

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
