"""A private /cache and /tmp for one attempt on one node. It hides old files; it is no security boundary."""

from __future__ import annotations

import dataclasses
import json
import os
import subprocess
import sys
from pathlib import Path
from typing import Iterable, Iterator, Mapping

import jobkit
from jobkit.agent.context import AttemptContext
from jobkit.agent.ranks.setup import Launch, compat_folder
from jobkit.compat import private_root
from jobkit.compat.job_facts import COPIED, Notes
from jobkit.errors import JobkitError
from jobkit.model.resolved_job import looks_like_checkpoint
from jobkit.staging.cache.datasets import cache_root
from jobkit.staging.names import is_within
from jobkit.storage.disk import remove_tree
from jobkit.units import count

PRIVATE = ("/cache", "/tmp")
_PROBE_SECONDS = 60


class Sandbox:
    """Gives the ranks a private /cache and /tmp if the job asks. On ModelArts they have both already."""

    def __init__(self, context: AttemptContext) -> None:
        self._context = context
        self._wanted = context.run.job.sandbox and context.run.backend != "modelarts"
        self._folder = context.workspace.folder / f"private-{context.attempt}"
        self._method = ""
        if self._wanted and context.run.backend == "kubernetes" and os.access("/cache", os.W_OK):
            self._settle_for_the_pod()

    def outside(self, path: Path) -> Path:
        """Where the agent finds what the ranks know as `path`."""
        text = os.path.normpath(path)
        hidden = self._wanted and any(is_within(text, top) for top in PRIVATE)
        if not hidden or any(is_within(text, shared) for shared in self._shared({})):
            return path
        return self._folder / text.lstrip("/")

    def prepare(self) -> None:
        """Make empty folders, and find out how this machine can show them, before any data is staged."""
        if not self._wanted:
            return
        for old in self._folder.parent.glob("private-*"):
            if not (old / "keep").exists():
                remove_tree(old)
        for name in ("cache", "tmp", "root"):
            (self._folder / name).mkdir(parents=True, exist_ok=True)
        self._write_plan({})
        self._method = self._working_method()

    def wrap(self, launches: list[Launch], inputs: Mapping[str, str]) -> list[Launch]:
        """Change the launches so that they start inside the sandbox."""
        if not self._wanted:
            return launches
        self._write_plan(inputs)
        # Without the second, a rank would take the private /cache for jobkit's own.
        variables = {"JOBKIT_SANDBOX": str(self._folder), "JOBKIT_CACHE": str(cache_root())}
        words = tuple(self._command(self._method, []))
        return [dataclasses.replace(one, sandbox=words, env={**variables, **one.env}) for one in launches]

    def close(self, all_sent: bool) -> None:
        """Free the disk, but never of results that exist nowhere else."""
        if not self._folder.exists():
            return
        if not all_sent:
            (self._folder / "keep").touch()
            return
        kept = self._folder.with_name(f"unshipped-{self._context.attempt}")
        strays = [path.relative_to(self._folder) for path in self._unshipped_checkpoints()]
        for path in strays:
            (kept / path).parent.mkdir(parents=True, exist_ok=True)
            os.replace(self._folder / path, kept / path)
        if strays:
            self._context.notify(
                f"The script left {count(len(strays), 'checkpoint')} such as /{strays[0]} where nothing is "
                f"shipped: see {kept}. Add the folder to 'outputs'."
            )
        remove_tree(self._folder)

    def _settle_for_the_pod(self) -> None:
        """Most clusters forbid namespaces inside a Pod, which has both folders to itself anyway."""
        try:
            self.prepare()
        except (JobkitError, OSError):
            self._wanted = False
            remove_tree(self._folder)
            self._context.notify(
                "This Pod forbids a sandbox, so the script gets the Pod's own /cache and /tmp. "
                "Marker files there can outlast a restart."
            )

    def _write_plan(self, inputs: Mapping[str, str]) -> None:
        binds = {path: path for path in self._shared(inputs)}
        binds["/tmp"] = str(self._folder / "tmp")
        links: dict[str, str] = {}
        # Through a link, a path's real name is the one that the agent knows, and hard links work.
        holds_shared = any(is_within(path, "/cache") for path in binds)
        (binds if holds_shared else links)["/cache"] = str(self._folder / "cache")
        plan = {"root": str(self._folder / "root"), "binds": binds, "links": links}
        (self._folder / "plan.json").write_text(json.dumps(plan))

    def _shared(self, inputs: Mapping[str, str]) -> set[str]:
        """The entries of the machine's own /cache and /tmp that the job cannot do without."""
        run = self._context.run
        urls = [run.url, *run.job.data_urls]
        named = [
            part
            for name, value in os.environ.items()
            if not name.endswith("PWD")
            for part in value.split(":")
        ]
        own = [str(cache_root() / "jobkit"), jobkit.__file__, sys.executable, sys.prefix, *sys.path]
        paths = [url[len("file://") :] if url.startswith("file://") else url for url in urls]
        return set(_top_entries([*paths, *inputs.values(), *named, *own]))

    def _working_method(self) -> str:
        refusals = []
        for method in private_root.METHODS:
            command = self._command(method, [sys.executable, "-I", "-S", "-c", "open('/cache/.probe', 'x')"])
            try:
                probe = subprocess.run(
                    command, cwd=self._folder, capture_output=True, text=True, timeout=_PROBE_SECONDS
                )
            except subprocess.TimeoutExpired:
                refusals.append(f"{method}: no answer")
                continue
            if probe.returncode == 0:
                (self._folder / "cache" / ".probe").unlink()
                return method
            refusals.append(f"{method}: {''.join(probe.stderr.strip().splitlines()[-1:])}")
        raise JobkitError(
            f"'sandbox: true' needs a private /cache and /tmp, and this machine forbids them ({'; '.join(refusals)}). "
            "On Linux, install bubblewrap or allow user namespaces (sysctl user.max_user_namespaces). "
            "Otherwise remove 'sandbox', and run each node in a container of its own with a writable /cache."
        )

    def _command(self, method: str, command: list[str]) -> list[str]:
        plan = str(self._folder / "plan.json")
        return [sys.executable, "-I", "-S", private_root.__file__, method, plan, *command]

    def _unshipped_checkpoints(self) -> list[Path]:
        """Those outside 'outputs' that were written after any copy to or from their folder."""
        context, job = self._context, self._context.run.job
        copies = Notes(str(compat_folder(context.workspace.control)), COPIED).all()
        safe = [(Path(os.path.expanduser(folder)), float("inf")) for folder in job.outputs]
        safe += [(Path(note["path"]), note["time"]) for note in copies]
        safe_until = [(os.path.realpath(self.outside(path)), time) for path, time in safe]
        found = []
        for parent, _, files in os.walk(self._folder):
            names = (name for name in files if looks_like_checkpoint(name, job.checkpoints.patterns))
            for path in (Path(parent, name) for name in names):
                real, written = os.path.realpath(path), path.lstat().st_mtime
                if not path.is_symlink() and not any(
                    is_within(real, folder) and written <= time for folder, time in safe_until
                ):
                    found.append(path)
        return sorted(found)


def _top_entries(paths: Iterable[str]) -> Iterator[str]:
    for path in (path for path in paths if path.startswith("/")):
        for parts in (Path(os.path.normpath(path)).parts, Path(os.path.realpath(path)).parts):
            entry = os.path.join(*parts[:3])
            if os.path.dirname(entry) in PRIVATE and os.path.exists(entry):
                yield entry
