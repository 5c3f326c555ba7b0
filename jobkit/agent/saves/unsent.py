"""What an attempt could not upload stays on its node with a list, and the next attempt sends it first."""

from __future__ import annotations

import dataclasses
from contextlib import suppress
from dataclasses import dataclass, field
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
    unsent = Unsent(0, completed=False)
    with suppress(FileNotFoundError, CorruptError):
        unsent = records.load(Unsent, context.workspace.unsent.read_bytes(), str(context.workspace.unsent))
    sender = Sender(context, context.storage)
    context.gather("unsent listening", None)  # node 0 must hear the claims
    uploads, sent_all = context.interruptibly(lambda: _send(context, sender, unsent))
    own = {"attempt": unsent.attempt, "done": unsent.completed and sent_all}
    shared = {key: dataclasses.asdict(upload) for key, upload in uploads.items()}
    answers = context.gather("unsent", {**own, "uploads": shared}).values()
    known = {
        key: records.from_dict(Upload, upload)
        for answer in answers
        for key, upload in answer["uploads"].items()
    }
    context.interruptibly(lambda: _publish(context, unsent.manifests, known))
    context.gather("unsent published", None)
    if unsent.attempt:
        context.workspace.unsent.unlink()
        context.notify(f"Sent what attempt {unsent.attempt} had left on node {context.node}.")
    is_asked_back = context.run.submission.resume_from is not None
    return not is_asked_back and all(
        answer["done"] and answer["attempt"] == unsent.attempt for answer in answers
    )


def _send(context: AttemptContext, sender: Sender, unsent: Unsent) -> tuple[dict[str, Upload], bool]:
    """Returns the uploads of saves' files by key, and whether every file was still as it had been left."""
    count = context.byte_counter("unsent files", sum(held.size for held in unsent.files.values()))
    saves, uploads = f"{context.run.paths.checkpoints}/", {}

    def send(url: str) -> bool:
        held = unsent.files[url]
        try:
            held.require_unchanged()
        except (ChangedError, OSError):
            return False
        if url.startswith(saves):
            key = url[len(saves) :]
            uploads[key] = send_member(context, sender, held, key, count)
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
