"""What the nodes tell node 0 about their saves, and what it answers. All of it travels as JSON."""

from __future__ import annotations

import enum
from dataclasses import dataclass, field
from typing import Dict, List, Optional

from jobkit.model.manifest import Role, Upload


class Form(str, enum.Enum):
    """What a file's own structure says about it."""

    WHOLE = "whole"  # its format shows that it was written to the end
    PLAUSIBLE = "plausible"  # it ends as its format should, which a cut can imitate
    UNKNOWN = "unknown"
    TORN = "torn"
    OPEN = "open"  # it is being written
    LOST = "lost"  # it was overwritten or deleted before we could hold it


@dataclass
class Content:
    """What jobkit learns by looking into one version of a file."""

    form: Form
    size: int = 0
    records: int = 0  # the number of files in a zip
    has_state: Optional[bool] = (
        None  # whether it holds an optimizer's state; None in a format that is closed to us
    )
    is_tensor: bool = False  # it holds one bare tensor
    text: str = ""  # of a file that is short enough to be a pointer
    mentions: List[str] = field(default_factory=list)  # names in it that may be those of older saves
    step: Optional[int] = None
    epoch: Optional[int] = None
    # Of Trainer's state file: what it logged at the save's step, and the names that it logged only before.
    measured: Dict[str, Optional[float]] = field(default_factory=dict)
    not_measured: List[str] = field(default_factory=list)


@dataclass
class Member:
    """One version of a file that belongs to a save."""

    path: str
    key: str
    role: Role
    content: Content
    rank: Optional[int] = None  # whose file it is, if its name says so
    link: Optional[str] = None


@dataclass
class Commit:
    """What a script said in a call of `job.commit`."""

    name: str
    entry: str
    shards: int
    step: Optional[int] = None
    has_metrics: bool = False


@dataclass
class Part:
    """The files that one rank, or one node, wrote for one save, and the evidence that it went on."""

    id: str
    node: int
    rank: int
    created: float
    tags: List[str] = field(default_factory=list)  # parts that share a tag are one save
    members: List[Member] = field(default_factory=list)
    metrics: Dict[str, Optional[float]] = field(default_factory=dict)
    evaluated: List[str] = field(default_factory=list)  # metrics that need Trainer to have evaluated it
    awaits_score: bool = False  # an event file may yet give or change its `checkpoints.best`
    commit: Optional[Commit] = None
    logs: List[str] = field(default_factory=list)  # families of files that turned out only to grow
    survived: bool = False  # the ranks lived on after its last write
    followed: bool = False  # its writer began the next save
    ended: bool = False  # its ranks ended well
    saved_on_stop: bool = False  # it began after the request to stop, and the ranks then ended in order
    steps: Optional[int] = None  # the later steps that every rank which logs has reached; None if none logs
    stepped: bool = False  # any rank has logged a step since its last write
    reopened: bool = False  # a member is open again, to be appended to or overwritten
    withdrawn: bool = False  # it turned out to be no save


@dataclass
class Report:
    """A node's news for node 0."""

    look: int = 0  # the last of node 0's questions that this answers
    steps: Optional[int] = None  # how many steps this node's slowest rank has logged; None if none logs
    parts: List[Part] = field(default_factory=list)
    stored: Dict[str, Upload] = field(default_factory=dict)  # by each key that reached the bucket
    lost: List[str] = field(default_factory=list)  # keys whose files changed before they were stored
    deleted: List[str] = field(default_factory=list)  # keys whose files the script deleted
    read: List[str] = field(default_factory=list)  # restored checkpoints that the script has read


@dataclass
class Orders:
    """Node 0's word to all nodes."""

    look: int = 0  # asks each node for its news as of now
    first: List[str] = field(default_factory=list)  # keys to upload before any other
    drop: List[str] = field(default_factory=list)  # keys that are not needed after all
    receipts: Dict[str, str] = field(default_factory=dict)  # by part: why it does not count, or nothing
    keep_as_outputs: List[str] = field(default_factory=list)  # keys of expired saves that the script wants
