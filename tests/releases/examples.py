"""What a release's docs show, collected so that later code can be checked against it."""

import json
import re
from pathlib import Path

from tests.support.reference_commands import commands

HERE = Path(__file__).parent
_FENCED = re.compile(r"^```(\w*)\n(.*?)^```", re.DOTALL | re.MULTILINE)
_FOR_DEVELOPERS = ("architecture.md", "contributing.md")


def read_examples(release):
    return json.loads((HERE / f"{release}.examples.json").read_text("utf-8"))


def write_examples(checkout, release):
    pages = [checkout / "README.md", *sorted(checkout.glob("docs/*.md"))]
    text = "".join(page.read_text("utf-8") for page in pages if page.name not in _FOR_DEVELOPERS)
    blocks = _FENCED.findall(text)
    settings = [block for language, block in blocks if language == "yaml"]
    found = {
        "commands": _commands(text, blocks),
        "job files": [block for block in settings if _kind(block) == "job file"],
        "profiles": [block for block in settings if _kind(block) == "profile"],
        "python": [block for language, block in blocks if language == "python"],
        "variables": sorted(set(re.findall(r"\bJOBKIT_[A-Z_]+", text))),
    }
    document = {kind: list(dict.fromkeys(examples)) for kind, examples in found.items()}
    (HERE / f"{release}.examples.json").write_text(
        json.dumps(document, indent=1, ensure_ascii=False) + "\n", "utf-8"
    )


def _commands(text, blocks):
    """Those of the shell examples, and those that stand as code in a sentence or a table."""
    shell = "".join(block for language, block in blocks if language in ("sh", "console", ""))
    lines = re.findall(
        r"(?:^(?:\$ )? *|\$\(|bin/)(jobkit (?:[^#)$\n]|\$(?!\())*)", shell.replace("\\\n", ""), re.MULTILINE
    )
    lines += re.findall(r"`(jobkit [^`\n]*)`", _FENCED.sub("", text))
    names = tuple(f"{name} " for name, _ in commands())
    return [" ".join(line.split()) for line in lines if f"{line} ".startswith(names)]


def _kind(block):
    keys = set(re.findall(r"^(\w+):", block, re.MULTILINE))
    if keys & {"format", "backend", "bucket", "storage", "price"}:
        return "profile"
    return "other" if keys & {"rules", "apiVersion"} else "job file"
