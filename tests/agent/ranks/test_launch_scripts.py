"""The verdict on launch scripts as people write them, under bash and dash, on new kernels and on old ones."""

import os
import shutil
import subprocess
import sys

import pytest

from tests.support.node import supervise_all
from tests.support.programs import bare_python37, unavailable

TRAIN = """\
import os, signal, sys, time
how = sys.argv[1]
print("training")
if how == "raise":
    raise ValueError("bad shape")
if how == "exit":
    raise SystemExit(3)
if how == "_exit":
    os._exit(int(sys.argv[2]))
if how == "c_exit":
    import ctypes
    ctypes.CDLL(None).exit(int(sys.argv[2]))
if how.startswith("SIG"):
    time.sleep(0.3)
    os.kill(os.getpid(), getattr(signal, how))
if how == "late":
    time.sleep(2)
    open("done", "w").close()
    sys.exit(int(sys.argv[2]))
if how == "flaky" and not os.path.exists("tried"):
    open("tried", "w").close()
    sys.exit(1)
if how == "flaky" and sys.argv[2:]:
    time.sleep(int(sys.argv[2]))
if how == "by_seed":
    sys.exit(int(os.environ["SEED"]))
if how == "children":
    os.system("python train.py raise")
    if os.fork() == 0:
        sys.exit(7)
    os.wait()
if how == "forks_and_dies":
    if os.fork():
        os.kill(os.getpid(), signal.SIGKILL)
    time.sleep(600)
if how == "exec":
    os.execvp(sys.argv[2], sys.argv[2:])
if how == "closes":
    os.closerange(3, 2000)
    time.sleep(1)
    sys.exit(int(sys.argv[2]))
if how == "shell":
    os.system(sys.argv[2])
while how == "chatty":
    print("load: 3%")
    time.sleep(0.1)
if how == "slow":
    for step in range(60):
        print("step", step)
        time.sleep(0.1)
if how == "idle":
    time.sleep(600)
"""
# A launcher that loses its workers' exit codes, as msrun does.
MSRUN = """\
import os, subprocess, sys
workers = [
    subprocess.Popen([sys.executable, "train.py", how], env={**os.environ, "RANK": str(rank)})
    for rank, how in enumerate(sys.argv[1:])
]
[worker.wait() for worker in workers]
"""
# A trainer that is not Python. It takes its exit code or minus its signal, and its life in tenths of a second.
COMPILED = """\
#include <signal.h>
#include <stdlib.h>
#include <unistd.h>
int main(int count, char **words) {
    int code = atoi(words[1]);
    int tenths = count > 2 ? atoi(words[2]) : 10;
    if (tenths) usleep(100000 * tenths);
    return code < 0 ? raise(-code) : code;
}
"""
OTHER_SCRIPTS = {
    "usage.sh": 'sleep 1; if [ $# = 0 ]; then echo "Usage: usage.sh DATA"; exit 2; fi; python train.py "$1"',
    "tidy.sh": "sleep 1; rm no-such-file",
    "fit.pl": "sleep 1; exit $ARGV[0];",
}
SETTINGS = {"processes": {"helpers": ["monitor.py"], "may_fail": ["optional*"]}, "timeouts": {"save": 1}}
OK = None

# Each script, with the kind and exit code of its failure.
SHAPES = {
    "python train.py ok | tee log": OK,
    "python train.py ok 2>&1 | tee log | grep -v x": OK,
    "python train.py late 0 &": OK,
    "python train.py late 0 | tee log &": OK,
    "python train.py ok & python train.py ok & wait": OK,
    "(sleep 2; python train.py late 0) &": OK,
    "(while [ ! -f go ]; do sleep 0.2; done; python train.py late 0) & (sleep 2; touch go) &": OK,
    "set -e; yes | head -1; python train.py ok": OK,
    "python -c 'import no_such_module' || true; python train.py ok": OK,
    "python -m pip no-such-command; python train.py ok": OK,
    "python train.py flaky || python train.py flaky": OK,
    "until python train.py flaky; do sleep 3; done": OK,
    "python optional.py raise; python train.py ok": OK,
    "python monitor.py idle & python train.py ok; kill $!": OK,
    "python monitor.py idle & python train.py ok": OK,
    "touch log; tail -f log & python train.py ok": OK,
    "touch log; (tail -f log | grep x) & python train.py ok": OK,
    "(while true; do date; sleep 600; done) & python train.py ok": OK,
    "for i in 1 2 3; do date; sleep 600; done > use.log & python train.py ok": OK,
    "python train.py children | cat": OK,
    "python train.py _exit 0 | cat": OK,
    "python train.py c_exit 0 | cat": OK,
    "python train.py exec true | cat": OK,
    "python train.py closes 0 | cat": OK,
    "export PYTHONPATH=.; python train.py late 0 | tee log": OK,
    "python2.1 -V || python train.py ok": OK,
    "python -E --version; python -I train.py ok": OK,
    "./fit 0 | tee log": OK,
    "./fit 0 &": OK,
    "./fit 0 0 | tee log": OK,
    "(no-such-tool); python train.py ok; if [ -x ./fitt ]; then ./fitt | tee log; fi": OK,
    "./fit 0 3 | cat & sleep 0.1; kill -STOP $!; kill -CONT $!; trap 'exit 0' USR1; wait; kill -USR1 $$; exit 1": OK,
    "./fit 0 0 > log & wait": OK,
    "if [ -f data ]; then ./fit 1 | tee log; fi": OK,
    "no-such-tool; python train.py ok; if [ -f data ]; then ./fit 1 | tee log; fi": OK,
    "which x; mkdir .; echo a | grep b | wc; (sleep 1; echo a) | grep -q b; true": OK,
    "./fit 2 || true; ./fit 3 | cat || true; FIT=./fit; $FIT 4 || :": OK,
    "if ./fit 1; then echo fast; fi; x=$(./fit 2 | cat); echo done": OK,
    "./fit 1 2; ./fit 0 20; echo done": OK,
    "sh tidy.sh | tee log; python train.py ok; no-such-tool; true": OK,
    "main() { echo nothing to do; }; main | tee log; set | sort > variables": OK,
    "if [ -f data ]; then python train.py raise | tee log; fi": OK,
    "./fit 0 6000 & python train.py late 0; kill $!": OK,
    "./fit -13 | head -1; python train.py ok": OK,
    "cp fit optional; ./optional -11 | cat; python train.py ok": OK,
    "sh usage.sh ok | tee log": OK,
    "python train.py shell 'python msrun ok ok'": OK,
    "./fit 3 | tee log": ("error", 3),
    "./fit 3 2>&1 | tee log && python train.py late 0": ("error", 3),
    "FIT=./fit; $FIT 3 | tee log; python train.py late 0": ("error", 3),
    "./fit 3 & ./fit 0 20 & wait": ("error", 3),
    "python train.py ok; (nohup ./fit 3 > log 2>&1 &); sleep 2": ("error", 3),
    "./fit 3; echo done": ("error", 3),
    "./fit -11 5; python train.py late 0": ("error", 139),
    "./fit -9 | tee log": ("interruption", 137),
    "perl fit.pl 4 | tee log": ("error", 4),
    "sh usage.sh | tee log": ("error", 2),
    "sh usage.sh exit | tee log": ("error", 3),
    "./fit 1 0 | tee log": ("error", 1),
    "python train.py ok; ./fit 5 0 | tee log": ("error", 5),
    "python train.py ok; ./fit -11 0 > log 2>&1 & wait": ("error", 139),
    "python train.py ok; (FIT=./fit; nohup env A=1 $FIT 5 0 > log 2>&1 &)": ("error", 5),
    "python train.py ok; ./fitt 0 > log 2>&1 & wait": ("error", 1),
    "./fit 5 0; echo done": ("error", 5),
    "./fit 0 > no-folder/log & wait": ("error", 1),
    "./fit 1 0 > log 2>&1 & wait": ("error", 1),
    "python -I -S train.py _exit 1 | cat": ("error", 1),
    "python train.py ok; ./fitt 0 | tee log": ("error", 127),
    "nohup python3.1 train.py ok > log 2>&1 & wait": ("error", 1),
    "python train.py shell 'python msrun ok exit'": ("error", 3),
    "python3.1 train.py ok 2>&1 | tee log": ("error", 127),
    "python missing.py | tee log": ("error", 2),
    "python train.py raise": ("error", 1),
    "python train.py raise 2>&1 | tee log": ("error", 1),
    "python train.py exit | tee log": ("error", 3),
    "python train.py exit; echo done": ("error", 3),
    "python train.py exit || true": ("error", 3),
    "python train.py _exit 4 | cat": ("error", 4),
    "python train.py c_exit 5 | cat": ("error", 5),
    "python train.py SIGKILL | tee log": ("interruption", 137),
    "python train.py SIGSEGV | tee log": ("error", 139),
    "python train.py SIGABRT & wait": ("error", 134),
    "python train.py forks_and_dies | cat": ("interruption", 137),
    "python train.py raise & wait": ("error", 1),
    "python train.py raise & sleep 600 & python train.py idle & wait": ("error", 1),
    "nohup python train.py raise > train.log 2>&1 & sleep 1": ("error", 1),
    "(python train.py raise &); sleep 1": ("error", 1),
    "setsid python train.py late 6 &": ("error", 6),
    "x=$(python -m train exit); true": ("error", 3),
    "python - exit < train.py | cat": ("error", 3),
    "python train.py exit; python train.py exit; python train.py ok": ("error", 3),
    "for s in 2 0; do SEED=$s python train.py by_seed; done": ("error", 2),
    "python train.py exec python train.py exit | cat": ("error", 3),
    "python train.py closes 8 | cat": ("error", 8),
    "export PYTHONPATH=.; python train.py late 9 | tee log": ("error", 9),
    "PYTHONPATH=. python train.py SIGKILL | tee log": ("interruption", 137),
    "python train.py late 0; PYTHONPATH=. python train.py raise | tee log": ("error", 1),
    "python -I train.py late 9; true": ("error", 9),
    "python msrun ok SIGKILL | tee log": ("interruption", 137),
}
# A shell, whether the kernel is taken for one before 6.16, and whether Python is 3.7.
SYSTEMS = [
    ("bash", False, False),
    ("dash", True, False),
    pytest.param(("bash", True, True), marks=pytest.mark.extended),
    pytest.param(("dash", False, True), marks=pytest.mark.extended),
]

pytestmark = pytest.mark.slow


def project(folder):
    folder.mkdir(exist_ok=True)
    for name in ("train.py", "monitor.py", "optional.py"):
        (folder / name).write_text(TRAIN)
    for name, text in OTHER_SCRIPTS.items():
        (folder / name).write_text(text)
    (folder / "msrun").write_text(MSRUN)
    (folder / "pip.py").write_text("raise SystemExit(1)")
    return folder


def job_for(folder, script, shell="bash", **settings):
    (project(folder) / "run.sh").write_text(script + "\n")
    return {"folder": folder, "command": [shell, "run.sh"], "job": SETTINGS, **settings}


@pytest.fixture(scope="module")
def compiled(tmp_path_factory):
    if not (shutil.which("cc") and shutil.which("perl")):
        unavailable("a C compiler or Perl is missing")
    program = tmp_path_factory.mktemp("compiled") / "fit"
    subprocess.run(["cc", "-x", "c", "-o", program, "-"], input=COMPILED, text=True, check=True)
    return program


@pytest.fixture(scope="module", params=SYSTEMS, ids=str)
def outcomes(request, tmp_path_factory, compiled):
    shell, old_kernel, python37 = request.param
    if not shutil.which(shell):
        unavailable(f"{shell} is missing")
    top = tmp_path_factory.mktemp("shapes")
    jobs = [job_for(top / str(n), script, shell, old_kernel=old_kernel) for n, script in enumerate(SHAPES)]
    for job in jobs:
        shutil.copy(compiled, job["folder"])
    found = supervise_all(jobs, *([bare_python37()] if python37 else []))
    return {script: {**outcome, **job} for script, outcome, job in zip(SHAPES, found, jobs)}


def test_every_shape_gets_its_verdict(outcomes):
    wrong = {}
    for script, expected in SHAPES.items():
        outcome = outcomes[script]
        cause = outcome.get("cause")
        verdict = cause and (cause["kind"], cause["exit_code"])
        healthy = expected is OK
        if "crash" in outcome or verdict != expected or outcome["left"]:
            wrong[script] = outcome
        elif (outcome["undisturbed"], any(outcome["codes"])) != (healthy, not healthy):
            wrong[script] = f"the saves would be misjudged: {outcome}"
        elif healthy and " late " in script and not (outcome["folder"] / "done").exists():
            wrong[script] = "the trainer was cut off"
    assert not wrong, "\n\n".join(f"{script}\n{outcome}" for script, outcome in wrong.items())


def test_a_hidden_failure_is_explained(outcomes):
    for script in (
        "python train.py raise 2>&1 | tee log",
        "nohup python train.py raise > train.log 2>&1 & sleep 1",
    ):
        outcome = outcomes[script]
        assert outcome["cause"]["message"] == "Rank 0 (train.py) exited with code 1."
        assert outcome["cause"]["last_lines"][-1] == "ValueError: bad shape"
        assert "processes.may_fail" in outcome["notices"][-1]
    assert outcomes["python msrun ok SIGKILL | tee log"]["cause"]["rank"] == 1
    assert outcomes["touch log; tail -f log & python train.py ok"]["notices"] == [
        "jobkit ended the helpers that the script left running: tail."
    ]


def test_the_hook_and_the_trap_are_invisible_and_chain_to_the_users_own(tmp_path):
    look = (
        "import faulthandler, signal, sys, builtins; "
        "print(sys.path, sys.modules.get('sitecustomize'), sys.excepthook, sys.exit, "
        "getattr(builtins, 'OWN', None), [signal.getsignal(n) for n in signal.Signals])"
    )
    script = f"""
        set -eux
        false | true
        echo "${{PIPESTATUS[*]}} $_ ${{FROM_USER-}}"
        python -c "{look}"
        export PYTHONPATH=own
        python -c "{look}"
    """
    job = job_for(tmp_path, script, env={"BASH_ENV": "start.sh", "PYTHONPATH": "own"})
    (tmp_path / "own").mkdir()
    (tmp_path / "own/sitecustomize.py").write_text("import builtins; builtins.OWN = 'loaded'")
    (tmp_path / "start.sh").write_text("FROM_USER=sourced")
    (outcome,) = supervise_all([job])
    path = f"{os.path.dirname(sys.executable)}:{os.environ['PATH']}"
    plain = subprocess.run(
        job["command"],
        cwd=tmp_path,
        env={**job["env"], "PATH": path},
        text=True,
        stdout=subprocess.PIPE,
        stderr=subprocess.STDOUT,
    )
    assert outcome["cause"] is None and "loaded" in plain.stdout and "sourced" in plain.stdout
    assert sorted(outcome["log"].splitlines()) == sorted(plain.stdout.splitlines())


def test_an_unknown_leftover_is_awaited_and_named_unless_it_could_be_the_trainer(tmp_path):
    scripts = [
        "python train.py idle & python train.py ok",
        "python monitor.py chatty & python train.py late 0",
        "python monitor.py ok; python train.py slow &",
    ]
    jobs = [
        job_for(tmp_path / str(n), script, job={"timeouts": {"hang": 3}}) for n, script in enumerate(scripts)
    ]
    silent, chatty, trainer = (outcome["cause"] for outcome in supervise_all(jobs))
    assert (silent["kind"], chatty["kind"], trainer) == ("leftover", "leftover", None)
    assert "`python train.py idle`" in silent["message"] and "processes.helpers" in silent["message"]
    assert "`python monitor.py chatty`" in chatty["message"]


def test_a_launcher_that_python_starts_in_each_rank_is_refused(tmp_path):
    (outcome,) = supervise_all([job_for(tmp_path, "python train.py shell 'python msrun idle idle'", ranks=2)])
    assert "Each rank started msrun" in outcome["cause"]["message"]


def test_a_stop_signals_the_group_of_a_living_rank_and_not_that_of_a_collected_one(tmp_path):
    script = """
        echo $$ > pid.$RANK
        if [ $RANK = 1 ]; then exec sleep 600; fi
        sleep 600 &
        until [ -s pid.1 ]; do sleep 0.1; done
        exit 3
    """
    (outcome,) = supervise_all([job_for(tmp_path, script, ranks=2)])
    collected, living = (int((tmp_path / f"pid.{rank}").read_text()) for rank in (0, 1))
    assert -living in outcome["signalled"] and -collected not in outcome["signalled"]
    assert outcome["left"] == []


def test_the_saves_of_a_second_try_count_while_it_runs_and_those_of_the_first_never_do(tmp_path):
    (outcome,) = supervise_all([job_for(tmp_path, "until python train.py flaky 2; do sleep 2; done")])
    assert outcome["cause"] is None
    assert outcome["trusted"][-2:] == [[False, False], [False, True]]
