"""The flags that several commands share, and the model, cluster and plan that they describe.

A command takes them as `**options`, and hands that dict to `model_from` and `cluster_from`.
The library loads inside the functions, so that `--help` stays quick.
"""

import re
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import contextmanager
from typing import TYPE_CHECKING, Any

import click

from shardwise.common import values
from shardwise.common.errors import InputError

if TYPE_CHECKING:
    from shardwise.core.model import Model
    from shardwise.core.plan import Plan
    from shardwise.devices.cluster import Cluster
    from shardwise.devices.device import Device
    from shardwise.formats.torchrec_plans.settings import TorchRecSettings

Options = Mapping[str, Any]


class _Quantity(click.ParamType):
    """A flag's number above 0, which may be typed with its unit."""

    def __init__(self, read: Callable[[object], float], whole: bool = False) -> None:
        self.name, self._read, self._whole = read.__name__, read, whole

    def convert(
        self, value: object, param: click.Parameter | None, ctx: click.Context | None
    ) -> float:
        try:
            number = self._read(value)
        except ValueError as error:
            self.fail(str(error), param, ctx)
        if number <= 0 or (self._whole and not isinstance(number, int)):
            self.fail(f"{value} is not a {'whole ' * self._whole}number above 0.", param, ctx)
        return number


#: The types of flags that take `40M`, `2.5M`, `30s` and `6ms`.
COUNT, AMOUNT = _Quantity(values.count, whole=True), _Quantity(values.amount)
SECONDS, MILLISECONDS = _Quantity(values.seconds), _Quantity(values.milliseconds)

#: Each flag's placeholder and help. The library reads and checks the values.
_MODEL_FLAGS = {
    "batch_size": ("N", "Samples per rank and step."),
    "optimizer": (
        "NAME",
        "sgd, adagrad, rowwise_adagrad, adam or another of FBGEMM's, for tables that name none.",
    ),
    "inference": (None, "Plan for serving: forward only."),
    "dtype": ("NAME", "fp32, fp16, bf16, int8 or int4, for every table."),
    "dim": ("N", "The width of every table, as a list of table sizes needs."),
    "wire_dtype": ("NAME", "fp32, fp16 or bf16: how outputs and gradients travel."),
    "dense_parameters": ("N", "Parameters outside the tables."),
    "dense_sharding": ("NAME", "replicated or fsdp."),
    "dense_ms": ("MS", "Forward and backward time of the dense layers on one rank."),
    "dense_flops": ("N", "Their operations for one sample, to estimate that time from."),
    "dense_overlap": ("SHARE", "The share of that time that needs no embeddings."),
    "dense_activation_bytes": ("SIZE", "What they keep of one sample for the backward pass."),
    "pipeline": ("NAME", "none, TorchRec's sparse_dist or prefetch, or lookahead (TrainPipeline)."),
    "pipeline_depth": ("N", "Batches whose ids are on the device at once."),
    "accumulation_steps": ("N", "Backward passes before each step of the optimizer."),
    "sharding": ("LIST", "Allow only these sharding types, such as table_wise,row_wise."),
    "kernel": ("LIST", "Allow only these kernels, such as fused,dense."),
    "min_width": ("N", "The narrowest column shard to allow."),
    "exact_optimizer": (
        None,
        "Forbid or allow splits by column that change an optimizer's arithmetic.  "
        "[default: only if --sharding names such a type]",
    ),
    "dedup": (None, "Force or forbid sending each distinct row once.  [default: by table]"),
    "lookahead": (None, "Force or forbid sending rows ahead, under --pipeline lookahead."),
    "per_host": (None, "Force or forbid sending each distinct row once for each host."),
}
#: The switches that also have a --no- form.
_NEGATABLE = ("torchrec_dedup", "exact_optimizer", "dedup", "lookahead", "per_host")
_HOST_FLAGS = {
    "ranks_per_host": ("N", "Ranks on each host.  [default: from the device]"),
    "memory": ("SIZE", "Memory of each rank, such as 40GiB.  [default: from the device]"),
    "host_memory": ("SIZE", "Memory of each host for offloaded tables. 0 forbids offloading."),
    "network": ("SPEED", "Between hosts: 400Gb/s for each device, or '100Gb/s per host'."),
    "reserve": ("SHARE", "The share of device memory to leave free.  [default: 0.15]"),
}
_CLUSTER_FLAGS = {
    "device": ("NAME|FILE", "See `shardwise devices`.  [default: this machine's]"),
    "world_size": ("N", "Ranks in all.  [default: one host]"),
    **_HOST_FLAGS,
    "cluster": ("FILE", "A cluster file, in place of --device and --world-size."),
}
_TORCHREC_FLAGS = {
    "torchrec_dedup": (None, "Whether TorchRec's job has use_index_dedup.  [default: its best]"),
    "torchrec_wire_dtype": ("NAME", "Its fp32, fp16 or bf16 wire.  [default: the model's]"),
    "torchrec_pipeline": ("NAME", "Its none, sparse_dist or prefetch.  [default: the model's]"),
}


def _flag(name: str) -> str:
    return "--" + name.replace("_", "-")


def _with_flags(flags: Mapping[str, tuple[str | None, str]], command: Any) -> Any:
    for name, (metavar, text) in reversed(list(flags.items())):
        kind: dict[str, Any] = {"metavar": metavar} if metavar else {"is_flag": True}
        spelt = f"{_flag(name)}/--no-{_flag(name)[2:]}" if name in _NEGATABLE else _flag(name)
        command = click.option(spelt, default=None, help=text, **kind)(command)
    return command


def model_options(command: Callable[..., Any]) -> Callable[..., Any]:
    """Add the MODEL argument and the flags that amend it."""
    return click.argument("model")(_with_flags(_MODEL_FLAGS, command))


def cluster_options(command: Callable[..., Any]) -> Callable[..., Any]:
    """Add --device, --world-size, --cluster and the flags that describe a host."""
    return _with_flags(_CLUSTER_FLAGS, command)


def host_options(command: Callable[..., Any]) -> Callable[..., Any]:
    """Add only the flags for a host, to a command that has its own --device and --world-size."""
    return _with_flags(_HOST_FLAGS, command)


def torchrec_options(command: Callable[..., Any]) -> Callable[..., Any]:
    """Add the flags that say what a TorchRec job has on, which `take_torchrec` reads."""
    return _with_flags(_TORCHREC_FLAGS, command)


def take_torchrec(arguments: dict[str, Any]) -> "TorchRecSettings":
    """Take the flags of `torchrec_options` out of a command's arguments."""
    from shardwise.formats.torchrec_plans.settings import TorchRecSettings

    with naming_flags():
        return TorchRecSettings.of(
            {name.removeprefix("torchrec_"): arguments.pop(name) for name in _TORCHREC_FLAGS}
        )


def some_options(names: Iterable[str], command: Callable[..., Any]) -> Callable[..., Any]:
    """Add only the named ones of the model's and the cluster's flags."""
    flags = {**_MODEL_FLAGS, **_CLUSTER_FLAGS}
    return _with_flags({name: flags[name] for name in names}, command)


@contextmanager
def naming_flags() -> Iterator[None]:
    """Where an error starts with the name of an argument, name its flag instead."""
    try:
        yield
    except InputError as error:
        name = re.match(r"\w+(?=: )", str(error))
        context = click.get_current_context(silent=True)
        flags = {**_MODEL_FLAGS, **_CLUSTER_FLAGS, **(context.params if context else {})}
        if name and name[0] in flags.keys() - {"model"}:
            raise InputError(_flag(name[0]) + str(error)[name.end() :]) from None
        raise


def _given(options: Options, flags: Mapping[str, Any]) -> dict[str, Any]:
    return {name: options[name] for name in flags if options.get(name) is not None}


def model_from(options: Options) -> "Model":
    """Read the model that MODEL names, with the given flags in place of its own settings."""
    from shardwise.formats.model_file import load_model

    with naming_flags():
        return load_model(options["model"], **_given(options, _MODEL_FLAGS))


def host_settings(options: Options) -> dict[str, Any]:
    """Return the host flags that were given, as keyword arguments of `Cluster.of`."""
    return _given(options, _HOST_FLAGS)


def detected_device() -> "tuple[Device, int]":
    """Return this machine's device and how many it has, and say on stderr which was taken."""
    from shardwise.common.units import format_bytes
    from shardwise.measure.detect import detect

    device, count = detect()
    click.echo(
        f"No --device given: taking this machine's {device.kind.upper()} device, {device.name} "
        f"({format_bytes(device.memory_bytes)}).",
        err=True,
    )
    return device, count


def cluster_from(options: Options) -> "Cluster":
    """Return the cluster that the flags describe. By default it is one host like this machine."""
    from shardwise.devices.cluster import Cluster

    device, world_size = options.get("device"), options.get("world_size")
    if (path := options.get("cluster")) is not None:
        if clash := _given(options, dict.fromkeys(("device", "world_size", "memory"))):
            raise InputError(
                f"--cluster and {_flag(next(iter(clash)))} both describe the ranks. "
                "Keep one of the two."
            )
        with naming_flags():
            return Cluster.load(path, **host_settings(options))
    if device is None:
        device, count = detected_device()
        world_size = count if world_size is None else world_size
    elif world_size is None:
        from shardwise.formats.device_file import load_device

        device = load_device(device)
        per_host = str(options.get("ranks_per_host"))
        # A bad --ranks-per-host is left for `Cluster.of` to refuse under its own name.
        world_size = (int(per_host) if per_host.isdecimal() else 0) or device.ranks_per_host
        click.echo(f"No --world-size given: taking one host of {world_size} ranks.", err=True)
    with naming_flags():
        return Cluster.of(device, world_size, **host_settings(options))


def load_plan(path: str) -> "Plan":
    """Read a plan that Shardwise saved."""
    from shardwise.core.plan import Plan

    return refreshed(Plan.load(path), path)


def refreshed(plan: "Plan", path: str) -> "Plan":
    """Cost a plan again if its file was edited by hand, and refuse it if it overflows."""
    if not plan.edited:
        return plan
    from shardwise.estimators.costing import refresh

    click.echo(f"{path} was edited after it was saved, so it is costed again.", err=True)
    return refresh(plan)
