"""Checks on a job as a whole: placeholders name something, parameters are used, and no secret is written in."""

from __future__ import annotations

import os
import re

from jobkit.client.config.validation import full_key
from jobkit.client.config.yaml_tree import Origin
from jobkit.client.jobfile.layers import Draft, section_in
from jobkit.client.jobfile.params import Params
from jobkit.client.jobfile.spec import JobSpec
from jobkit.errors import did_you_mean
from jobkit.model.command import PLACEHOLDER, START_ARGS, VALUES, placeholders

SHORTEST_SECRET = 8  # anything shorter turns up in ordinary code by chance

_KEY_NAME = re.compile(r"(^|_)(secret(_?key)?|api_?key|access_?key(_id)?|private_key|token|ak|sk)$")
_PASSWORD_NAME = re.compile(r"(^|_)passw(or)?d$")
_KEY_SHAPE = re.compile(r"(?=.*\d)(?=.*[A-Za-z])[A-Za-z0-9+][A-Za-z0-9+/=_.-]{15,}")
_WELL_KNOWN = re.compile(
    r"\b(AKIA|ASIA)[0-9A-Z]{16}\b|\b(hf|ghp)_[A-Za-z0-9]{30,}\b|\bsk-[A-Za-z0-9]{32,}|PRIVATE KEY-----"
    r"|://[^/\s:@]+:[^/\s@$]+@(?!sha256:)"
)


def check_references(draft: Draft, command: dict[str, list[str]], params: Params) -> None:
    """Refuse a placeholder that names nothing, and point out parameters and inputs that go unused."""
    spec = draft.spec
    on_node = [*VALUES, *(f"inputs.{name}{end}" for name in spec.inputs for end in ("", ".url"))]
    single_params = [f"params.{name}" for name in params]
    in_start_args = [*on_node, *single_params, "params"]
    anything = [*in_start_args, START_ARGS]
    texts = [
        (word, draft.at(key, index), anything if key == "run" else in_start_args)
        for key, words in command.items()
        for index, word in enumerate(words)
    ]
    texts += [(value, draft.at("env", name), anything) for name, value in spec.env.items()]
    for value, origin in params.values():
        texts += [(text, origin, on_node) for text in (value if isinstance(value, list) else [value or ""])]
    texts += [
        (item.source, draft.at("inputs", name, "from"), single_params)
        for name, item in spec.inputs.items()
        if item and item.source
    ]
    for key in ("outputs", "ignore_outputs"):
        texts += [(text, draft.at(key, index), []) for index, text in enumerate(getattr(spec, key))]
    places = [name for name in on_node if name.startswith(("inputs.", "output")) or name in ("run", "code")]
    texts += [(text, draft.at("url_map", prefix), places) for prefix, text in spec.url_map.items()]
    texts += [(spec.image or "", draft.at("image"), [])]
    for text, origin, allowed in texts:
        _check_text(text, origin, allowed, anything)
    for key, words in command.items():
        for word in words:
            _check_spelling(word, draft.at(key), anything)
            _check_dollars(word, draft.at(key), [name for name in VALUES if name not in params])
    used = {name for text, _, _ in texts for name in placeholders(text)}
    _check_params_used(draft, params, used)
    _check_run_addresses(draft, command, params)
    _check_new_inputs(draft, used)


def _check_text(text: str, origin: Origin, allowed: list[str], known: list[str]) -> None:
    for name in placeholders(text):
        if name in allowed:
            continue
        if name in known:
            raise origin.error(f"{braced(name)} cannot be used here. It works in 'run' and 'env'.")
        section, dot, rest = name.partition(".")
        near = [other for other in known if other.partition(".")[2] == name]
        hint = f" Did you mean '{near[0]}'?" if near else did_you_mean(name, known)
        if dot and section in ("params", "inputs"):
            siblings = [other.partition(".")[2] for other in known if other.startswith(f"{section}.")]
            hint = did_you_mean(rest, siblings) or f" Add '{rest}' under '{section}:'."
        raise origin.error(
            f"unknown placeholder {braced(name)}.{hint or ' Known: ' + ', '.join(known) + '.'}"
        )
    if "${{" in PLACEHOLDER.sub("", text):
        raise origin.error("a '${{' is not closed with '}}'.")


def _check_spelling(word: str, origin: Origin, known: list[str]) -> None:
    """Catch ${inputs.data} and {{output}}, which would reach the script as text."""
    for match in re.finditer(r"\$\{(\w+\.[\w.-]+|params)\}|\{\{([\w.-]+)\}\}", PLACEHOLDER.sub("", word)):
        name = match[1] or match[2]
        if name in known:
            raise origin.error(f"{match[0]} is not a placeholder. Write {braced(name)}.")


def _check_dollars(word: str, origin: Origin, known: list[str]) -> None:
    """Catch ${output} and $output as an argument. In a shell's text or Hydra's KEY=VALUE they mean something."""
    match = re.fullmatch(r"(?:--?[\w.-]+=)?(\$\{(\w+)\}|\$(\w+))(/\S*)?", word)
    if match and (name := match[2] or match[3]) in known:
        raise origin.error(f"{match[1]} is not a placeholder. Write {braced(name)}.")


def _check_run_addresses(draft: Draft, command: dict[str, list[str]], params: Params) -> None:
    """Only an input turns run://RUN/latest into a file."""
    in_inputs = {
        name for item in draft.spec.inputs.values() if item for name in placeholders(item.source or "")
    }
    texts = [(str(value), at) for name, (value, at) in params.items() if f"params.{name}" not in in_inputs]
    texts += [
        (word, draft.at(key)) for key, words in command.items() if "jobkit" not in words for word in words
    ]
    for text, origin in texts:
        if match := re.fullmatch(r"(?:[\w.-]+=)?(run://\S+)", text):
            raise origin.error(
                f"the script would get '{match[1]}' as text. To go on with that run after mending its code, use "
                f"`jobkit resume RUN --code .`. To start a new run from its checkpoint, add --input start={match[1]} "
                f"and write {braced('inputs.start')} here."
            )


def _check_params_used(draft: Draft, params: Params, used: set[str]) -> None:
    in_files = _written_in_files(draft, "params")
    for name, (value, origin) in params.items():
        if value is None or f"params.{name}" in used:
            continue
        is_new = origin.is_flag and name not in in_files and not draft.spec.declare
        key = full_key(JobSpec, name) if name in ("nodes", "devices", "flavor", "max_time") else None
        hint = "" if not is_new else f" Did you mean '{key}'?" if key else did_you_mean(name, in_files)
        if "params" not in used:
            fix = hint or f" Add {braced('params')} or {braced('params.' + name)} to 'run'."
            message = f"the parameter '{name}' never reaches the script.{fix}"
            if origin.is_flag:
                raise origin.error(message)
            draft.warn(origin, message)
        elif hint:
            draft.warn(origin, f"this adds a new parameter.{hint}")


def _check_new_inputs(draft: Draft, used: set[str]) -> None:
    """A mistyped --input would otherwise train on the default data."""
    in_files = _written_in_files(draft, "inputs")
    for name in draft.spec.inputs:
        if name in in_files or not used.isdisjoint(
            {f"inputs.{name}", f"inputs.{name}.url", "multi_data_url", "pretrain_url"}
        ):
            continue
        origin, hint = draft.at("inputs", name), did_you_mean(name, in_files)
        if draft.spec.declare and in_files:
            raise origin.error(
                f"the job has no input '{name}'.{hint} Its inputs are: {', '.join(in_files)}. "
                f"To add one, pass {braced('inputs.' + name)} to the script in 'run'."
            )
        if hint:
            draft.warn(origin, f"this adds a new input.{hint}")


def _written_in_files(draft: Draft, key: str) -> list[str]:
    files = [layer.tree for layer in draft.layers if not layer.origin.is_flag]
    return list(dict.fromkeys(name for tree in files for name in section_in(tree, key)))


def braced(name: str) -> str:
    """Spell a name as a placeholder."""
    return "${{" + name + "}}"


def refuse_secrets(draft: Draft, command: dict[str, list[str]], params: Params) -> None:
    """Refuse a secret that is written into the job, which is stored in the bucket and shown by --dry-run."""
    spec = draft.spec
    entries = [(name, value, draft.at("env", name)) for name, value in spec.env.items()]
    entries += [(name, str(value or ""), origin) for name, (value, origin) in params.items()]
    entries += [
        (name, item.source or "", draft.at("inputs", name)) for name, item in spec.inputs.items() if item
    ]
    for key, words in command.items():
        for previous, word in zip(["", *words], words, strict=False):
            option = re.fullmatch(r"--([\w-]+)=(.*)", word) or re.fullmatch(
                r"--([\w-]+) (.*)", f"{previous} {word}"
            )
            entries.append((option[1], option[2], draft.at(key)) if option else (key, word, draft.at(key)))
    values = [value for name in spec.secrets if len(value := os.environ.get(name, "")) >= SHORTEST_SECRET]
    for name, text, origin in entries:
        if _looks_secret(name, text) or any(value in text for value in values):
            variable = re.sub(r"\W", "_", name).upper() if name not in command else "NAME"
            raise origin.error(
                f"'{name}' seems to hold a secret, which would be stored with the run. Export it in your "
                f"shell, write `secrets: [{variable}]`, and let the script read that variable."
            )
    for name in spec.env.keys() & set(spec.secrets):
        raise draft.at("env", name).error(f"'{name}' is also in 'secrets'. Remove it from 'env'.")


def _looks_secret(name: str, text: str) -> bool:
    name = re.sub(r"[.-]", "_", name.lower())
    if _PASSWORD_NAME.search(name):
        return len(text) >= 6 and not text.startswith(("/", "$", "-"))
    return bool(_WELL_KNOWN.search(text) or (_KEY_NAME.search(name) and _KEY_SHAPE.fullmatch(text)))
