"""What `shard` takes from the sharders that a program gave to `DistributedModelParallel`."""

from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

from torch import nn
from torchrec.distributed.types import ModuleSharder, QuantizedCommCodecs

from shardwise.common.errors import InputError
from shardwise.formats.collections import find_collections
from shardwise.formats.torchrec_plans.objects import table_sharder


class SharderSettings(NamedTuple):
    """A sharder's part in how one collection runs. The plan chooses the layouts."""

    #: The keywords for FBGEMM's kernels.
    fused_params: Mapping[str, Any] = {}
    #: By collective, how values travel forward and backward. None: as the plan's wire type says.
    codecs: Mapping[str, QuantizedCommCodecs] | None = None


def read_sharders(module: nn.Module, sharders: Sequence[Any]) -> dict[str, SharderSettings]:
    """Return the settings of each collection in `module` that has a sharder, by its path.

    Raises:
        InputError: A sharder would build something that `shard` does not.
    """
    if not isinstance(sharders, Sequence) or not all(
        isinstance(s, ModuleSharder) for s in sharders
    ):
        raise InputError("sharders= takes a list of TorchRec's sharders, or nothing.")
    by_type = {sharder.module_type: sharder for sharder in sharders}
    collections = find_collections(module)
    inside = {child for found in collections for child in found.outer.modules()}
    for child in module.modules():
        if type(child) in by_type and child not in inside:
            raise _not_run(by_type[type(child)])
    settings = {}
    for found in collections:
        if outer := next((by_type[c] for c in type(found.outer).__mro__ if c in by_type), None):
            sharder = table_sharder(outer) or outer
            for each in (outer, sharder):
                if not type(each).shard.__module__.startswith("torchrec."):
                    raise _not_run(each)
            fused_params = getattr(sharder, "fused_params", None) or {}
            settings[found.path] = SharderSettings(fused_params, sharder.qcomm_codecs_registry)
    return settings


def _not_run(sharder: ModuleSharder) -> InputError:
    return InputError(
        f"{type(sharder).__name__} shards a {sharder.module_type.__name__} in its own way, which "
        "shard() would drop. Plan with ShardingPlanner, for DistributedModelParallel."
    )
