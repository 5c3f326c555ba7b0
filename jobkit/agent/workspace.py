"""A node's folder for one run: its code, its output, and the agent's own files."""

from __future__ import annotations

import os
import shutil
import signal
import tarfile
import time
import uuid
from contextlib import suppress
from pathlib import Path

from jobkit.agent import processes
from jobkit.model.run import Run
from jobkit.runstore.checkpoints import inside
from jobkit.staging.cache.datasets import cache_root
from jobkit.storage.disk import discard, make_private_folder, remove_tree

KEYS_FILE = "keys.json"  # in the control folder
_HANDOVER_SECONDS = 20.0
_EARLIER = "earlier"
_EARLIER_SECONDS = 24 * 3600.0


class Workspace:
    """The folders of one run on one node."""

    def __init__(self, run: Run, node: int) -> None:
        self.folder = cache_root() / "jobkit" / "runs" / run.id / f"node-{node}"
        self.code = self.folder / "code"
        self.output = self.folder / "output"
        self.control = self.folder / "control"
        self._owner = self.folder / "agent"
        self.unsent = self.folder / "unsent"  # lists what has not reached the bucket
        self._earlier = self.folder / _EARLIER  # what attempts left, until a restore has taken its pick
        self._save_seconds = run.job.timeouts.save

    def take_over(self) -> None:
        """End the agent and ranks that an earlier start left in this container: they hold the devices."""
        # The job's code runs from here, and its files hold secrets.
        make_private_folder(self.folder.parent)
        if self.folder.is_symlink():
            self.folder.unlink()
        self.folder.mkdir(parents=True, exist_ok=True)
        with suppress(FileNotFoundError, ValueError, IndexError):
            self._end_agent(self._owner.read_text())
        processes.kill_all(lambda: processes.started_with("JOBKIT_CONTROL", f"{self.folder}/"))
        with suppress(OSError):  # a full disk is reported by the attempt, which can record it
            self._owner.write_text(processes.identity(os.getpid()) or "")
        self._sweep_other_runs()

    def begin_attempt(self, attempt: int) -> None:
        """Start with empty folders: a file left on the disk may be cut short."""
        self.control = self.folder / f"control-{attempt}"
        if self.unsent.exists():  # the list could not be read, so nothing was sent
            for folder in filter(Path.exists, (self.output, self.code)):
                folder.rename(f"{folder}-unsent-{uuid.uuid4().hex[:8]}")
            self.unsent.unlink()
        self._clear()
        self.control.mkdir(parents=True)

    def unsent_lists(self) -> dict[int, Path]:
        """The run's lists on this disk, by the number that the node had when it left one."""
        lists = (path for path in self.folder.parent.glob("node-*/unsent") if not path.parent.is_symlink())
        return {int(path.parent.name.partition("-")[2]): path for path in lists}

    def forget_unsent(self, unsent: Path) -> None:
        """Remove a list that has been sent. The folder of another node's number has no other use here."""
        unsent.unlink()
        if unsent != self.unsent:
            remove_tree(unsent.parent)

    def earlier_versions(self, place: Path) -> list[Path]:
        """Where the file that an earlier attempt wrote at `place` may lie now, the newest first."""
        if self.folder not in place.parents:
            return [place]
        kept = sorted(self._earlier.glob("*"), reverse=True)
        return [*(folder / place.relative_to(self.folder) for folder in kept), place]

    def drop_earlier(self) -> None:
        """Remove what earlier attempts left."""
        remove_tree(self._earlier)

    def unpack_code(self, bundle: Path) -> None:
        """Unpack the user's code from the bundle."""
        self.code.mkdir(exist_ok=True)
        with tarfile.open(bundle) as tar:
            links = []
            for member in (member for member in tar if member.name.startswith("code/")):
                target = inside(self.folder, member.name)
                (target if member.isdir() else target.parent).mkdir(parents=True, exist_ok=True)
                content = tar.extractfile(member) if member.isfile() else None
                if content:
                    with target.open("wb") as file:
                        shutil.copyfileobj(content, file)
                    target.chmod(member.mode & 0o777 | 0o600)
                elif member.issym():
                    links.append((target, member.linkname))
            for target, destination in links:  # last, so that nothing is written through one
                target.symlink_to(destination)

    def answer_to_other_nodes_paths(self, nodes: int) -> None:
        """A restored file may hold a path from the node that wrote it, so let that lead to this node's copy."""
        for node in range(nodes):
            with suppress(FileExistsError):
                (self.folder.parent / f"node-{node}").symlink_to(self.folder.name)

    def clean_up(self) -> None:
        """Clear the attempt's folders, unless they hold what the bucket lacks."""
        discard(str(self.control / KEYS_FILE))
        if not self.unsent.exists():
            self._clear()

    def leave(self, *, may_return: bool) -> None:
        """Free the disk, but for what a restart on this node could use."""
        with suppress(OSError):
            if self._owner.read_text() == (processes.identity(os.getpid()) or ""):
                if not may_return:
                    self.drop_earlier()
                self._owner.unlink()
                self.folder.rmdir()
                for alias in self.folder.parent.iterdir():
                    if alias.is_symlink() and os.readlink(alias) == self.folder.name:
                        alias.unlink()
                self.folder.parent.rmdir()

    def _clear(self) -> None:
        """Set the output aside, with the code beside which a script may save, and remove the rest."""
        kept = self._earlier / str(time.time_ns())
        for folder in filter(Path.exists, (self.output, self.code)):
            with suppress(OSError):  # on a full disk it is removed
                kept.mkdir(parents=True, exist_ok=True)
                folder.rename(kept / folder.name)
        for folder in (self.output, self.code, *self.folder.glob("control*")):
            remove_tree(folder)

    def _sweep_other_runs(self) -> None:
        """A run that was to restart may never have come back to this node."""
        for folder in self.folder.parent.parent.iterdir():
            with suppress(OSError):  # another user's
                for earlier in (
                    list(folder.glob(f"node-*/{_EARLIER}")) if folder != self.folder.parent else ()
                ):
                    if time.time() - earlier.stat().st_mtime > _EARLIER_SECONDS:
                        remove_tree(earlier)

    def _end_agent(self, identity: str) -> None:
        pid = int(identity.split()[0])

        def alive() -> list[int]:
            return [pid] if pid != os.getpid() and processes.identity(pid) == identity else []

        processes.send(alive(), signal.SIGTERM)
        processes.send(alive(), signal.SIGCONT)
        deadline = time.monotonic() + self._save_seconds + _HANDOVER_SECONDS
        while alive() and time.monotonic() < deadline:
            time.sleep(0.05)
        processes.kill_all(alive)
