"""Paths as they are typed on Windows reach the node as Linux spells them."""

import dataclasses

import pytest

from jobkit.client.jobfile import override_job
from jobkit.model.resolved_job import Input
from tests.client.submit.test_bundle import shipped
from tests.support.job_files import load, refusal, write_files


@pytest.fixture(autouse=True)
def files(project):
    write_files(project, {"conf/a.yaml": "", "go.sh": "ls\n", "tool.py": "#!/usr/bin/env python\n"})


@pytest.mark.parametrize(
    ("typed", "meant"),
    [
        (r".\train.py", "python ./train.py"),
        (r".\tool.py", "./tool.py"),
        ("./go.sh", "bash ./go.sh"),
        (r"python .\train.py --config conf\a.yaml", "python ./train.py --config conf/a.yaml"),
        (r"python train.py --in=.\conf\ log=conf\new.txt", "python train.py --in=./conf/ log=conf/new.txt"),
        (r"python train.py --out ${{output}}\a\b", "python train.py --out ${{output}}/a/b"),
        (r"python train.py \d+ conf\d+ a\tb\n Q:\nA:x .\n", None),
    ],
)
def test_run(typed, meant):
    loaded = load(f"run: {typed}")
    assert (" ".join(loaded.job.run), loaded.warnings) == (meant or typed, [])


def test_parameters_and_variables_stay_respelled_in_a_rerun():
    text = "run: python train.py ${{params}}\nparams: {a: conf\\a.yaml}\nenv: {A: .\\conf}\n"
    job = load(text + "declare: {a: {}, b: {}, c: {default: conf\\c.txt}}", sets=[r"b=conf\a.yaml"]).job
    for one in (job, override_job(job, sets=["env.B=1"])):
        assert one.params == {"a": "conf/a.yaml", "b": "conf/a.yaml", "c": "conf/c.txt"}
        assert one.env["A"] == "./conf"


@pytest.mark.parametrize(
    ("word", "cause"),
    [
        (r"results\first", "write results/first"),
        (r"--data=D:\data", "is a Windows path"),
        ("D:/data", "is a Windows path"),
        (r"\\server\share", "is a Windows path"),
    ],
)
def test_what_may_be_a_path_or_text_is_kept_and_pointed_out(word, cause):
    loaded = load(f"run: python train.py {word}")
    assert loaded.job.run[-1] == word and cause in loaded.warnings[0]


@pytest.mark.parametrize(
    ("text", "cause"),
    [
        ("run: python train.py\noutputs: [D:\\out]", "is a Windows path"),
        (r"run: python D:\other\train.py", "outside the code folder"),
        (r"run: .venv\Scripts\python train.py", "a program for Windows"),
        ("run: python.exe train.py", "a program for Windows"),
        (r"run: .\train.bat", "a program for Windows"),
        ("run: python Train.py", "Did you mean 'train.py'?"),
    ],
)
def test_what_a_node_cannot_have_is_refused(text, cause):
    assert cause in refusal(text)


def test_outputs_and_patterns():
    job = load(
        "run: python train.py\noutputs: [out\\a]\nignore_outputs: [tmp\\*.png, 'a\\[1]']\n"
        "inputs: {data: {from: conf, include: [.\\train\\]}}"
    ).job
    assert (job.outputs, job.ignore_outputs) == (["out/a"], ["tmp/*.png", r"a\[1]"])
    assert job.inputs["data"].include == ["/train/"]


def test_jobkitignore(project):
    rules = "data\\raw\\\r\n.\\logs\\*.txt\r\n!logs\\keep.txt\r\n\\#a\r\n.*\r\n"
    write_files(project / "app", {".jobkitignore": rules})
    kept = {"data/labels", "logs/keep.txt"}
    write_files(project / "app", dict.fromkeys([*kept, "data/raw/a", "logs/a.txt", "#a"], ""))
    assert shipped(project / "app") == kept


def test_ignore_files_ignore_case_where_the_disk_does(project):
    write_files(project / "app", {".gitignore": ".*\nkeys/\n", "Keys/a": "", "b": ""})
    assert shipped(project / "app") == {"Keys/a", "b"}
    (project / "app/.GITIGNORE").symlink_to(".gitignore")
    assert shipped(project / "app") == {"b"}


def test_a_run_from_windows_is_run_again_from_linux():
    job = load("run: python train.py\ninputs: {data: conf}").job
    written = dataclasses.replace(job.written, sources={"data": r"C:\数据"})
    job = dataclasses.replace(job, inputs={"data": Input("obs://lab/inputs/1/data/")}, written=written)
    assert override_job(job).inputs == job.inputs
