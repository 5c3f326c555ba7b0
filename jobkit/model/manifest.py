"""The record that makes uploaded files a checkpoint. It is always published last."""

from __future__ import annotations

import enum
from dataclasses import dataclass, field, replace
from typing import Dict, List, Optional

SHARDED_SERIES = "shards"


class Role(str, enum.Enum):
    """What a file is to its save."""

    WEIGHTS = "weights"  # or training state in a file of the same kind
    STATE = "state"  # a small file that followed the weights, which the next save must have too
    EXTRA = "extra"  # a file that came before the weights


@dataclass(frozen=True)
class Layer:
    """A compressed stream or an archive's member, by its place in the file around it."""

    number: int
    level: int  # at which it was compressed


@dataclass(frozen=True)
class Blank:
    """The places where a file holds one secret, or where its stored copy holds a placeholder instead."""

    secret: str  # the variable's name
    length: int
    offsets: List[int]
    within: List[Layer] = field(default_factory=list)  # the offsets count in the content of the last one


@dataclass(frozen=True)
class Upload:
    """What a node knows about a file's object once it has stored it."""

    sha256: str  # of the object, so with placeholders
    blanks: List[Blank] = field(default_factory=list)
    blocks: str = ""
    size: int = 0  # of the object, since placeholders compress differently
    private: bool = False


@dataclass(frozen=True)
class StoredFile:
    """One member of a save. Where nodes wrote different bytes under one path, each has an entry."""

    path: str  # in the output folder
    key: str  # under checkpoints/
    size: int
    sha256: str
    node: int = 0
    role: Role = Role.WEIGHTS
    link: Optional[str] = None  # the target of a symbolic link, which has no object
    blanks: List[Blank] = field(default_factory=list)
    blocks: str = field(default="", repr=False)  # a digest for each block, as storage/blocks.py writes them
    private: bool = False  # only its owner could read it

    def stored_as(self, upload: Upload | None) -> StoredFile:
        """This member with what its upload has shown, if that has ended."""
        return replace(self, **vars(upload)) if upload else self


@dataclass(frozen=True)
class Manifest:
    """One save of all ranks, and a note of the older saves that were on disk beside it."""

    id: str  # sorts in the order of saving
    name: str
    entry: str  # the file or folder, in the output folder, that ${{resume}} names
    series: str  # for a commit: the rank that made it, or SHARDED_SERIES
    exact: bool  # committed by the script, not found by watching
    attempt: int
    node: int
    created: float
    step: Optional[int] = None
    metrics: Dict[str, Optional[float]] = field(default_factory=dict)
    files: List[StoredFile] = field(default_factory=list)  # in the order of writing
    epoch: Optional[int] = None
    rank_entries: Dict[str, str] = field(default_factory=dict)  # where each rank saved a file of its own
    whole: bool = True  # false for a save that nothing proved finished
    has_state: bool = False  # it holds an optimizer's state, and not weights alone
    leads: bool = False  # it was the save to resume from when it was published
    final: bool = False  # the last save of an attempt that trained to its end
    depth: int = 0  # how many saves led to this one since training began; 0 in those of release 0.1.0
    on_disk: Optional[List[List[str]]] = None  # the note: the first and last id of each run of saves
    named: List[str] = field(default_factory=list)  # older saves that one of its files mentions
    spared: List[str] = field(default_factory=list)  # those that the script kept while deleting newer ones

    @property
    def bytes(self) -> int:
        """The size of all its files."""
        return sum(file.size for file in self.files)

    @property
    def objects(self) -> list[StoredFile]:
        """The members that have bytes in the bucket."""
        return [file for file in self.files if file.link is None]

    def had_on_disk(self, checkpoint: str) -> bool:
        """Whether an older save was still in the output folder when this one was made."""
        return self.on_disk is None or any(first <= checkpoint <= last for first, last in self.on_disk)

    def files_for(self, node: int) -> list[StoredFile]:
        """The union of all nodes' files. Under a contested path, that is this node's or the lowest node's."""
        chosen: dict[str, StoredFile] = {}
        for file in self.files:
            rival = chosen.get(file.path)
            if rival is None or (file.node != node, file.node) < (rival.node != node, rival.node):
                chosen[file.path] = file
        return list(chosen.values())


@dataclass(frozen=True)
class ResumePoint:
    """What the ranks of a node are told about the checkpoint that was restored for them."""

    path: str
    by_rank: Dict[int, str] = field(default_factory=dict)  # where each rank saved a file of its own
    step: Optional[int] = None  # None if the checkpoint does not state it
    epoch: Optional[int] = None

    def path_for(self, rank: int) -> str:
        """The file or folder that this rank resumes from."""
        return self.by_rank.get(rank, self.path)


def checkpoint_id(attempt: int, milliseconds: int, node: int) -> str:
    """An id that sorts by time. It counts from the attempt's common start, so no node's clock decides."""
    return f"{attempt:04d}-{milliseconds:011d}-{node}"


def attempt_of(checkpoint: str) -> int:
    """The attempt that made the checkpoint with this id."""
    return int(checkpoint.partition("-")[0])
