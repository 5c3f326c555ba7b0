"""Takes the Python stack of every rank on every node."""

from __future__ import annotations

import dataclasses
import os
import re
import signal
import threading
import time
import uuid
from typing import Any, Callable

from jobkit.agent import processes
from jobkit.agent.context import AttemptContext
from jobkit.agent.peers.hub import Message
from jobkit.agent.ranks.scripts import Script, Scripts
from jobkit.model import records
from jobkit.model.stacks import Frame, RankStack

_HEADER = b"Stack (most recent call first):\n"
_FRAME = re.compile(r'^  File "(.*)", line (\d+|\?+) in (.*)\n', re.M)
_ESCAPE = re.compile(r"\\(x[0-9a-f]{2}|u[0-9a-f]{4}|U[0-9a-f]{8})")
_WAITS_FOR_CHILDREN = ("/subprocess.py", "/torch/multiprocessing/spawn.py")
_PROCESS_SECONDS = 2.0
_NODE_SECONDS = 10.0


@dataclasses.dataclass
class Survey:
    """What the nodes said about their processes."""

    stacks: list[RankStack]
    leftovers: list[str]  # what still runs on the nodes whose ranks have all exited
    ranks_run: bool  # whether any process that jobkit started itself still runs
    silent_nodes: list[int]


class Stacks:
    """Answers other nodes' questions about this node's ranks, and asks them about theirs."""

    def __init__(
        self, context: AttemptContext, scripts: Scripts, leftovers: Callable[[], list[str] | None]
    ) -> None:
        """`leftovers` names what the ranks left running, and gives None until they have exited."""
        self.casualties: list[Script] = []  # ended by their launcher, after another worker had failed
        self._context = context
        self._scripts = scripts
        self._leftovers = leftovers
        self._answers: dict[str, dict[int, Any]] = {}
        context.peers.listen("where", self._hear_question)
        context.peers.listen("here", self._hear_answer)

    def trainers(self) -> list[Script]:
        """The running Python processes that are ranks, or the launchers while there are none."""
        scripts = self._working()
        ranks = [
            script
            for script in scripts
            if not script.program.is_launcher
            and (not script.owner or script.owner.program.is_launcher or script.owner.rank != script.rank)
        ]
        return ranks or scripts

    def note_now(self) -> None:
        """Have the ranks write their stacks at once, because a launcher is about to end them."""
        for script in self.trainers():
            self._scripts.ask_for_stack(script)

    def take(self, patience: float = _PROCESS_SECONDS) -> dict[Script, list[Frame]]:
        """The stacks of this node's ranks and their children. One that does not answer in time is left out."""
        written = {script: script.written for script in self._working() if script.connection}
        for script in written:
            self._scripts.ask_for_stack(script)
        taken: dict[Script, list[Frame]] = {}
        deadline = time.monotonic() + patience
        while written and time.monotonic() < deadline:
            time.sleep(0.01)
            for script, before in list(written.items()):
                # The signal is blocked for as long as its handler writes.
                if script.ended or (
                    script.written > before and not processes.blocks(script.pid, signal.SIGURG)
                ):
                    self._scripts.update()
                    taken[script] = self._frames(script)
                    del written[script]
        return taken

    def survey(self) -> Survey:
        """Ask every node, this one included, and wait a bounded time for their answers."""
        peers, token = self._context.peers, uuid.uuid4().hex
        answers = self._answers[token] = {}
        peers.broadcast("where", token=token)
        deadline = time.monotonic() + _NODE_SECONDS
        while len(answers) < peers.nodes and time.monotonic() < deadline and peers.cause is None:
            time.sleep(0.01)
        del self._answers[token]
        given = [answers[node] for node in sorted(answers)]
        return Survey(
            [records.from_dict(RankStack, stack) for answer in given for stack in answer["stacks"]],
            [name for answer in given for name in answer["leftovers"] or []],
            any(answer["leftovers"] is None for answer in given),
            [node for node in range(peers.nodes) if node not in answers],
        )

    def _working(self) -> list[Script]:
        named = self._context.run.job.processes
        running = (script for script in self._scripts.running() if script.program.is_python)
        return [
            script for script in running if script.rank is not None and not script.program.is_helper(named)
        ]

    def _hear_question(self, message: Message) -> None:
        threading.Thread(target=self._answer, args=(message["node"], message["token"]), daemon=True).start()

    def _hear_answer(self, message: Message) -> None:
        self._answers.get(message["token"], {})[message["node"]] = message

    def _answer(self, asker: int, token: str) -> None:
        taken, node = self.take(), self._context.node
        shown: list[Script] = []
        for script in self.trainers():
            children = [one for one in taken if one.owner is script and "_tracker" not in one.program.target]
            waits = any(frame.file.endswith(_WAITS_FOR_CHILDREN) for frame in taken.get(script, []))
            shown += (
                [one for one in children if not one.program.is_launcher] if waits and children else [script]
            )
        stacks = [RankStack(node, script.rank, taken.get(script, [])) for script in dict.fromkeys(shown)]
        stacks += [RankStack(node, script.rank, self._frames(script)) for script in self.casualties]
        self._context.peers.broadcast(
            "here",
            to=asker,
            token=token,
            stacks=list(map(dataclasses.asdict, stacks)),
            leftovers=self._leftovers(),
        )

    def _frames(self, script: Script) -> list[Frame]:
        text = script.text.rpartition(_HEADER)[2].decode("ascii", "replace")
        text = _ESCAPE.sub(lambda escape: chr(int(escape.group(1)[1:], 16)), text)
        text = self._context.masked(text)
        return [
            Frame(self._shortened(file), int(line) if line.isdigit() else 0, function)
            for file, line, function in _FRAME.findall(text)
        ]

    def _shortened(self, file: str) -> str:
        code, file = self._context.workspace.code, os.path.normpath(file)
        for folder in (f"{code}/", f"{os.path.realpath(code)}/"):
            if file.startswith(folder):
                return file[len(folder) :]
        return file
