"""The `jobkit` group: finds commands and turns expected errors into a message and an exit code."""

from __future__ import annotations

import atexit
import codecs
import errno
import gc
import io
import os
import sys
from typing import Any

import click

from jobkit import __version__
from jobkit.cli.commands import account, ckpt, data, job_files, launch, results, runs, space
from jobkit.cli.output import INTERRUPTED
from jobkit.errors import JobkitError, did_you_mean

# The sections of `jobkit --help`, each in the order of use.
SECTIONS: dict[str, list[click.Command]] = {
    "Start": [launch.submit, launch.sweep, job_files.templates, job_files.init],
    "Follow and control": [
        runs.list_runs,
        runs.status,
        runs.logs,
        runs.wait,
        runs.why,
        runs.stacks,
        runs.cancel,
        launch.resume,
        launch.rerun,
    ],
    "Results": [
        results.pull,
        results.metrics,
        results.compare,
        results.report,
        results.tensorboard,
        ckpt.ckpt,
    ],
    "Data": [data.sync_data, data.pack_dataset, data.cache_group],
    "Free space": [space.du, space.rm, space.gc],
    "Set up": [
        account.log_in,
        account.doctor,
        account.flavors,
        account.engines,
        job_files.schema,
        account.completion,
    ],
}


class Commands(click.Group):
    """The top command: it lists its commands in sections, and prints expected errors without a traceback."""

    def get_command(self, ctx: click.Context, cmd_name: str) -> click.Command | None:
        if cmd_name not in self.commands and not ctx.resilient_parsing:
            ctx.fail(f"There is no command '{cmd_name}'.{did_you_mean(cmd_name, self.list_commands(ctx))}")
        return self.commands.get(cmd_name)

    def format_commands(self, ctx: click.Context, formatter: click.HelpFormatter) -> None:
        width = max(map(len, self.commands))
        for title, commands in SECTIONS.items():
            with formatter.section(title):
                formatter.write_dl([(f"{one.name:{width}}", one.get_short_help_str(200)) for one in commands])

    def invoke(self, ctx: click.Context) -> Any:
        try:
            return super().invoke(ctx)
        except KeyboardInterrupt:
            click.echo("Interrupted.", err=True)
            ctx.exit(INTERRUPTED)
        except click.NoSuchOption as error:
            if error.ctx and not _is_near_an_option(error) and _takes_set(error.ctx.command):
                hint = f"For a parameter of the script: --set {error.option_name.lstrip('-')}=VALUE"
                raise click.UsageError(
                    f"There is no option '{error.option_name}'. {hint}", error.ctx
                ) from error
            raise
        except UnicodeEncodeError as error:
            if os.environ.get("JOBKIT_DEBUG") or sys.getfilesystemencoding() == "utf-8":
                raise
            raise click.ClickException(
                f"This locale's encoding, {sys.getfilesystemencoding()}, cannot hold {error.object!r}. "
                "Set PYTHONUTF8=1, or use a UTF-8 locale."
            ) from error
        except (JobkitError, OSError) as error:
            if os.environ.get("JOBKIT_DEBUG") or getattr(error, "errno", None) == errno.EPIPE:
                raise
            click.echo(f"{click.style('Error:', fg='red', bold=True)} {error}", err=True)
            ctx.exit(error.exit_code if isinstance(error, JobkitError) else 1)


def _takes_set(command: click.Command) -> bool:
    return any("--set" in parameter.opts for parameter in command.params)


def _is_near_an_option(error: click.NoSuchOption) -> bool:
    """click counts the dashes as likeness, and so takes --lr for --help."""
    options = [option.lstrip("-") for option in error.possibilities or ()]
    return bool(did_you_mean(error.option_name.lstrip("-"), options))


@click.group(
    cls=Commands,
    commands=[command for section in SECTIONS.values() for command in section],
    context_settings={"help_option_names": ["-h", "--help"], "max_content_width": 100},
)
@click.version_option(__version__, prog_name="jobkit")
def cli() -> None:
    """Run a training script here or on a cluster, feed it from a bucket and keep every checkpoint.

    Start with: jobkit submit resnet-lincls
    """


def _spell_out(error: UnicodeError) -> tuple[str, int]:
    """Stand in for what this terminal's encoding lacks, as GBK lacks emoji and the mark of jobkit's own lines."""
    assert isinstance(error, UnicodeEncodeError)
    text = error.object[error.start : error.end].replace("»", ">")
    return text.encode("ascii", "backslashreplace").decode(), error.end


def main() -> None:
    """Run the `jobkit` program."""
    codecs.register_error("jobkit-spell-out", _spell_out)
    for stream in (sys.stdout, sys.stderr):
        if isinstance(stream, io.TextIOWrapper):
            stream.reconfigure(errors="jobkit-spell-out", newline="")  # the same line ends on every system
    gc.set_threshold(50_000)  # a listing makes many small objects, and no cycles
    atexit.register(gc.freeze)  # spares the search for garbage as the process ends
    cli(prog_name="jobkit", windows_expand_args=False)  # or "*.jpg" and "$HOME" would not stay text
