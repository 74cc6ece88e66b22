"""TorchRec at its best on CPU hosts: its own planner, its pipeline and `use_index_dedup`.

Two things that its GPU users have are missing on CPUs, and `match_gpus` supplies them.
"""

import copy

import torch
import torch.distributed as dist
from fbgemm_gpu.split_embedding_configs import EmbOptimType
from torch import Tensor, nn
from torchrec.distributed import DistributedModelParallel, TrainPipelineSparseDist
from torchrec.distributed.embedding import EmbeddingCollectionSharder
from torchrec.distributed.embeddingbag import EmbeddingBagCollectionSharder
from torchrec.distributed.planner import EmbeddingShardingPlanner, ParameterConstraints, Topology
from torchrec.optim.keyed import CombinedOptimizer, KeyedOptimizerWrapper
from torchrec.optim.optimizers import in_backward_optimizer_filter

import shardwise as sw
from shardwise.devices.detect import CORE_MEMORY_GB_S

#: Keeps the all-to-all's messages apart from any others.
_TAG = 0xA2A


def pipeline(
    module: nn.Module, model: sw.Model, gbit: float, adagrad: dict[str, float], dense_lr: float
) -> TrainPipelineSparseDist:
    """Shard a copy of `module`, whose collection `tables` trains by Adagrad and the rest by SGD.

    The planner is told the link's speed, a core's memory bandwidth and the pooling factors.
    """
    topology = Topology(
        dist.get_world_size(),
        "cpu",
        local_world_size=1,
        inter_host_bw=gbit / 8 * 1e6,  # In bytes a millisecond.
        ddr_mem_bw=CORE_MEMORY_GB_S * 1e6,
    )
    # On CPUs FBGEMM pools a replicated sequence table, so sequences are whole or cut by column.
    constraints = {
        table.name: ParameterConstraints(
            None if table.pooled else ["table_wise", "column_wise"],
            pooling_factors=[table.ids_per_bag],
        )
        for table in model.tables
    }
    fused = {
        "optimizer": EmbOptimType.EXACT_ADAGRAD,
        "learning_rate": adagrad["lr"],
        "eps": adagrad["eps"],
    }
    sharders = [
        EmbeddingBagCollectionSharder(fused),
        EmbeddingCollectionSharder(fused, use_index_dedup=True),
    ]
    planner = EmbeddingShardingPlanner(topology, model.batch_size, constraints=constraints)
    plan = planner.collective_plan(module, sharders, dist.group.WORLD)
    sharded = DistributedModelParallel(copy.deepcopy(module), plan=plan, sharders=sharders)
    sw.load_full_state_dict(sharded, module.state_dict())  # TorchRec draws CPU tables afresh.

    dense = dict(in_backward_optimizer_filter(sharded.named_parameters()))
    replicated = {key: dense.pop(key) for key in list(dense) if key.startswith("tables.")}
    optimizers = [KeyedOptimizerWrapper(dense, lambda each: torch.optim.SGD(each, dense_lr))]
    if replicated:
        optimizers.append(
            KeyedOptimizerWrapper(replicated, lambda each: torch.optim.Adagrad(each, **adagrad))
        )
    return TrainPipelineSparseDist(sharded, CombinedOptimizer(optimizers), torch.device("cpu"))


def match_gpus() -> None:
    """Give this process an all-to-all at the link's full speed, and FBGEMM's dedup of sequences."""
    dist.all_to_all_single = _all_to_all
    torch.library.impl("fbgemm::jagged_unique_indices", "CPU", _jagged_unique_indices)


class _Pending(dist.Work):
    """Several messages as one piece of work. gloo lets each be waited for only once."""

    def __init__(self, messages: list[dist.Work]) -> None:
        super().__init__()
        self._messages = messages

    def wait(self) -> bool:
        messages, self._messages = self._messages, []
        return all(message.wait() for message in messages)


def _all_to_all(
    output: Tensor,
    input: Tensor,
    output_split_sizes: list[int] | None = None,
    input_split_sizes: list[int] | None = None,
    group: dist.ProcessGroup | None = None,
    async_op: bool = False,
) -> dist.Work | None:
    """Use both directions of a link at once, as NCCL does, by posting every receive first.

    gloo's own all-to-all sends first, and the directions then take turns.
    """
    rank, size = dist.get_rank(group), dist.get_world_size(group)

    def parts(tensor: Tensor, sizes: list[int] | None) -> tuple[Tensor, ...]:
        return tensor.detach().split(sizes) if sizes else tensor.detach().tensor_split(size)

    received, sent = parts(output, output_split_sizes), parts(input.contiguous(), input_split_sizes)
    messages = [
        start(tensors[peer], group=group, tag=_TAG, **{role: peer})
        for start, role, tensors in (
            (dist.irecv, "group_src", received),
            (dist.isend, "group_dst", sent),
        )
        for peer in range(size)
        if peer != rank and tensors[peer].numel()
    ]
    received[rank].copy_(sent[rank].view_as(received[rank]))
    pending = _Pending(messages)
    if async_op:
        return pending
    pending.wait()
    return None


def _jagged_unique_indices(
    first_rows: Tensor, _: Tensor, offsets: Tensor, ids: Tensor
) -> tuple[Tensor, Tensor, Tensor, Tensor]:
    """Return the distinct ids' lengths, offsets and values, and each id's place among them.

    `first_rows` numbers all tables' rows in one run. A table's distinct ids go in one of its bags.
    """
    features = len(first_rows) - 1
    bags = (len(offsets) - 1) // features
    rows = ids + first_rows[:-1].repeat_interleave(offsets[::bags].diff())
    distinct, places = rows.unique(return_inverse=True)
    feature = torch.searchsorted(first_rows, distinct, right=True) - 1
    lengths = torch.bincount(feature * bags, minlength=features * bags)
    new_offsets = torch.ops.fbgemm.asynchronous_complete_cumsum(lengths)
    return lengths, new_offsets, distinct - first_rows[feature], places
