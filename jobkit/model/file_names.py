"""What the name of a file in the output folder says about it.

A name sorts files into kinds and tells which belong together. It never proves that a save is whole.
"""

from __future__ import annotations

import functools
import posixpath
import re
from typing import NamedTuple, Pattern, Sequence

from jobkit.model.resolved_job import CHECKPOINT_PATTERNS, looks_like_checkpoint

CODE_FOLDER = "@code"  # what a script wrote beside its code is stored under this name
UNCONFIRMED_SUFFIX = ".unconfirmed"
SCRIPT_SUFFIXES = (".py", ".sh")
CONFIG_SUFFIXES = (".yaml", ".yml", ".json", ".toml", ".cfg", ".ini")


def _words(alternatives: str) -> Pattern[str]:
    return re.compile(rf"(?<![a-z])(?:{alternatives})(?![a-z])", re.IGNORECASE)


_COUNTER_WORDS = "checkpoint|epoch|ep|step|steps|iter|iteration|round|episode|update"
_VAGUE_WORDS = "ckpt|model|net|save|snapshot|state|weights|opt|optim|optimizer"
_RANK_WORDS = "rank|device|gpu|npu|card|node|worker|shard|part|train_parallel|rng_state|random_states"
_PART_WORDS = "layer|expert|stage|block|chunk|fold|seed|lr|trial|task|custom_checkpoint|world_size"
_NUMBERS = re.compile(
    rf"(?<![a-z])(?:{_RANK_WORDS})[-_]?(?P<rank>\d+)|__(?P<shard>\d+)_\d+(?=\.distcp)"
    rf"|(?P<part>(?<![a-z])(?:{_PART_WORDS})[-_=]?\d+(?:\.\d+)?|[-_]?\d+-of-\d+)"
    r"|-(?P<epoch>\d+)_(?P<step>\d+)(?=(?:_breakpoint)?\.(?:ckpt|safetensors)$)"  # MindSpore's
    rf"|(?<![a-z])(?P<word>{_COUNTER_WORDS})[-_=]?(?P<counter>\d+)"
    r"|[-_=.]?(?:\d+\.\d+|(?P<bare>\d+))",
    re.IGNORECASE,
)
# A number that is part of a model's name, as in resnet50.
_GLUED = re.compile(rf"(?<![a-z])(?!(?:{_COUNTER_WORDS}|{_VAGUE_WORDS})\d)[a-z]{{2,}}\d+", re.IGNORECASE)
_SAVE_FOLDER = re.compile(
    rf"\d{{1,7}}|(?:.*[^a-z])?(?:{_COUNTER_WORDS})[-_=]?\d+(?:[^a-z].*)?|(?:{_VAGUE_WORDS})[-_=]?\d+",
    re.IGNORECASE,
)
_TEMPORARY = re.compile(
    r"(^|/)\.?te?mp[-_.][^/]*(/|$)|[._](tmp|temp|part|partial)(\.[^/]*)?(/|$)|[-_]tmp(-\d+)?(/|$)"
    rf"|(^|/)\.(nfs|tmp)|{re.escape(UNCONFIRMED_SUFFIX)}(/|$)"
)
_PLAIN = re.compile(
    r"\.(png|jpe?g|gif|bmp|svg|webp|tiff?|pdf|html?|wav|mp[34]|flac|avi|log|out|err|csv|tsv|jsonl|lock|meta|pyc)$"
    r"|(^|/)[^/]*events\.[^/]*$|(^|/)(logs?|history|stdout|stderr)([^a-z/][^/]*)?$|_log\.txt$"
    r"|(^|/)ckpt_dir/[^/]*_step\.ckpt$",  # what MindSpore's SummaryCollector keeps for its plots
    re.IGNORECASE,
)
_DATA_FOLDER = re.compile(
    r"(^|/)(pretrained[^/]*|downloads?|hub|models--[^/]*|summary|wandb|profiler?)/", re.IGNORECASE
)
_DATA = _words("embs?|embeddings?|feat(ure)?s?|preds?|predictions?|samples?|logits|cached?|data(sets?)?")
_MODEL = re.compile(
    r"ckpt|checkpoint|model|weight|param|optim|state|adapter|snapshot|"
    + _words("net|opt|last|latest|best|final|ema|lora|policy|actor|critic").pattern,
    re.IGNORECASE,
)
_WEIGHTS_SUFFIX = re.compile(r"\.(distcp|pdparams|pdopt|keras|data-\d+-of-\d+)$")
_VAGUE_SUFFIX = re.compile(r"\.(bin|pkl|pickle|npz|npy|h5|hdf5|msgpack|tar|joblib|dat|index|params)$")
_STATE = _words(
    "states?|meta(data)?|latest|last|steps?|epochs?|iter|iteration|progress|checkpoints?|ckpt|resume|tracker"
    "|pointer|current|opt|optim|optimizer|scheduler|scaler|sampler|rng|ema"
)
_OPTIMIZER = _words("opt|optim|optimizer|trainer_state|distcp")
_SIDE = _words("best|final|export|exported|merged")
_COMPANION = re.compile(r"config|token|vocab|merges|spiece|chat_template|training_args|\.index\.json|README")


class FileName(NamedTuple):
    """A path, with its numbers sorted into ranks, counters and those that could be either."""

    path: str
    family: str  # the path without its counters; successive saves share it
    twin: str  # the family without the rank; the ranks' files of one save share it
    folder: str  # the outermost numbered folder, such as checkpoint-500, or nothing
    rank: int | None
    counters: tuple[int, ...]
    bare_numbers: tuple[int, ...]
    step: int | None
    epoch: int | None

    @property
    def base(self) -> str:
        """The last segment."""
        return posixpath.basename(self.path)

    @property
    def unit(self) -> FileName:
        """The name that tells one save from the next: that of the numbered folder, or else the file's own."""
        return read_name(f"{self.folder}/") if self.folder else self

    @property
    def side(self) -> str:
        """The word, such as "best", that marks a save as apart from the ones to resume from."""
        found = _SIDE.findall("/".join(self.path.split("/")[-2:]))
        return str(found[-1]).lower() if found else ""

    @property
    def is_state(self) -> bool:
        """Whether it is named like training state or like a pointer to a save."""
        return bool(_STATE.search(self.base))

    @property
    def is_optimizer(self) -> bool:
        """Whether it is named like an optimizer's state."""
        return bool(_OPTIMIZER.search(self.base))

    @property
    def is_model(self) -> bool:
        """Whether it is named like a model's file, and not only by its suffix."""
        return bool(self.folder or self.counters or _MODEL.search("/".join(self.path.split("/")[-2:])))

    @property
    def is_companion(self) -> bool:
        """Whether it is a config or tokenizer that an exported model needs beside it."""
        return bool(_COMPANION.search(self.base))

    @property
    def is_source(self) -> bool:
        """Whether it is a script or a config, such as a person writes."""
        return self.path.endswith(SCRIPT_SUFFIXES) or (
            self.path.endswith(CONFIG_SUFFIXES) and not self.is_state
        )

    @property
    def stands_alone(self) -> bool:
        """Whether a file that is not weights is worth keeping apart from the save that it came with."""
        return not (self.folder or self.counters or self.bare_numbers or self.is_state)


@functools.lru_cache(maxsize=1 << 14)
def read_name(path: str) -> FileName:
    """Take a path in the output folder apart."""
    found = list(_NUMBERS.finditer(path))
    ranks = [int(match["rank"] or match["shard"]) for match in found if match["rank"] or match["shard"]]
    labelled: dict[str, int] = {}
    for match in found:
        if match["epoch"]:  # MindSpore's step counts within the epoch
            labelled.update(epoch=int(match["epoch"]), batch=int(match["step"]))
        elif match["counter"]:
            labelled[_counter_kind(match)] = int(match["counter"])
    return FileName(
        path,
        _without_counters(path),
        re.sub(r"\d+", "", _without_counters(path)) if ranks else _without_counters(path),
        _save_folder(path),
        ranks[0] if ranks else None,
        tuple(labelled.values()),
        tuple(int(match["bare"]) for match in found if match["bare"]),
        labelled.get("step"),
        labelled.get("epoch"),
    )


@functools.lru_cache(maxsize=1 << 14)
def lineage(path: str) -> str:
    """What all versions of one file share. It keeps more numbers than a family, since it decides deletions."""
    parent = posixpath.dirname(read_name(path).folder or path)
    rest = path[len(parent) :]
    return f"{parent}{_without_counters(_GLUED.sub('', rest))} {' '.join(_GLUED.findall(rest))}"


def holds_weights(path: str, patterns: Sequence[str]) -> bool:
    """Whether a file is named like weights or training state, under the job's `checkpoints.patterns`."""
    if tuple(patterns) != CHECKPOINT_PATTERNS:
        return looks_like_checkpoint(path, patterns)
    if is_plain(path):
        return False
    name = read_name(path)
    if looks_like_checkpoint(path, patterns) or _WEIGHTS_SUFFIX.search(path):
        return (
            bool(_MODEL.search(name.base))
            or not _DATA.search("/".join(path.split("/")[-2:]))
            or (bool(name.folder and _MODEL.search(name.folder)))
        )
    return bool(_VAGUE_SUFFIX.search(path) and _MODEL.search(name.base))


def is_plain(path: str) -> bool:
    """Whether a file is a picture, a log, data or the like, which is never part of a save."""
    name = read_name(path)
    parent = posixpath.basename(posixpath.dirname(path))
    is_data = (
        bool(_DATA.search(parent)) and not name.folder and not _MODEL.search(name.base) and not name.is_state
    )
    return is_data or bool(_PLAIN.search(path) or _DATA_FOLDER.search(path))


def is_scratch(path: str) -> bool:
    """Whether a file has this name only until it is finished, or because it may not be."""
    return bool(_TEMPORARY.search(path))


def is_save_folder(segment: str) -> bool:
    """Whether a folder's name counts saves, as checkpoint-500 and global_step3 do."""
    return bool(_SAVE_FOLDER.fullmatch(segment))


def shown(path: str) -> str:
    """A stored path as its script knows it."""
    return path[len(CODE_FOLDER) + 1 :] or "." if f"{path}/".startswith(f"{CODE_FOLDER}/") else path


def _counter_kind(match: re.Match[str]) -> str:
    word = match["word"].lower()
    if word.startswith(("step", "iter")) or match.group().startswith("checkpoint-"):
        return "step"
    return "epoch" if word.startswith("ep") and word != "episode" else word


def _without_counters(text: str) -> str:
    def blank(match: re.Match[str]) -> str:
        if match["rank"] or match["shard"] or match["part"]:
            return match.group()
        return f"{match['word'] or ''}#"

    return re.sub("#+", "#", _NUMBERS.sub(blank, text))


def _save_folder(path: str) -> str:
    *folders, base = path.split("/")
    own = [m["counter"] or m["step"] for m in _NUMBERS.finditer(base) if m["counter"] or m["step"]]
    own += re.findall(r"[-_](\d+)\.\w+$", base) if base.endswith(".ckpt") else []
    for depth, segment in enumerate(folders):
        if not is_save_folder(segment):
            continue
        # In ckpt_0/net-3_5.ckpt the file counts the saves, and the folder's number is a rank.
        counts_saves = any(match["counter"] for match in _NUMBERS.finditer(segment))
        if counts_saves or not own:
            return "/".join(folders[: depth + 1])
    return ""
