"""What an attempt could not upload stays on its node with a list, and the next attempt sends it first."""

from __future__ import annotations

import copy
import dataclasses
import functools
from contextlib import suppress
from dataclasses import dataclass, field
from pathlib import Path
from typing import Dict, List

from jobkit.agent.context import AttemptContext
from jobkit.agent.saves.describing import without_copies
from jobkit.agent.saves.unchanged import Sender
from jobkit.agent.saves.uploads import HeldFile, send_member
from jobkit.agent.shipping.outputs import send_output
from jobkit.errors import ChangedError, CorruptError
from jobkit.model import records
from jobkit.model.manifest import Manifest, Upload
from jobkit.runstore.checkpoints import PARALLEL_FILES, CheckpointStore
from jobkit.runstore.streams import UnsentStream, send_rest
from jobkit.storage.disk import is_private_file
from jobkit.storage.pool import map_in_threads


@dataclass
class Unsent:
    """All that one node still owes the bucket."""

    attempt: int
    completed: bool  # training ended well, and nothing but the upload failed
    files: Dict[str, HeldFile] = field(default_factory=dict)  # by URL
    streams: List[UnsentStream] = field(default_factory=list)
    manifests: List[Manifest] = field(default_factory=list)  # on node 0


def keep_unsent(context: AttemptContext, unsent: Unsent) -> None:
    """Write the list. While it exists, nothing clears the node's folder."""
    with suppress(OSError):
        context.workspace.unsent.touch()
        for url, held in unsent.files.items():
            with suppress(OSError):  # a file that has gone is not sent
                held.search(context, url)
        context.workspace.unsent.write_bytes(records.dump(unsent))


def send_unsent(context: AttemptContext) -> bool:
    """Upload what the last attempt left on the nodes. Returns whether that was all that the run lacked."""
    if context.attempt == 1:
        return False
    lists = _share_out(context)
    sender = Sender(context, context.storage)
    context.gather("unsent listening", None)  # node 0 must hear the claims
    shared, finished = {}, []
    for node, (_, unsent) in lists.items():
        as_then = copy.copy(context)  # an output's note of its secrets is stored by the node's number
        as_then.node = node
        uploads, sent_all = context.interruptibly(functools.partial(_send, as_then, sender, unsent))
        shared.update({key: dataclasses.asdict(upload) for key, upload in uploads.items()})
        finished.append((node, unsent.attempt, unsent.completed and sent_all))
    answers = context.gather("unsent", {"finished": finished, "uploads": shared}).values()
    known = {
        key: records.from_dict(Upload, upload)
        for answer in answers
        for key, upload in answer["uploads"].items()
    }
    manifests = [manifest for _, unsent in lists.values() for manifest in unsent.manifests]
    context.interruptibly(lambda: _publish(context, manifests, known))
    context.gather("unsent published", None)
    for node, (path, unsent) in lists.items():
        context.workspace.forget_unsent(path)
        context.notify(f"Sent what attempt {unsent.attempt} had left on node {node}.")
    sent = [entry for answer in answers for entry in answer["finished"]]
    last = max((attempt for _, attempt, _ in sent), default=0)
    done = {node for node, attempt, is_done in sent if is_done and attempt == last}
    return context.run.submission.resume_from is None and done == set(range(context.peers.nodes))


def _share_out(context: AttemptContext) -> dict[int, tuple[Path, Unsent]]:
    """The lists that this node is to send. A scheduler may number the same machines in another order.

    Nodes may also share a disk, so a list goes to the node of its number, or else to the lowest that sees it.
    """
    found = {}
    for node, path in context.workspace.unsent_lists().items():
        with suppress(FileNotFoundError, CorruptError):
            found[node] = path, records.load(Unsent, path.read_bytes(), str(path))
    seen = context.gather("unsent found", [[node, unsent.attempt] for node, (_, unsent) in found.items()])

    def sender_of(node: int, attempt: int) -> int:
        seeing = [other for other in seen if [node, attempt] in seen[other]]
        return node if node in seeing else min(seeing)

    return {node: pair for node, pair in found.items() if sender_of(node, pair[1].attempt) == context.node}


def _send(context: AttemptContext, sender: Sender, unsent: Unsent) -> tuple[dict[str, Upload], bool]:
    """Returns the uploads of saves' files by key, and whether every file was still as it had been left."""
    count = context.byte_counter("unsent files", sum(held.size for held in unsent.files.values()))
    saves, uploads = f"{context.run.paths.checkpoints}/", {}

    def is_outdated(url: str, held: HeldFile) -> bool:
        """An attempt on other machines may have stored this output since."""
        stored = context.storage.stat(url) if unsent.attempt < context.attempt - 1 else None
        return bool(stored and stored.modified > held.mtime_ns / 1e9)

    def send(url: str) -> bool:
        held = unsent.files[url]
        try:
            held.require_unchanged()
        except (ChangedError, OSError):
            return False
        if url.startswith(saves):
            key = url[len(saves) :]
            uploads[key] = send_member(context, sender, held, key, count)
        elif is_outdated(url, held):
            return False
        else:
            send_output(
                context,
                context.storage,
                held.source,
                held.search(context, url, count),
                url,
                held.require_unchanged,
                count,
                held.private or is_private_file(held.source),
            )
        return True

    sent = map_in_threads(send, list(unsent.files), PARALLEL_FILES)
    for stream in unsent.streams:
        send_rest(context.storage, stream)
    return uploads, all(sent)


def _publish(context: AttemptContext, manifests: list[Manifest], uploads: dict[str, Upload]) -> None:
    store = CheckpointStore(context.storage, context.run)
    for manifest in manifests:
        files = [file.stored_as(uploads.get(file.key)) for file in manifest.files]
        if all(file.sha256 or file.link for file in files):
            store.publish(dataclasses.replace(manifest, files=without_copies(files)))
