"""`shardwise size`."""

from collections.abc import Sequence
from typing import Any

import click

from shardwise.cli.options import (
    AMOUNT,
    COUNT,
    MILLISECONDS,
    host_options,
    host_settings,
    model_from,
    model_options,
    naming_flags,
)
from shardwise.cli.output import emit, output_options
from shardwise.cli.progress import progress
from shardwise.cli.several import price_option, several
from shardwise.common.errors import InputError, NoPlanError
from shardwise.devices.catalogue import catalogue
from shardwise.devices.cluster import MAX_WORLD_SIZE
from shardwise.devices.device import DeviceKind
from shardwise.planner.sizing import MOST_RANKS
from shardwise.reports.scaling import size


@click.command("size")
@model_options
@several(
    "--device",
    "NAME|FILE",
    "By default those that --price names, or every GPU of `shardwise devices`.",
)
@click.option(
    "--step-ms",
    type=MILLISECONDS,
    metavar="MS",
    help="The longest estimated step to accept. Without it, the tables need only fit.",
)
@click.option(
    "--samples-per-s",
    type=AMOUNT,
    metavar="N",
    help="The fewest estimated samples a second to accept, over all ranks, such as 7M.",
)
@click.option(
    "--max-world-size",
    type=click.IntRange(1, MAX_WORLD_SIZE),
    default=MOST_RANKS,
    show_default=True,
    metavar="N",
    help="The most ranks to try.",
)
@click.option(
    "--global-batch-size",
    type=COUNT,
    metavar="N",
    help="Samples that all ranks share in a step. Without it, each keeps --batch-size.",
)
@price_option
@host_options
@output_options
def command(
    device: list[str],
    step_ms: float | None,
    samples_per_s: int | None,
    max_world_size: int,
    global_batch_size: int | None,
    price: Any,
    as_json: bool,
    output: Sequence[str],
    everything: bool,
    **options: Any,
) -> None:
    """Find the fewest devices that hold MODEL or meet a speed, with the scaling curve.

    Tables stay in device memory unless --host-memory is given.
    """
    try:
        model = model_from(options)  # Its dense time is for its own batch size, if it has one.
    except InputError:
        model = model_from({**options, "batch_size": options["batch_size"] or global_batch_size})
    gpus = [name for name, each in catalogue().items() if each.kind is DeviceKind.CUDA]
    devices = device or (list(price) if isinstance(price, dict) else gpus)
    with naming_flags(), progress("Sizing") as tell:
        scaling = size(
            model,
            devices,
            step_ms=step_ms,
            samples_per_s=samples_per_s,
            max_world_size=max_world_size,
            global_batch_size=global_batch_size,
            price=price,
            progress=tell,
            **host_settings(options),
        )
    emit(scaling, as_json, output, everything)
    if not any(scaling.fewest.values()):
        raise NoPlanError("no device meets the goal. Raise --max-world-size, or lower the goal.")
