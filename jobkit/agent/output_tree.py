"""The folders whose content a node ships, seen as one tree: the output folder, the job's extra ones, the code."""

from __future__ import annotations

import os
import re
from contextlib import suppress
from pathlib import Path
from typing import NamedTuple, Sequence

from jobkit.errors import UsageError
from jobkit.model.file_names import CODE_FOLDER
from jobkit.runstore.checkpoints import inside
from jobkit.staging.names import is_within
from jobkit.staging.options import Selection, SyncOptions
from jobkit.storage.disk import is_private_file
from jobkit.storage.privacy import ClosedFolders

# What Python, compilers and frameworks leave in any working folder.
_LITTER = re.compile(
    r"(^|/)(__pycache__|\.git|\.cache|\.venv|\.triton|\.\w+_cache|\.?torchinductor\w*|torch_extensions|\w+\.egg-info"
    r"|\w*kernel_meta\w*|graph_kernel_dump|fusion_result\.json|rank_\d+/(om|graphs|graph_cache)|core\.\d+)$"
)
_OUTPUT_LIKE = re.compile(r"ckpt|checkpoint|out|save|result|log|work|run|exp", re.IGNORECASE)


class FileState(NamedTuple):
    """One version of a file."""

    inode: tuple[int, int]
    size: int
    mtime_ns: int

    @classmethod
    def of(cls, status: os.stat_result) -> FileState:
        """Take it from the result of a stat call."""
        return cls((status.st_dev, status.st_ino), status.st_size, status.st_mtime_ns)


class OutputTree:
    """Maps the paths under which files are stored to places on this node, and back."""

    def __init__(
        self,
        output: Path,
        code: Path,
        extra_folders: Sequence[Path] = (),
        ignore: Sequence[str] = (),
        inputs: Sequence[str] = (),
    ) -> None:
        self.output = output
        self.extras = {extra.name: extra for extra in extra_folders}
        if len(self.extras) < len(extra_folders):
            raise UsageError(
                "Two folders in 'outputs' end in the same name, so one would hide the other. "
                "Rename one of them."
            )
        output.mkdir(parents=True, exist_ok=True)
        for name, extra in self.extras.items():
            extra.mkdir(parents=True, exist_ok=True)
            if not (output / name).is_symlink():
                (output / name).symlink_to(extra)
        self.roots = {"": output, **self.extras}
        self._real_roots = {name: os.path.realpath(root) for name, root in self.roots.items()}
        if not any(is_within(os.path.realpath(code), root) for root in self._real_roots.values()):
            self.roots[CODE_FOLDER] = code
            self._real_roots[CODE_FOLDER] = os.path.realpath(code)
        self._wanted = Selection(SyncOptions(exclude=ignore))
        self._inputs = [os.path.realpath(path) for path in inputs]

    def locate(self, path: str) -> Path:
        """Where a stored path lies on this node."""
        first, _, rest = path.partition("/")
        return inside(self.roots[first], rest) if first and first in self.roots else inside(self.output, path)

    def relative(self, place: str) -> str | None:
        """The stored path of a place on this node, if it lies in the tree."""
        real = os.path.join(os.path.realpath(os.path.dirname(place)), os.path.basename(place))
        for name, root in sorted(self._real_roots.items(), key=lambda item: -len(item[1])):
            if is_within(real, root):
                return os.path.normpath(os.path.join(name, os.path.relpath(real, root)))
        return None

    def is_private(self, path: str) -> bool:
        """Whether only its owner may read a file, by its own mode or by that of a folder of the script's."""
        first, _, rest = path.partition("/")
        root, own = (self.roots[first], rest) if first in self.roots else (self.output, path)
        with suppress(OSError):  # it has gone
            closed = ClosedFolders(root, root_counts=first in self.extras)
            return closed.hold(own) or is_private_file(root / own)
        return False

    def is_root(self, place: str) -> bool:
        """Whether a folder is one of the tree's own, which is walked under its own name."""
        return os.path.realpath(place) in self._real_roots.values()

    def leaves_out(self, path: str, is_folder: bool) -> bool:
        """Whether this is litter beside the code, or something that `ignore_outputs` names."""
        beside_code = path.startswith(f"{CODE_FOLDER}/")
        own = path[len(CODE_FOLDER) + 1 :] if beside_code else path
        return bool(beside_code and _LITTER.search(own)) or not self._wanted.matches(own + "/" * is_folder)

    def follows(self, path: str) -> bool:
        """Whether what the script writes through this link to a folder is output that nothing else covers."""
        target = os.path.realpath(self.locate(path))
        others = [*self._real_roots.values(), *self._inputs]
        if any(is_within(target, other) or is_within(other, target) for other in others):
            return False
        return not path.startswith(f"{CODE_FOLDER}/") or bool(_OUTPUT_LIKE.search(os.path.basename(path)))

    def link_target(self, path: str) -> str:
        """Where a link leads: as a relative path if that is in the tree, so that it holds on any node."""
        place = self.locate(path)
        target = os.readlink(place)
        within = self.relative(target.rstrip("/")) if os.path.isabs(target) else None
        return os.path.relpath(self.locate(within), place.parent) if within else target


def storable(path: str) -> str:
    """A key for any file name: buckets take only UTF-8, and their listings cannot carry control characters."""
    return re.sub("[\x00-\x1f\udc80-\udcff]", lambda match: f"%{ord(match.group()) & 0xFF:02X}", path)
