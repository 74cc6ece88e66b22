"""The model and the cluster that a plan made by TorchRec tells of."""

from typing import Any

from shardwise.common.errors import InputError, some, warn
from shardwise.common.schema import Location
from shardwise.common.units import format_bytes
from shardwise.core.layout import Kernel
from shardwise.core.model import Model
from shardwise.devices.cluster import Cluster
from shardwise.formats.columns import Entry
from shardwise.formats.torchrec_plans.records import TorchRecPlan, TorchRecTable

#: No form of the plan names its device, so one is assumed for each type.
STAND_IN_DEVICES = {"cuda": "h100", "cpu": "cpu", "mtia": "mtia-2i"}
#: However much the dense layers took, tables keep this share of a device's memory.
_LEAST_TABLE_SHARE = 0.05


def costed_tables(found: TorchRecPlan) -> dict[str, TorchRecTable]:
    """Return the tables whose kernels Shardwise can cost, by name, and warn of the others."""
    for note in found.notes:
        warn(note)
    tables = dict(zip(found.names, found.tables, strict=True))
    if others := [f"{name} ({t.kernel_name})" for name, t in tables.items() if not t.kernel]:
        warn(f"{found.source}: Shardwise cannot cost the kernels of {some(others, 3)}: left out.")
    return {name: table for name, table in tables.items() if table.kernel}


def model_entries(found: TorchRecPlan) -> tuple[list[Entry], dict[str, Any]]:
    """Return the tables and the model's own fields that a plan gives, as a model file would.

    Raises:
        InputError: The plan does not give every table's size.
    """
    tables = costed_tables(found)
    entries, shapeless = [], []
    for name, table in tables.items():

        def where(location: Location, name: str = name) -> str:
            return ", ".join([found.source, f"table {name!r}", *map(str, location[:1])])

        if not table.shape:
            shapeless.append(name)
            continue
        fields = {"name": name, "module": table.module, "rows": table.shape[0]}
        quantized = {"dtype": "int8"} if table.kernel is Kernel.QUANT else {}
        entries.append(Entry({**fields, "dim": table.shape[1], **quantized, **table.facts}, where))
    if shapeless:
        raise InputError(
            f"{found.source} is a TorchRec plan that does not give the size of "
            f"{some(shapeless, 3)}. Give a model with it, or the planner's logged statistics."
        )
    if {entry.fields.get("pooling_factor") for entry in entries} == {1}:
        warn(
            f"{found.source} gives every table one id a bag, which is also what TorchRec assumes "
            "when it is not told. If bags hold more, measure them with `shardwise profile`."
        )
    serving = any(table.kernel is Kernel.QUANT for table in tables.values())
    return entries, {**found.facts, **({"inference": True} if serving else {})}


def cluster_of(
    found: TorchRecPlan, model: Model, device: Any = None, world_size: Any = None, **settings: Any
) -> Cluster:
    """Make the cluster that a plan was made for, and warn of what had to be assumed.

    Args:
        found: The plan.
        model: Its model. If that counts no dense parameters, the memory that TorchRec set aside
            for them is added to the reserve.
        device: The device. Without it, one is assumed, with the memory that the plan gives.
        world_size: Replaces the plan's.
        settings: Arguments of `Cluster.of`, which replace what the plan says.
    """
    assumed, stated = [], dict[str, Any]()
    if device is None:
        device = STAND_IN_DEVICES[found.device_type or "cuda"]
        stated["memory"] = found.memory_bytes or None
        memory = f" with its {format_bytes(found.memory_bytes)}" if found.memory_bytes else ""
        assumed.append(f"no device, so {device} is assumed{memory} (--device)")
    if world_size is None:
        world_size = found.least_world_size
        if not found.world_size:
            assumed.append(f"no world size, so {world_size} is assumed (--world-size)")
    if found.memory_bytes:
        stated["reserve"] = found.reserve
    cluster = Cluster.of(device, world_size, **{**stated, **settings})
    per_host = found.ranks_per_host
    if per_host and "ranks_per_host" not in settings and cluster.world_size % per_host == 0:
        cluster = cluster.replace(ranks_per_host=per_host)
    elif cluster.hosts > 1 and "ranks_per_host" not in settings:
        assumed.append(f"no host size, so {cluster.ranks_per_host} is assumed (--ranks-per-host)")
    if assumed:
        warn(f"{found.source} gives {', and '.join(assumed)}.")
    memory_bytes = cluster.capacity_bytes[0] / (1 - cluster.reserve)
    if "memory" not in settings and memory_bytes < 0.9 * (found.memory_bytes or 0):
        warn(
            f"{found.source} was planned for {format_bytes(found.memory_bytes or 0)} a rank, but "
            f"{cluster.devices[0].name} has {format_bytes(memory_bytes)} (--device, --memory)."
        )
    if "reserve" in settings or model.dense_parameters or not found.memory_bytes:
        return cluster
    dense = found.dense_bytes * (1 - cluster.reserve) / cluster.capacity_bytes[0]
    if dense >= 0.01:
        warn(
            f"{found.source} sets {format_bytes(found.dense_bytes)} of each rank aside for dense "
            "layers, so that is added to the reserve (--reserve)."
        )
    return cluster.replace(reserve=round(min(cluster.reserve + dense, 1 - _LEAST_TABLE_SHARE), 3))


def own_cluster(found: TorchRecPlan, cluster: Cluster) -> Cluster:
    """Return `cluster`, resized if the plan was made for another number of ranks."""
    world_size = found.world_size or max(found.least_world_size, cluster.world_size)
    if world_size == cluster.world_size:
        return cluster
    most = found.ranks_per_host or max(cluster.ranks_per_host, cluster.devices[0].ranks_per_host)
    return cluster.replace(
        groups=(cluster.groups[0].replace(count=world_size),),
        ranks_per_host=next(n for n in range(most, 0, -1) if world_size % n == 0),
    )
