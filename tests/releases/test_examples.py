"""The examples in each release's docs are still understood."""

import ast
import pkgutil
import re
import shlex
from pathlib import Path

import click
import pytest
import yaml

from jobkit.client.config.profiles import load_profile
from jobkit.client.jobfile import load_job, template_names
from tests.releases.examples import read_examples
from tests.releases.write import RELEASES
from tests.support.job_files import load, write_files
from tests.support.programs import ROOT
from tests.support.reference_commands import commands

pytestmark = pytest.mark.parametrize("release", RELEASES)


def provide(*paths):
    """Make the files and folders that an example takes its reader to have."""
    write_files(".", {path if Path(path).suffix else f"{path}/sample.txt": "# sample\n" for path in paths})


def parsed_commands(release):
    """The command's name and its arguments' values, for each example."""
    known = dict(commands())
    for line in read_examples(release)["commands"]:
        words = shlex.split(line.replace("$run", "run"))
        if words[-1].startswith("--"):  # a sentence may name an option without its value
            words.append("VALUE")
        length = 2 if " ".join(words[:2]) in known else 3
        command = known[" ".join(words[:length])]
        yield words[1], command.make_parser(click.Context(command)).parse_args(words[length:])[0]


def test_the_commands_parse_and_their_templates_take_the_settings(release, project):
    submitted = [given for name, given in parsed_commands(release) if name in ("submit", "sweep")]
    of_templates = [given for given in submitted if given.get("job") in template_names()]
    assert of_templates
    for given in of_templates:
        provide(*(item.partition("=")[2] for item in given.get("inputs", ()) if "://" not in item))
        load_job(given["job"], sets=given.get("sets", ()), inputs=given.get("inputs", ()))


def test_the_job_files_load(release, project):
    for text in read_examples(release)["job files"]:
        provide(*re.findall(r"(?<![\w./])(?:\./[\w./-]+|\w+\.(?:py|sh|txt)\b)", text))
        is_whole = re.search(r"^(run|extends):", text, re.MULTILINE)
        assert load(text if is_whole else f"run: python train.py\n{text}").warnings == [], text


def test_the_profiles_load(release, private_home):
    for number, text in enumerate(read_examples(release)["profiles"]):
        write_files(private_home, {f"home/profiles/shown{number}.yaml": text})
        assert load_profile(f"shown{number}").bucket == yaml.safe_load(text).get("bucket")


def test_the_python_examples_import_what_exists(release):
    nodes = [node for text in read_examples(release)["python"] for node in ast.walk(ast.parse(text))]
    imports = [
        node for node in nodes if isinstance(node, ast.ImportFrom) and node.module.startswith("jobkit")
    ]
    names = {f"{node.module}.{alias.name}" for node in imports for alias in node.names}
    assert "jobkit.callback.JobCallback" in names
    for name in names - {"jobkit.callback.JobCallback"}:  # it imports MindSpore, and has its own tests
        pkgutil.resolve_name(name)


def test_the_variables_are_still_known(release):
    source = "".join(file.read_text("utf-8") for file in ROOT.glob("jobkit/**/*.py"))
    shown = {re.sub(r"(?<=^JOBKIT_INPUT_).*", "", name) for name in read_examples(release)["variables"]}
    assert shown - set(re.findall(r"\bJOBKIT_[A-Z_]+", source)) == set()
