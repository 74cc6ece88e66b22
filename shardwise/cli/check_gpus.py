"""`shardwise check-gpus`."""

from collections.abc import Sequence
from importlib.util import find_spec

import click

from shardwise.cli import options
from shardwise.cli.output import emit, output_options
from shardwise.cli.progress import progress
from shardwise.common.errors import ShardwiseError, some
from shardwise.common.installation import install_advice
from shardwise.reports.checkup import CheckupReport

#: Assumed: as many ids as keep a step near a few milliseconds on each kind of device.
_IDS = {"cuda": 131_072, "cpu": 2048}


@click.command("check-gpus")
@click.option(
    "--world-size",
    type=click.IntRange(1, 64),
    metavar="N",
    help="Ranks to start.  [default: every GPU, or 2 with --cpu]",
)
@click.option("--cpu", is_flag=True, help="Run on CPU ranks, to tell a GPU's fault from ours.")
@click.option(
    "--ids",
    type=click.IntRange(1, 2**20),
    metavar="N",
    help="Ids of each rank in a timed step.  [default: 131072, or 2048 with --cpu]",
)
@click.option(
    "--timeout",
    type=options.SECONDS,
    default=300,
    metavar="N",
    show_default=True,
    help="Seconds after which a check counts as hung.",
)
@output_options
def command(
    world_size: int | None,
    cpu: bool,
    ids: int | None,
    timeout: float,
    as_json: bool,
    output: Sequence[str],
    everything: bool,
) -> None:
    """Check Shardwise's numbers on this machine's GPUs, and time its exchange of rows.

    Starts a rank on each GPU, or joins those of torchrun. Without FBGEMM or TorchRec it runs the
    checks that need only torch. Paste the result into a bug report. Exits 1 if a check fails.
    """
    if not find_spec("torch"):
        raise ShardwiseError(f"shardwise check-gpus needs torch at least.\n{install_advice()}")
    with progress("Checking") as tell:
        from shardwise.measure.checkup.checks import prepare
        from shardwise.measure.launch import speaks_for_all

        checkup = prepare("cpu" if cpu else "cuda", world_size, timeout)
        checkup.run(ids or _IDS[checkup.device_type], tell)
    # A rank that has raised may be the only one that gets this far.
    if not (speaks_for_all() or checkup.out_of_step):
        return
    emit(CheckupReport(checkup), as_json, output, everything)
    if checkup.failed:
        raise ShardwiseError(f"these checks failed: {some(checkup.failed)}.")
