"""Turns a save into its manifest: its name, what `${{resume}}` stands for, and its step."""

from __future__ import annotations

import posixpath
import re
from typing import Iterable, Mapping, Sequence

from jobkit.agent.saves.judge import Save
from jobkit.agent.saves.layouts import loaded_folder
from jobkit.agent.saves.parts import Form, Member
from jobkit.model.file_names import read_name, shown
from jobkit.model.manifest import SHARDED_SERIES, Manifest, Role, StoredFile, Upload, attempt_of
from jobkit.model.ranking import other_spellings

_RESUME_WORDS = ("ckpt", "checkpoint", "last", "resume", "snapshot")
_OLDER_WORDS = ("prev", "old", "bak", "backup")
_TRAINER_STATE = re.compile(r"(^|/)checkpoint-\d+/trainer_state\.json$")


def describe(save: Save, uploads: Mapping[str, Upload]) -> Manifest:
    """The manifest of a save as it is now. A file that is not stored yet has no digest in it."""
    parts, commit = save.ordered_parts, save.commit
    weights = [member for member in save.members if member.role is Role.WEIGHTS] or save.members
    main = _main_file(weights)
    folder = read_name(main.path).folder
    entry = folder or loaded_folder(save.members) or main.path
    name, series, step, epoch = shown(folder or main.path), "", *_position(main, save.members)
    if entry != main.path and not folder and shown(entry) != "." and not main.path.endswith(".safetensors"):
        name = shown(entry)  # a shard's name would say nothing
    if commit:
        entry = common_entry(part.commit.entry for part in parts if part.commit)
        name, step = commit.name, commit.step
        series = SHARDED_SERIES if commit.shards > 1 else f"rank {parts[0].rank}"
    files = [
        StoredFile(m.path, m.key, m.content.size, "", part.node, m.role, m.link).stored_as(uploads.get(m.key))
        for part in parts
        for m in part.members
        if m.content.form not in (Form.OPEN, Form.LOST)
    ]
    return Manifest(
        id=save.id,
        name=name,
        entry=entry,
        series=series,
        exact=bool(commit),
        attempt=attempt_of(save.id),
        node=parts[0].node,
        created=max(part.created for part in parts),
        step=step,
        metrics=_metrics(save),
        files=files,
        epoch=epoch,
        rank_entries={} if commit or entry not in (folder, main.path) else _rank_entries(weights),
        whole=save.whole,
        has_state=any(map(_holds_state, weights)) or bool(commit and commit.step is not None),
    )


def without_copies(files: Sequence[StoredFile]) -> list[StoredFile]:
    """Leave out a file that the lowest node to write its path wrote byte for byte."""
    first: dict[str, StoredFile] = {}
    for file in files:
        first.setdefault(file.path, file)
    return [
        file
        for file in files
        if file is first[file.path]
        or (file.sha256, file.link) != (first[file.path].sha256, first[file.path].link)
    ]


def common_entry(paths: Iterable[str]) -> str:
    """The file, or the smallest folder, that holds all these paths."""
    return posixpath.commonpath(list(paths)) or "."


def _metrics(save: Save) -> dict[str, float | None]:
    """What the nodes have put to the save, unless Trainer's own state says otherwise."""
    parts = save.ordered_parts
    metrics = {name: value for part in reversed(parts) for name, value in part.metrics.items()}
    state = next((member.content for member in save.members if _TRAINER_STATE.search(member.path)), None)
    if state is None or (save.commit and save.commit.has_metrics):
        return metrics
    stale = set(state.not_measured)
    if not any(name.startswith("eval_") for name in state.measured):
        stale.update(name for part in parts for name in part.evaluated)  # a pattern may have renamed them
    kept = {
        name: value for name, value in metrics.items() if stale.isdisjoint({name, *other_spellings(name)})
    }
    return {**kept, **state.measured}


def _main_file(weights: Sequence[Member]) -> Member:
    """The file that a script would be given: the model rather than its optimizer, and the first of equals."""

    def unfitness(member: Member) -> tuple[bool, ...]:
        name = read_name(member.path)
        is_older = any(word in name.base.lower() for word in _OLDER_WORDS)
        is_accessory = name.is_state and not any(
            word in name.base.lower() for word in (*_RESUME_WORDS, "model")
        )
        return not name.folder, is_older, name.is_optimizer, is_accessory, not member.content.has_state

    return min(weights, key=unfitness)


def _rank_entries(weights: Sequence[Member]) -> dict[str, str]:
    """Each rank's own file or folder, if every file with weights is some rank's own."""
    ranks = sorted({member.rank for member in weights if member.rank is not None})
    mains = {rank: _main_file([member for member in weights if member.rank == rank]) for rank in ranks}
    entries = {str(rank): read_name(main.path).folder or main.path for rank, main in mains.items()}
    is_per_rank = _main_file(weights).rank is not None and len(set(entries.values())) > 1
    return entries if is_per_rank else {}


def _position(main: Member, members: Sequence[Member]) -> tuple[int | None, int | None]:
    """The step and the epoch, where the save's name or one of its state files gives them."""
    name = read_name(main.path).unit
    stated = [m.content for m in members if read_name(m.path).is_state and "meta.json" not in m.path]
    steps = [name.step, *(content.step for content in stated)]
    epochs = [name.epoch, *(content.epoch for content in stated)]
    return next((n for n in steps if n is not None), None), next((n for n in epochs if n is not None), None)


def _holds_state(member: Member) -> bool:
    name = read_name(member.path)
    if member.content.has_state or name.is_optimizer:
        return True
    if member.content.has_state is False or name.side:
        return False
    # Where the format is closed to us, only the name tells a checkpoint from an export.
    stem = posixpath.splitext(name.base)[0].lower()
    return bool(name.folder or name.counters or any(word in stem for word in _RESUME_WORDS))
