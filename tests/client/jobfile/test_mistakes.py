"""Each mistake names its file and line, or its flag, and the likely fix."""

import pytest

from jobkit.client.jobfile import load_job
from jobkit.errors import UsageError
from tests.support.job_files import load, refusal, write_files

pytestmark = pytest.mark.usefixtures("project")

RUN = "run: python train.py ${{params}}\n"
DECLARED = (
    RUN
    + """\
inputs: {data: obs://lab/data/}
declare:
  lr: {type: float, default: 0.1, min: 0, max: 50}
  arch: {choices: [resnet18, resnet50]}
  batch_size: {type: int, default: 64, divisible_by: world_size}
  flip: {type: bool}
  steps: {type: "list[int]"}
presets: {full: {lr: 30}}
"""
)


@pytest.mark.parametrize(
    ("lines", "line", "fix"),
    [
        ("resources:\n  node: 2", 3, "unknown key 'resources.node'. Did you mean 'nodes'?"),
        ("resources:\nnodes: 2", 3, "Indent 'nodes' under 'resources:'"),
        ("resources.nodes: 2", 2, "Indent 'nodes' under 'resources:'"),
        ("resources:\n  nodes:2", 3, "a space after each colon"),
        ("resources:\n  nodes:2\n  devices: 8", 3, "a space after the colon"),
        ("resources:\n  nodes: 2\n  image: x", 4, "remove its indentation"),
        ("resources:\n    nodes: 2\n  devices: 8", 4, "Check the indentation"),
        ("resources: {nodes: two}", 2, "must be a whole number, not 'two'"),
        ("resources: {nodes: 0}", 2, "greater than or equal to 1"),
        ("resources: {nodes：2}", 2, "full-width colon"),
        ("resources: {max_time: 720}", 2, "ambiguous without a unit. Write 720s, 720m or 720h"),
        ("resources: {max_time: 12:00}", 2, "Write 12h00m or 12m00s"),
        ("resources: {max_time: 5ms}", 2, "must be a duration"),
        ("resources: {nodes: 2\nimage: x", 2, "closing bracket"),
        ("x-a:\n  b:\n\tc: 1", 4, "tabs and spaces"),
        ("params:\n  a:\n    b: 1\n\tc: 2", 5, "tabs and spaces"),
        ("x-a:\n- b:\n\tc: 1", 4, "tabs and spaces"),
        ('params:\n  x: "Q:\\nanswer"', 3, "a Windows path or a line break"),
        ("lr: 0.1", 2, "goes under 'params:'"),
        ("environment: {A: b}", 2, "Did you mean 'env'?"),
        ("backend: slurm", 2, "--backend"),
        ("launch: per_device", 2, "Did you mean 'per-device'?"),
        ("image: 'lab/x\nname: a", 2, "Close the quote"),
        ("description: note: this", 2, "in quotes"),
        ("name: a/b", 2, "letters, digits"),
        ("params:\n  lr: 1\n  lr: 2", 4, "already set at job.yaml:3"),
        ("params:\n  a.b: 1\n  a: {b: 2}", 4, "set twice"),
        ("params:\n  x: “cat”", 3, "curly quote"),
        ("params:\n  x: [60，80]", 3, "full-width punctuation"),
        ('params:\n  x: {"a": 1}', 3, "JSON in single quotes"),
        ('params:\n  x: "a\\d"', 3, "single quotes"),
        ('params:\n  x: "\\UFFFFFFFF"', 3, "single quotes"),
        ("params:\n  --lr: 1", 3, "no leading dashes"),
        ("params:\n  x: \x07", 3, "control character"),
        ("params:\n  x: !!python/name:os.getcwd a", 3, "not supported"),
        ("params:\n  x: ${{params.x}}", 3, "cannot be used here"),
        ("env:\n  A: ${{ouput}}", 3, "Did you mean 'output'?"),
        ("env:\n  A: ${{inputs.data}}", 3, "Add 'data' under 'inputs:'"),
        ("env:\n  A: ${{output}", 3, "not closed"),
        ("env: {A: b}\nsecrets: [A]", 2, "Remove it from 'env'"),
        ("checkpoints:\n  patterns: *.ckpt", 3, "in quotes"),
        ("restart:\n  after:\n    - hang\n    - eror", 5, "Did you mean 'error'?"),
        ("metrics: {patterns: ['loss (.*)']}", 2, "named group"),
        ("metrics: {patterns: ['(?P<a']}", 2, "not a regular expression"),
        ("inputs:\n  data: osb://lab/x", 3, "Did you mean 'obs'?"),
        ("inputs:\n  data: obs:/lab/x", 3, "write 'obs://'"),
        ("inputs:\n  data: https://example.org/x.zip", 3, "Download the file"),
        ("inputs:\n  data: D:\\data", 3, "Windows path"),
        ("inputs:\n  data: trian.py", 3, "Did you mean 'train.py'?"),
        ("inputs:\n  data: sample://digit", 3, "Did you mean 'digits'?"),
        ("inputs:\n  data: hf://bert", 3, "ORG/REPO"),
        ("inputs:\n  data: {extract: true}", 3, "--input data="),
        ("inputs:\n  data:\n    from: s3://b/k\n    extrct: true", 5, "Did you mean 'extract'?"),
        ("inputs:\n  data: {from: s3://b/k, mode: in-place}", 3, "a path that the nodes share"),
        ("inputs:\n  data: {from: s3://b/k, mode: url, extract: true}", 3, "only with `mode: copy`"),
        ("inputs:\n  a-b: s3://b/k\n  a_b: s3://b/k", 4, "share one variable"),
        ("options:\n  locl: {}", 3, "Did you mean 'local'?"),
        ("options:\n  local:\n    pyton: x", 4, "Did you mean 'python'?"),
        ("native:\n  locl: {}", 3, "Did you mean 'local'?"),
        ("url_map:\n  data: ./data", 3, "not a URL"),
        ("code: src", 2, "does not exist"),
        ("code: train.py", 2, "must be a folder"),
        ("extends: resnet-lincl", 2, "Did you mean 'resnet-lincls'?"),
        ("extends: job.yaml", 2, "job.yaml -> job.yaml"),
        ("---\nrun: other", 3, "second document"),
    ],
)
def test_mistakes_in_a_file(lines, line, fix):
    message = refusal(RUN + lines + "\n")
    assert message.startswith(f"job.yaml:{line}: ") and fix in message


@pytest.mark.parametrize(
    ("run", "fix"),
    [
        ("python train.py && echo done", "'&&' would not work"),
        ("python train.py | tee log", "'|' would not work"),
        ("python train.py >log 2>&1", "'>' would not work"),
        ("python train.py; ls", "';' would not work"),
        ("python train.py --at $(date)", "'$(' would not work"),
        ("cd src", "bash train.sh"),
        ("SEED=1 python train.py", "under 'env:'"),
        ("|\n  pip install x\n  python train.py", "several commands"),
        ("[python train.py]", "one word an item"),
        ("python train.py --note it's", "never closed"),
        ("python train.py --note=“a b”", "curly quote"),
        ("python train.py –lr 1", "long dash"),
        ("python train.py {{output}}", "Write ${{output}}"),
        ("python -u trian.py", "Did you mean 'train.py'?"),
        ("python ../train.py", "outside the code folder"),
        ("python ignored.py", "Add the line !ignored.py to .jobkitignore"),
        ("train.py", "Write `python train.py`"),
        ("''", "is required"),
    ],
)
def test_mistakes_in_run(run, fix):
    write_files(".", {".gitignore": "ignored.py\n", "ignored.py": ""})
    message = refusal(f"name: probe\nrun: {run}\n")
    assert message.startswith("job.yaml:2: ") and fix in message


@pytest.mark.parametrize(
    ("assignment", "fix"),
    [
        ("lrr=1", "Did you mean 'lr'?"),
        ("lr=fast", "must be a number"),
        ("lr=nan", "must be a number"),
        ("lr=0,1", "Use a point"),
        ("lr=-1", "at least 0"),
        ("lr=51", "at most 50"),
        ("arch=resnet5", "Did you mean 'resnet50'?"),
        ("batch_size=6.5", "whole number"),
        ("flip=maybe", "true or false"),
        ("steps=1,x", "whole number, not 'x'"),
        ("nodes=2", "Did you mean 'resources.nodes'?"),
        ("data=./x", "--input data="),
        ("preset=ful", "Did you mean 'full'?"),
        ("resource.nodes=2", "Did you mean 'resources.nodes'?"),
        ("resources.max_time=5", "ambiguous"),
        ("extends=x", "only be set in a file"),
    ],
)
def test_mistakes_in_set(assignment, fix):
    message = refusal(DECLARED, sets=[assignment])
    assert message.startswith(f"--set {assignment.split('=')[0]}: ") and fix in message


def test_other_flags_are_named():
    assert refusal(DECLARED, nodes=0).startswith("--nodes: ")
    assert refusal(DECLARED, inputs=["dta=."]).startswith(
        "--input dta: the job has no input 'dta'. Did you mean"
    )
    assert "NAME=SOURCE" in refusal(DECLARED, inputs=["obs://lab/x"])
    assert "KEY=VALUE" in refusal(DECLARED, sets=["lr"])
    assert "multiple of 6 (world_size), not 64. Try 66." in refusal(DECLARED, nodes=2, devices=3)


def test_a_mistake_in_a_base_names_the_base():
    write_files(".", {"conf/base.yaml": "run: echo\nresources:\n  nodes: x\n"})
    assert refusal("extends: conf/base.yaml\nresources: {devices: 2}").startswith("conf/base.yaml:3: ")


def test_several_mistakes_are_reported_together():
    assert [line[:10] for line in refusal(RUN + "launch: x\nimgae: y\n").split("\n")] == [
        "job.yaml:2",
        "job.yaml:3",
    ]


@pytest.mark.parametrize(
    ("job", "fix"),
    [
        ("job.yml", "Did you mean 'job.yaml'?"),
        ("train.py", "`run: python train.py`"),
        ("..", "has no job.yaml"),
    ],
)
def test_a_job_that_is_not_there(job, fix):
    write_files(".", {"job.yaml": RUN})
    with pytest.raises(UsageError) as caught:
        load_job(job)
    assert fix in str(caught.value)


def test_likely_slips_are_warned_about():
    assert "'$HOME' as it is" in load("run: python train.py $HOME").warnings[0]
    assert "never reaches the script" in load("run: python train.py\nparams: {lr: 1}").warnings[0]
    assert "never reaches the script" in refusal("run: python train.py", sets=["lr=1"])
    assert "Did you mean 'epochs'?" in load(RUN + "params: {epochs: 1}", sets=["epoch=2"]).warnings[0]
    assert "checkpoints.watch" in load("extends: resnet-lincls\ncode: .\n" + RUN).warnings[0]
    assert load("extends: resnet-lincls").warnings == []


SECRET = "dummy0123456789abcdef0123456789"


@pytest.mark.parametrize(
    ("content", "sets"),
    [
        (f"{RUN}env: {{WANDB_API_KEY: {SECRET}}}", []),
        (f"{RUN}env: {{PROXY: 'http://me:{SECRET}@proxy'}}", []),
        (f"{RUN}params: {{innocent: {SECRET}}}\nsecrets: [MINE]", []),
        (f"run: python train.py --api-key {SECRET}", []),
        (RUN, [f"db.password={SECRET}"]),
        (f"{RUN}secrets: [KEY={SECRET}]", []),
    ],
)
def test_a_secret_is_refused_and_not_repeated(content, sets, monkeypatch):
    monkeypatch.setenv("MINE", SECRET)
    message = refusal(content, sets=sets)
    assert "secrets" in message and SECRET not in message


def test_ordinary_values_are_not_taken_for_secrets():
    params = (
        "{pad_token: <|extra_token_100|>, max_token: 4096, api_key: none, tokenizer: bert-base-uncased-v2}"
    )
    assert len(load(f"{RUN}params: {params}\nenv: {{SECRET_KEY_FILE: /run/keys/0123456789}}").job.params) == 4
