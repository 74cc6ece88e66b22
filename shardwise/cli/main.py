"""The `shardwise` command: its table of subcommands, and the one place that reports failures."""

import functools
import importlib
import io
import os
import sys
import warnings
from collections.abc import Sequence
from typing import NoReturn

import click

from shardwise.common.errors import ShardwiseError, suggest
from shardwise.reports.text import printable

#: Each is `command` in `shardwise.cli.NAME`, which loads only when it runs, to keep --help quick.
COMMANDS = {
    "plan": "Find the fastest way to shard a model's tables over a cluster.",
    "show": "Print a saved plan, or write it as an HTML report.",
    "explain": "Say what limits a plan, and why a table is where it is.",
    "compare": "Set strategies, devices and saved plans side by side.",
    "size": "Find the fewest devices that hold a model or meet a step time.",
    "diff": "Show what changes between two plans, and what the move costs.",
    "verify": "Check on local ranks that a plan gives the unsharded numbers.",
    "run": "Train a small DLRM under a plan and measure its steps.",
    "profile": "Measure pooling factors and skew from sample batches.",
    "calibrate": "Time this machine's kernels and write a device file.",
    "check-gpus": "Check the numbers on this machine's GPUs, for a first run or a bug report.",
    "devices": "List the known devices and their figures.",
}
DEBUG_VARIABLE = "SHARDWISE_DEBUG"


class _LazyGroup(click.Group):
    """A group of commands that imports each one only when it runs."""

    def list_commands(self, ctx: click.Context) -> list[str]:
        return list(COMMANDS)

    def get_command(self, ctx: click.Context, cmd_name: str) -> click.Command | None:
        if cmd_name in COMMANDS:
            return importlib.import_module(f"shardwise.cli.{cmd_name.replace('-', '_')}").command
        if ctx.resilient_parsing or cmd_name.startswith("-"):
            return None
        raise click.UsageError(f"no command {cmd_name!r}. {suggest(cmd_name, COMMANDS)}", ctx)

    def format_commands(self, ctx: click.Context, formatter: click.HelpFormatter) -> None:
        with formatter.section("Commands"):
            formatter.write_dl(list(COMMANDS.items()))


@click.group(
    cls=_LazyGroup,
    context_settings={"help_option_names": ["-h", "--help"], "max_content_width": 100},
)
@click.version_option(package_name="shardwise", message="shardwise %(version)s")
def cli() -> None:
    """Plan how a recommendation model's embedding tables are sharded, and estimate the cost.

    \b
    Start with:  shardwise plan mlperf-dlrm --device h100 --world-size 8
    Exit status: 0 done, 2 bad input, 3 no plan, 1 anything else.
    """


def run(args: Sequence[str] | None = None) -> int:
    """Run one command line and return its exit status."""
    warn_once = functools.cache(functools.partial(_tell, "Warning"))
    with warnings.catch_warnings():
        warnings.showwarning = lambda message, *_, **__: warn_once(str(message))
        try:
            status = cli.main(args, "shardwise", standalone_mode=False)
            sys.stdout.flush()
        except ShardwiseError as error:
            _tell("Error", error)
            return error.exit_status
        except click.ClickException as error:
            error.show()
            return error.exit_code
        except (click.Abort, KeyboardInterrupt):
            _tell("Error", "interrupted")
            return 1
        except BrokenPipeError:
            # The reader has left. Keep the flush at exit from failing again.
            os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
            return 1
        except Exception as error:
            if os.environ.get(DEBUG_VARIABLE):
                raise
            _tell(
                "Error", f"{type(error).__name__}: {error}\nSet {DEBUG_VARIABLE}=1 for a traceback."
            )
            return 1
    return status if isinstance(status, int) else 0


def main() -> NoReturn:
    """Run the process's command line, and exit with its status."""
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(errors="backslashreplace")
    sys.exit(run())


def _tell(kind: str, message: object) -> None:
    lines = map(printable, str(message).split("\n"))
    print(f"{kind}: " + "\n".join(lines), file=sys.stderr)
