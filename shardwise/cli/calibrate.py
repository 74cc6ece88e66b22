"""`shardwise calibrate`."""

import click

from shardwise.cli import options
from shardwise.cli.options import naming_flags
from shardwise.cli.progress import progress
from shardwise.common.files import check_writable
from shardwise.devices.device import Calibration, Device
from shardwise.measure.calibration import SECONDS, calibrate
from shardwise.reports.document import Grid, Section
from shardwise.reports.terminal import print_sections
from shardwise.reports.text import printable


@click.command()
@click.option(
    "--device",
    metavar="NAME|FILE",
    help="The device that this machine has.  [default: detected]",
)
@click.option(
    "--world-size",
    type=click.IntRange(1),
    metavar="N",
    help="Ranks to time together.  [default: every GPU, or 2 on a CPU]",
)
@click.option(
    "--seconds",
    type=options.SECONDS,
    default=SECONDS,
    metavar="N",
    help="About how long to take.",
    show_default=True,
)
@click.option(
    "--backend",
    type=click.Choice(["fbgemm", "torch"]),
    help="Whose kernels to time.  [default: FBGEMM's, if it is installed]",
)
@click.option(
    "--torch-device",
    metavar="NAME",
    help="Time kernels alone on this torch device, such as xpu or mps.",
)
@click.option(
    "-o",
    "--output",
    default="calibrated.yaml",
    metavar="FILE",
    help="The device file to write, .yaml or .json.  [default: calibrated.yaml]",
)
def command(
    device: str | None,
    world_size: int | None,
    seconds: float,
    backend: str | None,
    torch_device: str | None,
    output: str,
) -> None:
    """Time this machine's kernels and collectives, and write a device file for --device.

    Leave the machine otherwise idle. Under torchrun, the network between hosts is timed too.
    """
    check_writable(output)
    with progress("Calibrating") as tell, naming_flags():
        measured = calibrate(
            device,
            world_size,
            seconds=seconds,
            backend=backend,
            torch_device=torch_device,
            progress=tell,
        )
    from shardwise.measure.launch import speaks_for_all

    if speaks_for_all() and measured.calibration:
        measured.save(output)
        print_sections([_summary(measured, measured.calibration)])
        click.echo(f"Wrote {printable(output)}. Pass it to --device.", err=True)


def _summary(device: Device, fit: Calibration) -> Section:
    rows = [
        [sort, f"{fit.cases[sort]:,}", f"{median:.0%}", f"{p90:.0%}"]
        for sort, (median, p90) in fit.errors.items()
    ]
    notes = ["Errors are those of the quarter of the cases that was left out of the fit."]
    if missing := [sort for sort in ("collectives", "steps") if sort not in fit.errors]:
        notes.append(f"Not timed, so left at the defaults: {' and '.join(missing)}.")
    facts = [("hardware", fit.hardware), ("kernels", fit.backend)]
    if "network_byte_ns" in fit.coefficients:
        gb_s = device.network_gb_s
        facts.append(("network", f"{gb_s:g} GB/s ({8 * gb_s:.3g} Gb/s) each way, measured"))
    return Section(
        f"Calibration of {device.name}",
        facts=facts,
        grid=Grid(["timed", "cases", "median error", "90th percentile"], "<>>>", rows),
        sentences=notes,
    )
