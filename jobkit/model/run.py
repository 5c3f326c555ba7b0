"""The records of a run and where they lie in the bucket: the whole contract between client and agent."""

from __future__ import annotations

import hashlib
import re
from dataclasses import dataclass, field
from typing import Any, Dict, List, Optional

from jobkit.model.resolved_job import ResolvedJob
from jobkit.model.stacks import RankStack
from jobkit.model.states import FailureKind, RunState
from jobkit.model.usage import Usage

# An agent that exits with this asks its scheduler to start it again (EX_TEMPFAIL).
RESTART_EXIT_CODE = 75
# Not 0, or a scheduler would start the jobs that depend on a cancelled one.
CANCELLED_EXIT_CODE = 76
# Node 0 rewrites an attempt's summary at least this often.
HEARTBEAT_SECONDS = 10.0
# A secret of each submission with several nodes: their private key and its certificate, as base64 of PEM.
PEER_KEY_VARIABLE = "JOBKIT_PEER_KEY"


@dataclass(frozen=True)
class Change:
    """One thing that `jobkit resume` has changed, with --set or --code."""

    key: str  # a dotted name in the resolved job, or code, wheels, git.commit or git.dirty
    before: Any
    after: Any


@dataclass(frozen=True)
class GitState:
    """The repository that held a run's code, when the run was submitted."""

    commit: str
    dirty: bool  # it had changed or untracked files


@dataclass(frozen=True)
class Submission:
    """One hand-over to a scheduler. `jobkit resume` adds another."""

    number: int
    first_attempt: int
    created: float
    token: str  # tells this submission's nodes from any other's
    handle: Dict[str, Any] = field(default_factory=dict)  # the backend's; empty until it has answered
    problem: Optional[str] = None  # why the backend did not take it
    resume_from: Optional[str] = None  # a checkpoint's id: later ones of earlier submissions are ignored
    refresh_inputs: bool = False  # from here on, the run reads its inputs as they are now
    worker: Optional[str] = None  # the id of the sweep's worker that runs it, in place of a job of its own
    # Handles that the scheduler must see succeed.
    waits_for: List[Dict[str, Any]] = field(default_factory=list)
    changes: List[Change] = field(default_factory=list)  # the run's `job` is as these have left it
    mended: List[str] = field(default_factory=list)  # the files of the code that `resume --code` has changed


@dataclass(frozen=True)
class StopEarly:
    """How a worker judges its trials."""

    by: Optional[str]
    goal: Optional[str]
    workers: int  # how many the sweep had when this one was recorded


@dataclass(frozen=True)
class Run:
    """A job that was submitted, with each of its hand-overs to a scheduler."""

    id: str
    url: str
    created: float
    job: ResolvedJob
    code: str  # the bundle's digest
    backend: str
    submissions: List[Submission]
    jobkit_version: str = ""
    after: List[str] = field(default_factory=list)
    # A sweep's worker has a record like a run's, so that any backend takes it. Only a worker has these two.
    trials: List[str] = field(default_factory=list)
    stop_early: Optional[StopEarly] = None
    labels: Dict[str, str] = field(default_factory=dict)
    packages: str = ""  # the digest of the wheels' archive. Release 0.1.0 kept them in the bundle
    user: str = ""
    git: Optional[GitState] = None
    code_folder: str = ""  # where the code lay on the machine that sent it

    @property
    def submission(self) -> Submission:
        return self.submissions[-1]

    @property
    def paths(self) -> RunPaths:
        return RunPaths(self.url)

    def listing(self, name: str) -> str:
        """Where node 0 stores what an input holds: its listing, or the manifest of a checkpoint."""
        since = max((one.number for one in self.submissions if one.refresh_inputs), default=1)
        suffix = "json" if self.job.inputs[name].is_from_run else "jsonl.gz"
        return f"{self.url}/listings/{since}/{name}.{suffix}"

    @property
    def shares_inputs_with(self) -> str | None:
        """The sweep whose data this trial reads, unless it was told to go on with today's."""
        return None if any(one.refresh_inputs for one in self.submissions) else self.labels.get("sweep")

    def sweep_listing(self, source: str, kind: str) -> str | None:
        """The folder in which that sweep's trials agree on what a source holds. `kind` names its sort of versions."""
        sweep = self.shares_inputs_with
        if not sweep:
            return None
        name = hashlib.sha256(ascii(source).encode()).hexdigest()[:16]
        return f"{RunPaths.in_bucket(self.paths.bucket, sweep).url}/listings/{name}-{kind}"


@dataclass(frozen=True)
class Cause:
    """Why an attempt ended early."""

    kind: FailureKind
    message: str
    node: Optional[int] = None
    rank: Optional[int] = None
    exit_code: Optional[int] = None
    last_lines: List[str] = field(default_factory=list)
    stacks: List[RankStack] = field(default_factory=list)  # where the ranks were, for a hang


@dataclass(frozen=True)
class AttemptStart:
    """Written by node 0. Its presence fences off the agents of earlier attempts."""

    attempt: int
    time: float


@dataclass(frozen=True)
class AttemptResult:
    """Written by node 0, last."""

    attempt: int
    time: float
    cause: Optional[Cause]  # None for a success
    final: bool  # no further attempt follows
    metrics: Dict[str, Optional[float]] = field(default_factory=dict)
    flush_problems: List[str] = field(default_factory=list)
    restarts_used: Optional[int] = None  # since an attempt last resumed and got further

    @property
    def state(self) -> RunState:
        if not self.final:
            return RunState.QUEUED
        return self.cause.kind.state if self.cause else RunState.SUCCEEDED


@dataclass
class Phase:
    """A stretch of an attempt on one node."""

    name: str  # staging, running or flushing
    start: float
    end: Optional[float] = None


@dataclass(frozen=True)
class SavedMoment:
    """When a checkpoint was made. Its manifest may have expired by the time that this is needed."""

    attempt: int
    time: float
    step: Optional[int] = None


@dataclass
class NodeStatus:
    """One node's view of one attempt."""

    attempt: int
    node: int
    host: str
    time: float
    phases: List[Phase] = field(default_factory=list)
    progress: Optional[Dict[str, Any]] = None
    inputs: Dict[str, Dict[str, Any]] = field(default_factory=dict)
    restored: Optional[str] = None  # the checkpoint that was put back for the script
    resumed_from: Optional[str] = None  # the restored checkpoint that the script read; only node 0 says
    resumed_at: Optional[SavedMoment] = None  # when that checkpoint was made
    metrics: Dict[str, Optional[float]] = field(default_factory=dict)
    quiet_for: float = 0.0  # seconds since the script last showed life
    notices: List[str] = field(default_factory=list)
    cause: Optional[Cause] = None
    leading_save: str = ""  # the id of the newest checkpoint to resume from that node 0 has published
    usage: Optional[Usage] = None

    @property
    def has_ended(self) -> bool:
        """Whether this is the node's last word on the attempt."""
        return bool(self.phases) and self.phases[-1].end is not None


@dataclass(frozen=True)
class AttemptSummary:
    """What node 0 has heard of all nodes, by its own clock. It is the heartbeat, and all that a follower polls."""

    time: float
    nodes: List[NodeStatus]
    closed: bool = False  # node 0 will not write it again
    first_page: int = 0  # the feed's earlier pages hold only what the nodes have since stored themselves
    pages: int = 0  # how many the feed has had


@dataclass(frozen=True)
class Piece:
    """The text with which a stream reaches the offset `end`. Without text, it is to be read from the stream."""

    end: int
    text: str

    @classmethod
    def of(cls, end: int, data: bytes) -> Piece:
        """Make a piece of any bytes, UTF-8 or not."""
        return cls(end, data.decode("utf-8", "surrogateescape"))

    @property
    def data(self) -> bytes:
        return self.text.encode("utf-8", "surrogateescape")


@dataclass(frozen=True)
class FeedPage:
    """What all nodes have added to their streams since the page before, by the streams' names."""

    number: int
    pieces: Dict[str, Piece]


@dataclass(frozen=True)
class OutputLinks:
    """The symbolic links among a node's plain outputs, which a bucket cannot hold as objects."""

    targets: Dict[str, str]


@dataclass(frozen=True)
class CancelRequest:
    """The client's request to stop a submission."""

    time: float


@dataclass(frozen=True)
class RunPaths:
    """Names every object of a run."""

    url: str

    @classmethod
    def in_bucket(cls, bucket: str, run_id: str) -> RunPaths:
        """The paths of the run with this id."""
        return cls(f"{bucket.rstrip('/')}/runs/{run_id}")

    @property
    def bucket(self) -> str:
        return self.url.rsplit("/", 2)[0]

    @property
    def record(self) -> str:
        return f"{self.url}/run.json"

    @property
    def output(self) -> str:
        return f"{self.url}/output"

    @property
    def checkpoints(self) -> str:
        return f"{self.url}/checkpoints"

    @property
    def attempts(self) -> str:
        return f"{self.url}/attempts"

    def code(self, digest: str) -> str:
        """A bundle, which runs share."""
        return f"{self.bucket}/code/{digest}"

    def packages(self, digest: str) -> str:
        """An archive of wheels, which runs share."""
        return f"{self.bucket}/packages/{digest}"

    def cancel(self, submission: int) -> str:
        """The request to stop a submission."""
        return f"{self.url}/cancel-{submission}.json"

    @property
    def scoreboard(self) -> str:
        """A worker's `Scoreboard`."""
        return f"{self.url}/scoreboard.json"

    @property
    def stacks_request(self) -> str:
        return f"{self.url}/stacks-request.json"

    @property
    def stacks(self) -> str:
        return f"{self.url}/stacks.json"

    def node_output(self, node: int) -> str:
        """A node's plain outputs. Each node has its own folder, so that every object has one writer."""
        return f"{self.output}/{NODE_FOLDER_PREFIX}{node}" if node else self.output

    def links(self, node: int) -> str:
        """A node's `OutputLinks`."""
        return f"{self.url}/links-{node}.json"

    def attempt(self, attempt: int) -> str:
        """The folder of one attempt's records."""
        return f"{self.attempts}/{attempt}"

    def start(self, attempt: int) -> str:
        """An attempt's `AttemptStart`."""
        return f"{self.attempt(attempt)}/start.json"

    def result(self, attempt: int) -> str:
        """An attempt's `AttemptResult`."""
        return f"{self.attempt(attempt)}/result.json"

    def status(self, attempt: int, node: int) -> str:
        """A node's `NodeStatus`, which it stores itself at the end, and while it is without node 0."""
        return f"{self.attempt(attempt)}/node-{node}.json"

    def summary(self, attempt: int) -> str:
        """An attempt's `AttemptSummary`. Release 0.1.0 wrote none."""
        return f"{self.attempt(attempt)}/summary.json"

    def feed(self, attempt: int, slot: int) -> str:
        """One `FeedPage`."""
        return f"{self.attempt(attempt)}/feed/{slot}.json"

    def stream(self, attempt: int, name: str) -> str:
        """The folder of the stream that `log_stream` or `metric_stream` names."""
        return f"{self.attempt(attempt)}/{name}"


NODE_FOLDER_PREFIX = "@node"
IN_NODE_FOLDER = re.compile(rf"{NODE_FOLDER_PREFIX}(\d+)/(.+)", re.DOTALL)  # the node, and the path below
SCHEDULER_LOG = "scheduler"


def rank_log(rank: int) -> str:
    """The name of a rank's log."""
    return f"rank-{rank}"


def log_stream(log: str) -> str:
    """The name of the stream that holds a log."""
    return f"logs/{log}"


def metric_stream(node: int) -> str:
    """The name of the stream that holds a node's metrics."""
    return f"metrics/node-{node}"
