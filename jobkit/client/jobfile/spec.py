"""Every key of a job file, defined once. Validation, the JSON Schema and the reference derive from it."""

from __future__ import annotations

from typing import Annotated, Any, ClassVar, Literal, get_args

from pydantic import BaseModel, BeforeValidator, Field
from pydantic.json_schema import GenerateJsonSchema, models_json_schema

from jobkit.backends.registry import backend_names, options_model
from jobkit.backends.values import (
    SCALAR,
    Duration,
    Encoding,
    InputName,
    MetricPatterns,
    ParamName,
    ParamValue,
    Scalar,
    Switch,
    Texts,
    VariableName,
    comma_listed,
    listed,
    matching,
    one_or_more,
)
from jobkit.client.config.validation import Section, validate_as
from jobkit.client.config.yaml_tree import Origin, Tree, plain, typed, without_nulls
from jobkit.model import resolved_job as defaults

Cause = Literal["interruption", "hang", "device", "memory", "error"]
Occasion = Literal["succeeded", "failed", "cancelled", "restart", "hang"]
SecretName = Annotated[
    str,
    matching(
        r"(?!SEC[0-9a-f]{32})[A-Za-z_][A-Za-z0-9_]*",
        "must be the name of a variable, such as WEBHOOK, since its value is a secret. Export that in your shell.",
    ),
]

_NULL = {"type": "null"}


class Resources(Section):
    """The machines and devices that a job asks for."""

    nodes: int = Field(defaults.Resources.nodes, ge=1, le=10_000, description="Number of machines.")
    devices: int = Field(defaults.Resources.devices, ge=1, le=1024, description="Devices on each machine.")
    device_type: Literal["cpu", "gpu", "npu"] | None = Field(None, description="Kind of device to ask for.")
    flavor: Scalar | None = Field(None, description="The platform's name for the machine type.")
    max_time: Duration | None = Field(None, description="Longest running time of one attempt.")


class Input(Section):
    """One piece of data, and how it reaches the script."""

    source: Scalar | None = Field(
        None,
        alias="from",
        description="A bucket URL, a local path, hf://ORG/REPO/FILE, sample://NAME or run://RUN/latest.",
    )
    mode: Literal["copy", "in-place", "url"] = Field(
        "copy",
        description="copy stages it to each node's cache; in-place uses a path that the nodes share; "
        "url gives the script the bucket URL.",
    )
    extract: Switch = Field(False, description="Unpack archives and compressed files.")
    nested: Switch = Field(
        False, description="With extract, also unpack each inner archive into a folder of its name."
    )
    encoding: Encoding | None = Field(None, description="Encoding of the names in an archive, such as gbk.")
    include: Texts = Field([], description="Copy only the files that match one of these patterns.")
    exclude: Texts = Field([], description="Leave out the files that match one of these patterns.")
    split: Switch = Field(False, description="Give each node its own share of the files.")
    verify: Switch = Field(False, description="Check the content of the files, cached ones too.")
    kind: Literal["dataset", "model"] | None = Field(
        None,
        description="Which of their two lists OpenI and c2net scripts find it in. Unset, weights are models.",
    )


class Declaration(Section):
    """The type, limits and help of one parameter."""

    type: Literal["str", "int", "float", "bool", "list[int]", "list[float]", "list[str]"] = Field(
        "str", description="What the value must be."
    )
    default: ParamValue = Field(None, description="The value when none is set. Without one, none is passed.")
    help: Scalar = Field("", description="What the parameter does.")
    choices: Texts = Field([], description="The only values allowed.")
    min: float | None = Field(None, description="The smallest value allowed.")
    max: float | None = Field(None, description="The largest value allowed.")
    divisible_by: (
        Annotated[
            Scalar,
            matching(
                r"world_size|nodes|devices|[1-9]\d{0,9}", "must be world_size, nodes, devices or a number."
            ),
        ]
        | None
    ) = Field(None, description="A number, or world_size, nodes or devices, that must divide the value.")


class ParamStyle(Section):
    """How parameters are spelled on the command line."""

    syntax: Literal["options", "hydra", "omegaconf"] = Field(
        "options",
        description="options passes `--x=1`; hydra and omegaconf pass `x=1`, quoted as each needs. "
        "`param_style: hydra` is short for `{syntax: hydra}`.",
    )
    texts: Texts = Field(
        [],
        description="Parameters that Hydra or OmegaConf gets as strings, "
        "besides those that are written in quotes or declared as str.",
    )
    lists: Literal["comma", "space", "repeat", "json"] = Field(
        "comma", description="A list is passed as `--x=1,2`, `--x 1 2`, `--x=1 --x=2` or `--x=[1,2]`."
    )
    booleans: Literal["value", "flag", "negate"] = Field(
        "value",
        description="value passes `--x=true` or `--x=false`; flag passes `--x` or nothing; "
        "negate passes `--x` or `--no-x`.",
    )
    names: Literal["as-is", "dashes"] = Field("as-is", description="dashes passes a_b as `--a-b`.")


class Checkpoints(Section):
    """Which files are checkpoints, and which checkpoints stay."""

    keep: int | None = Field(
        None, ge=1, description="How many of the newest saves stay in the bucket. Unset, every name stays."
    )
    best: Scalar | None = Field(None, description="A metric. The checkpoint that is best by it stays too.")
    goal: Literal["max", "min"] | None = Field(
        None, description="Which end of that metric is best. Unset, min for a loss, error or perplexity."
    )
    watch: Switch = Field(
        True, description="Take checkpoints from the output folder. When false, only jobkit.job.commit does."
    )
    patterns: Texts = Field(
        list(defaults.CHECKPOINT_PATTERNS),
        description="The names of the files that hold weights or training state. If set, no others do. Unset, "
        "`.npz`, `.npy`, `.pkl`, `.h5`, `.bin` and the like count too if named like a model, as `weights_8.npz` is.",
    )


class Metrics(Section):
    """How metrics are read from the log."""

    patterns: MetricPatterns = Field(
        [],
        description="Regular expressions for log lines. Each named group is a metric, "
        "except `step`, which is the step.",
    )


class Restart(Section):
    """The endings after which a job starts again, and how often."""

    times: int = Field(
        defaults.Restart.times,
        ge=0,
        description="How often in a row the job may start again without getting further.",
    )
    after: Annotated[
        list[Cause], BeforeValidator(comma_listed), one_or_more({"enum": list(get_args(Cause))})
    ] = Field(["interruption", "hang", "device"], description="The endings that lead to a restart.")


class Processes(Section):
    """The programs in a launch script that are not the training."""

    helpers: Texts = Field(
        [], description="Names or patterns of monitors and servers, which are ended when the training ends."
    )
    may_fail: Texts = Field(
        [], description="Names or patterns of Python scripts whose failure does not fail the run."
    )


class Timeouts(Section):
    """The time limits of a job's waits."""

    hang: Duration | None = Field(
        None,
        description="No progress for this long is a hang. Unset, it is learned from the run, and at least 30m.",
    )
    save: Duration = Field(defaults.Timeouts.save, description="Time to save between SIGTERM and SIGKILL.")
    flush: Duration = Field(
        defaults.Timeouts.flush, description="The final upload gives up after this long with nothing stored."
    )
    join: Duration = Field(defaults.Timeouts.join, description="How long nodes wait for each other.")


class Notify(Section):
    """The webhook that hears when a run ends, restarts or hangs."""

    webhook: SecretName | None = Field(
        None,
        description="The variable that holds the webhook's address. It is treated as one of the secrets.",
    )
    format: Literal["json", "slack", "feishu", "dingtalk", "wecom"] | None = Field(
        None, description="The form of the message. Unset, it follows from the address, or is json."
    )
    signing_key: SecretName | None = Field(
        None,
        description="The variable that holds the key of a Feishu or DingTalk bot that checks signatures.",
    )
    when: Annotated[
        list[Occasion], BeforeValidator(comma_listed), one_or_more({"enum": list(get_args(Occasion))})
    ] = Field(list(get_args(Occasion)), description="What is worth a message.")


class JobSpec(Section):
    """A jobkit job file."""

    advice: ClassVar[dict[str, str]] = {
        **{key: f"Choose it when submitting, with --{key}." for key in ("backend", "bucket", "profile")},
        "*": "A parameter of the script goes under 'params:'.",
    }

    name: (
        Annotated[
            Scalar, matching(r"\w[\w .+-]{0,63}", "must be up to 64 letters, digits, spaces and _ . + -.")
        ]
        | None
    ) = Field(
        None, description="The start of each run's id. Unset, the file's name, or for job.yaml its folder's."
    )
    description: Scalar = Field("", description="One line about the job.")
    extends: Scalar | None = Field(None, description="A template or another job file to start from.")
    run: Annotated[list[str], BeforeValidator(listed), one_or_more(SCALAR)] = Field(
        [], description="The command: a string or a list of words, started with no shell. Required."
    )
    on_fresh_start: Texts = Field(
        [], description="More arguments, written like run, for an attempt that has no checkpoint to resume."
    )
    on_resume: Texts = Field([], description="More arguments, written like run, for an attempt that resumes.")
    code: Scalar | None = Field(
        None, description="The folder to ship, or null for none. Unset, that of the file that sets run."
    )
    image: Scalar | None = Field(None, description="The container image.")
    launch: Literal["per-device", "per-node", "mindspore"] = Field(
        "per-device",
        description="A process for each device, one for each node, or per-device plus MindSpore's scheduler. "
        "A launcher such as torchrun is started for each node.",
    )
    resources: Resources = Field(
        default_factory=Resources.model_construct, description="What the job runs on."
    )
    inputs: dict[InputName, Input | None] = Field(
        {}, description="Data to have ready before the script starts. A string is short for `{from: ...}`."
    )
    outputs: Texts = Field([], description="More folders on the node to ship, each under its last segment.")
    ignore_outputs: Texts = Field(
        [],
        description="Patterns, as in an input's exclude, of files that the script writes and that are not shipped.",
    )
    params: dict[ParamName, ParamValue] = Field({}, description="The script's parameters, passed as typed.")
    param_style: ParamStyle = Field(
        default_factory=ParamStyle.model_construct, description="How parameters are spelled."
    )
    declare: dict[ParamName, Declaration] = Field(
        {}, description="The parameters' types and help. Where present, other names are refused."
    )
    presets: dict[str, dict[ParamName, ParamValue]] = Field({}, description="Named sets of parameters.")
    preset: Scalar | None = Field(None, description="The preset to use.")
    env: dict[VariableName, Scalar] = Field({}, description="Environment variables for the script.")
    secrets: Annotated[list[VariableName], BeforeValidator(comma_listed), one_or_more({"type": "string"})] = (
        Field([], description="Names of variables whose values come from the submitter's environment.")
    )
    packages: Texts = Field([], description="pip requirements, shipped as wheels and installed offline.")
    checkpoints: Checkpoints = Field(
        default_factory=Checkpoints.model_construct, description="What is committed and kept."
    )
    metrics: Metrics = Field(
        default_factory=Metrics.model_construct,
        description="More metrics to read from the log, besides known frameworks'.",
    )
    restart: Restart = Field(
        default_factory=Restart.model_construct, description="When the job starts again by itself."
    )
    processes: Processes = Field(
        default_factory=Processes.model_construct, description="Which programs are not the training."
    )
    timeouts: Timeouts = Field(
        default_factory=Timeouts.model_construct, description="How long each wait may last."
    )
    notify: Notify = Field(
        default_factory=Notify.model_construct, description="Whom to tell how the run goes."
    )
    sandbox: Switch = Field(False, description="Off ModelArts, give each node a private /cache and /tmp.")
    url_map: dict[str, str] = Field(
        {},
        description="URL prefixes hard-coded in the script, each with the URL, folder or placeholder to use instead.",
    )
    options: dict[str, dict[str, Any]] = Field({}, description="Checked settings for each backend, by name.")
    native: dict[str, dict[str, Any]] = Field(
        {}, description="For each backend, anything to merge into its request, last and unchecked."
    )


def validate(tree: Tree, file: Origin) -> JobSpec:
    """Check the merged layers of a job against the keys above."""
    data = {key: _set_values(key, value) for key, value in plain(tree).items() if value is not None}
    if "native" in data:
        data["native"] = _set_values("native", typed(tree["native"]))
    return validate_as(JobSpec, data, (), tree, file)


def _set_values(key: str, value: Any) -> Any:
    """null brings back a key's default. In params and inputs it says "none", and native keeps it."""
    if not isinstance(value, dict) or key == "params":
        return value
    if key in ("presets", "native"):
        return {name: item for name, item in value.items() if item is not None}
    if key == "inputs":
        return {name: without_nulls(item) for name, item in value.items()}
    return without_nulls(value)


class _WithoutTitles(GenerateJsonSchema):
    def field_title_should_be_set(self, schema: Any) -> bool:
        return False


def job_schema() -> dict[str, Any]:
    """Build the JSON Schema that editors use: the models, widened to what people really write."""
    options = {name: options_model(name) for name in backend_names()}
    models: list[type[BaseModel]] = [JobSpec, *options.values()]
    references, document = models_json_schema(
        [(model, "validation") for model in models], schema_generator=_WithoutTitles
    )
    definitions = document["$defs"]
    root = definitions.pop("JobSpec")
    keys = root["properties"]

    # What the loader does before it validates: short inputs, nested parameters and null for "unset".
    definitions["Params"] = {
        "type": ["object", "null"],
        "additionalProperties": {
            "anyOf": [SCALAR, {"type": "array", "items": SCALAR}, {"$ref": "#/$defs/Params"}]
        },
    }
    keys["params"] = {"$ref": "#/$defs/Params", "description": keys["params"]["description"]}
    keys["param_style"]["anyOf"] = [
        {"$ref": keys["param_style"].pop("$ref")},
        {"enum": definitions["ParamStyle"]["properties"]["syntax"]["enum"]},
    ]
    keys["presets"]["additionalProperties"] = {"$ref": "#/$defs/Params"}
    keys["inputs"]["additionalProperties"]["anyOf"].insert(0, {"type": "string"})
    keys["options"]["properties"] = {name: references[model, "validation"] for name, model in options.items()}
    for name in ("env", "declare", "url_map", "options", "native"):
        keys[name]["additionalProperties"] = _or_null(keys[name]["additionalProperties"])
    for rule in definitions["Timeouts"]["properties"].values():
        if rule.get("default"):
            rule["default"] = f"{rule['default']:g}s"
    for section in (root, keys["options"], *definitions.values()):
        for name, rule in section.get("properties", {}).items():
            section["properties"][name] = _or_null(rule)
    root["patternProperties"] = {r"^(x-.*|\$schema)$": {}}
    return {
        "$schema": "https://json-schema.org/draft/2020-12/schema",
        **root,
        "title": "jobkit job file",
        "$defs": definitions,
    }


def _or_null(rule: dict[str, Any]) -> dict[str, Any]:
    notes = {key: rule[key] for key in ("description", "default") if rule.get(key) is not None}
    rest = {key: value for key, value in rule.items() if key not in ("description", "default")}
    choices = rest["anyOf"] if list(rest) == ["anyOf"] else [rest]
    return {**notes, "anyOf": choices if _NULL in choices else [*choices, _NULL]}
