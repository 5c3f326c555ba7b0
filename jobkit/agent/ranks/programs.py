"""Reads a command line: is it a Python script, a launcher, a helper, an ordinary tool, or something that may fail?"""

from __future__ import annotations

import fnmatch
import os
import re
from typing import Sequence

from jobkit.model.launchers import SHELLS
from jobkit.model.resolved_job import Processes

_PYTHON = re.compile(r"(python|pypy)[\d.]*[a-z]?")
_PIP = re.compile(r"pip[\d.]*|ensurepip")
_LAUNCHER = re.compile(
    r"torchrun|torch\.distributed\.(run|launch)|msrun|horovodrun|(llama|ascend)factory-cli|lmf|swift|megatron"
    r"|mpirun|mpiexec|(mpirun|mpiexec)\.\w+|[op]rte(run|d)|hydra_pmi_proxy"
    r"|accelerate(-launch|\.commands\.\w+)?|deepspeed(\.launcher\.\w+)?"
)
_ENVIRONMENT_MANAGERS = ("conda", "poetry", "pipenv")
_HELPER = re.compile(
    r"tail|watch|h?top|vmstat|iostat|dstat|dmesg|(npu|nvidia|rocm)-smi|nvitop|gpustat|dcgmi"
    r"|tensorboard(\.main)?|mindinsight|jupyter(-\w+)?|sshd(-session)?:?|ssh-agent|gpg-agent|dbus-daemon"
    r"|nvidia-cuda-mps-\w+"
)
# They end by themselves when whatever feeds them does.
_FILTERS = ("tee", "cat", "grep", "egrep", "sed", "awk", "gawk", "mawk", "cut", "tr", "ts", "logger")
_OTHER_INTERPRETER = re.compile(r"(perl|ruby|lua|tclsh)[\d.]*|node(js)?|julia|Rscript")
# They start the rest of their command line, which is judged in their place.
_WRAPPER = re.compile(
    r"env|time|nohup|setsid|nice|ionice|chrt|stdbuf|timeout|taskset|numactl|xargs|flock|bwrap|unshare"
    r"|sudo|su|uv|pixi|(micro)?mamba"
)
# They train nothing, and scripts let them fail all the time. Any other program may be the trainer.
_TOOL = re.compile(
    r"\[|test|true|false|yes|seq|expr|bc|echo|printf|printenv|sleep|date|which|getconf|getent|locale|envsubst"
    r"|ls(cpu|pci|blk|mod|of|b_release)?|find|tree|stat|file|readlink|realpath|pwd|du|df|sync|u?mount"
    r"|cp|mv|rm|rmdir|mkdir|ln|touch|chmod|chown|dd|head|tac|nl|wc|sort|uniq|shuf|split|paste|column|od|strings"
    r"|[fz]grep|rg|diff|cmp|patch|jq|yq|dos2unix|base64|(md5|sha\d+)sum|tar|(un|g|gun|b)?zip2?|pigz|xz|zstd|zcat|7z"
    r"|ps|pgrep|pidof|p?kill|killall|fuser|free|uptime|nproc|uname|id|whoami|ldd|ldconfig|(mp|pid|net|ib)stat|sar"
    r"|hostname|ip|ifconfig|ss|ping|nc|curl|wget|rsync|scp|ssh|git(-.+)?|aws|s5cmd|obsutil|rclone"
    r"|apt(-\w+)?|dpkg|yum|rpm|sysctl|tmux|screen|squeue|sinfo|sacct|scontrol|hccn_tool|msnpureport|ibv_\w+"
)
_QUESTIONS = {"-V", "-VV", "-h", "--version", "-version", "--help"}


class Program:
    """What a process runs, going by its command line."""

    def __init__(self, command: Sequence[str]) -> None:
        self.command = list(command) or [""]
        # A daemon such as sshd rewrites its first word into a sentence.
        first = self.command[0]
        self.executable = os.path.basename(first.partition(": ")[0])
        self.is_python = bool(_PYTHON.fullmatch(self.executable))
        self.is_interpreter = self.is_python or bool(_OTHER_INTERPRETER.fullmatch(self.executable))
        self.is_shell = self.executable in SHELLS
        self.options, self.target = "", ""  # the interpreter's own letters, and its script or module
        if self.is_interpreter or self.is_shell:
            self._read_arguments()
        self.name = os.path.basename(self.target) if self.target and not self.is_inline else self.executable

    def __str__(self) -> str:
        text = " ".join(" ".join([os.path.basename(self.command[0]), *self.command[1:]]).split())
        return text if len(text) <= 80 else f"{text[:77]}..."

    @property
    def is_inline(self) -> bool:
        """Whether the code is on the command line, as with `python -c`."""
        return self._inline_letter in self.options

    @property
    def is_question(self) -> bool:
        """Whether it only asks for something, as `python -c`, `perl -e` and `nvcc --version` do."""
        if self.is_inline:
            return not self.is_shell
        return not self.target and bool(_QUESTIONS.intersection(self.command[1:2]))

    @property
    def is_tool(self) -> bool:
        """Whether it is one of the system's ordinary tools, whose end says nothing about the training."""
        known = _TOOL.fullmatch(self.executable) or self.is_filter
        return bool(known) and not self.command[0].startswith("./")

    @property
    def is_wrapper(self) -> bool:
        """Whether it starts another command, as `nohup` and the entrance to jobkit's sandbox do."""
        return bool(_WRAPPER.fullmatch(self.executable)) or self.target.endswith(
            "/jobkit/compat/private_root.py"
        )

    @property
    def is_launcher(self) -> bool:
        """Whether it starts the trainers, and trains nothing itself."""
        return bool(_LAUNCHER.fullmatch(self.name))

    @property
    def starts_for_the_job(self) -> bool:
        """Whether what it starts is the job's own, as with a launcher or `conda run`."""
        return self.is_launcher or self.name in _ENVIRONMENT_MANAGERS

    @property
    def is_filter(self) -> bool:
        """Whether it only passes on what comes through a pipe, as `tee` does."""
        return self.executable in _FILTERS

    def is_helper(self, named: Processes) -> bool:
        """Whether it is a monitor or a server, well known or named by the job."""
        return bool(_HELPER.fullmatch(self.name)) or self._matches(named.helpers)

    def may_fail(self, named: Processes) -> bool:
        """Whether its bad end leaves the run unharmed."""
        return bool(_PIP.fullmatch(self.name)) or self.is_helper(named) or self._matches(named.may_fail)

    def may_train(self, named: Processes) -> bool:
        """Whether nothing says that it is less than the training."""
        return not (self.is_tool or self.is_question or self.may_fail(named))

    @property
    def _inline_letter(self) -> str:
        return "c" if self.is_python or self.is_shell else "e"

    def _matches(self, patterns: Sequence[str]) -> bool:
        # A subshell has its script's command line, so an argument must not match by itself.
        texts = (self.name, self.target, " ".join([self.executable, *self.command[1:]]))
        return any(fnmatch.fnmatchcase(text, pattern) for pattern in patterns for text in texts if text)

    def _read_arguments(self) -> None:
        words = iter(self.command[1:])
        valued = "cmWX" if self.is_python else "oO" if self.is_shell else "eIM"
        for word in words:
            if not word.startswith("-") or word == "-":
                self.target = word
                return
            if word.startswith("--"):
                continue
            for index, letter in enumerate(word[1:], 2):
                self.options += letter
                if letter in valued:
                    value = word[index:] or next(words, "")
                    if letter in "cm":
                        self.target = value
                        return
                    break
