"""Sends only the bytes of a save that the bucket lacks: no unchanged block, and no file that another rank sends."""

from __future__ import annotations

import os
import queue
import time
from collections import OrderedDict
from contextlib import suppress
from typing import Callable, Sequence

from jobkit.agent.context import AttemptContext
from jobkit.agent.peers.hub import Message
from jobkit.model.manifest import Manifest, Upload
from jobkit.storage.api import Storage
from jobkit.storage.blocks import KnownBlocks, Original, ReusedParts
from jobkit.storage.location import parse
from jobkit.storage.pool import check_cancelled

_WORTH_COPYING = 1 << 20  # a copy takes five small requests
_ANSWER_SECONDS = 5.0
_LONGEST_PAUSE = 1.0
_MOST_CLAIMS = 20_000


class Sender:
    """Uploads the files of this node's saves. Each becomes an ordinary, whole object."""

    def __init__(self, context: AttemptContext, storage: Storage, restored: Sequence[Manifest] = ()) -> None:
        self._storage = storage
        self._url = context.run.paths.checkpoints
        self._place = parse(self._url)
        self._is_direct = context.platform.shares_bucket()  # a platform may upload as another user
        self._known = KnownBlocks()
        self._failed: set[str] = set()
        self._claims = Claims(context)
        for manifest in sorted(restored, key=lambda manifest: manifest.id):
            for file in manifest.objects:
                self._note(file.key, file.size, Upload(file.sha256, blocks=file.blocks))

    def send(
        self,
        source: str,
        key: str,
        before_publish: Callable[[], None],
        on_bytes: Callable[[int], None],
        private: bool = False,
    ) -> Upload:
        """Store a file under its key in checkpoints/."""
        storage, size, claimed = self._storage, os.path.getsize(source), []

        def find_equal(sha256: str) -> str:
            before_publish()  # a commit takes over a watched file, which is then not sent a second time
            claimed.append(sha256)
            return self._claims.find_or_claim(sha256, self._place.prefix + key)

        parts = None
        if (
            size >= _WORTH_COPYING
            and key not in self._failed
            and storage.bucket(self._place).store.copies_parts
        ):
            parts = ReusedParts(self._known, find_equal)
        upload = None
        try:
            stored = storage.upload_file(
                source,
                f"{self._url}/{key}",
                before_publish=before_publish,
                on_bytes=on_bytes,
                parts=parts,
                private=private and self._is_direct,
            )
            upload = Upload(stored.sha256, blocks=parts.digests if parts else "", size=stored.size)
        finally:
            if parts and parts.has_copied and not upload:  # a store that copies badly must not stop a save
                self._failed.add(key)
            for sha256 in claimed:
                self._claims.settle(sha256, self._place.prefix + key, is_stored=bool(upload))
        self._note(key, size, upload)
        return upload

    def _note(self, key: str, size: int, upload: Upload) -> None:
        if upload.blocks:
            self._known.add(Original(self._place.prefix + key, upload.sha256), size, upload.blocks)


class Claims:
    """Settles who sends a file that several ranks wrote. Node 0 keeps the list, and the first to ask sends."""

    def __init__(self, context: AttemptContext) -> None:
        self._peers = context.peers
        self._is_possible = context.platform.shares_bucket() or context.peers.nodes == 1
        self._patience = context.run.job.timeouts.flush / 2  # the flush sees no progress in a wait
        self._answers: dict[str, queue.SimpleQueue[Message]] = {}
        self._sending: dict[str, str] = {}  # on node 0, keys by SHA-256, as in the next
        self._stored: OrderedDict[str, str] = OrderedDict()
        self._peers.listen("claim", self._answer)
        self._peers.listen("claim answered", self._hear)
        self._peers.listen("claim settled", self._note)

    def find_or_claim(self, sha256: str, key: str) -> str:
        """Wait for another upload of these bytes and return its key. Return nothing if the caller is to send them."""
        answers = self._answers[key] = queue.SimpleQueue()
        began = time.monotonic()
        try:
            with suppress(queue.Empty):
                while self._is_possible:
                    self._peers.broadcast("claim", to=0, sha256=sha256, key=key)
                    answer = answers.get(timeout=_ANSWER_SECONDS)
                    if answer["stored"]:
                        return str(answer["stored"])
                    waited = time.monotonic() - began
                    # Once the attempt is ending, the other node may go before it has finished.
                    if answer["sending"] == key or self._peers.cause or waited > self._patience:
                        break
                    time.sleep(min(_LONGEST_PAUSE, 0.02 + waited / 10))
                    check_cancelled()
        finally:
            del self._answers[key]
        return ""

    def settle(self, sha256: str, key: str, *, is_stored: bool) -> None:
        """Tell node 0 how an upload ended, so that those who wait can copy it or take over."""
        self._peers.broadcast("claim settled", to=0, sha256=sha256, key=key, is_stored=is_stored)

    def _answer(self, claim: Message) -> None:
        sha256, key = claim["sha256"], claim["key"]
        stored = self._stored.get(sha256, "")
        sending = "" if stored else self._sending.setdefault(sha256, key)
        self._peers.broadcast("claim answered", to=claim["node"], key=key, stored=stored, sending=sending)

    def _hear(self, answer: Message) -> None:
        with suppress(KeyError):  # the asker has given up
            self._answers[answer["key"]].put(answer)

    def _note(self, news: Message) -> None:
        sha256, key = news["sha256"], news["key"]
        if self._sending.get(sha256) == key:
            del self._sending[sha256]
        if news["is_stored"]:
            self._stored[sha256] = key  # the newest, which retention removes last
            self._stored.move_to_end(sha256)
            if len(self._stored) > _MOST_CLAIMS:
                self._stored.popitem(last=False)
