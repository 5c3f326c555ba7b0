"""The record that makes uploaded files a checkpoint. It is always published last."""

from __future__ import annotations

from dataclasses import dataclass, field
from typing import Dict, List, Optional

SHARDED_SERIES = "shards"


@dataclass(frozen=True)
class StoredFile:
    path: str  # in the output folder
    key: str  # under checkpoints/
    size: int
    sha256: str


@dataclass(frozen=True)
class Manifest:
    id: str  # sorts in the order of saving
    name: str
    entry: str  # the file or folder, in the output folder, that ${{resume}} names
    series: str  # checkpoints that replace each other
    exact: bool  # committed by the script, not found by watching
    attempt: int
    node: int
    created: float
    step: Optional[int] = None
    metrics: Dict[str, Optional[float]] = field(default_factory=dict)
    files: List[StoredFile] = field(default_factory=list)

    @property
    def bytes(self) -> int:
        return sum(file.size for file in self.files)


def checkpoint_id(attempt: int, milliseconds: int, node: int) -> str:
    """Milliseconds count from the attempt's common start, so no node's clock or file name decides order."""
    return f"{attempt:04d}-{milliseconds:011d}-{node}"


def attempt_of(checkpoint: str) -> int:
    return int(checkpoint.partition("-")[0])
