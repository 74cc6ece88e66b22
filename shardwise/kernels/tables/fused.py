"""Shards in one of FBGEMM's fused kernels, whose lookup and update are two calls here.

FBGEMM updates in the backward pass of a lookup. That pass is kept out of the model's graph, and
runs in `update`. The latest lookup's is reused where it can be, so a plain step looks up only once.
"""

import itertools
from collections import deque
from collections.abc import Iterator, Mapping, Sequence
from typing import NamedTuple

import torch
from fbgemm_gpu.split_embedding_configs import SparseType
from fbgemm_gpu.split_table_batched_embeddings_ops_common import (
    BoundsCheckMode,
    EmbeddingLocation,
    PoolingMode,
)
from fbgemm_gpu.split_table_batched_embeddings_ops_training import (
    ComputeDevice,
    SplitTableBatchedEmbeddingBagsCodegen,
)
from torch.autograd.graph import GradientEdge, get_gradient_edge
from torchrec.modules.embedding_configs import data_type_to_sparse_type

from shardwise.core.layout import Kernel, Layout
from shardwise.core.optimizer import Optimizer
from shardwise.kernels.config import TableConfig
from shardwise.kernels.rows.pooling import Bags
from shardwise.kernels.split_tensor import LocalShard
from shardwise.kernels.torch_private import without_checkpoint_hooks
from shardwise.kernels.updating import UpdateRule

_OFFLOADED = {
    Kernel.FUSED_UVM: EmbeddingLocation.MANAGED,
    Kernel.FUSED_UVM_CACHING: EmbeddingLocation.MANAGED_CACHING,
}


class KernelShard(NamedTuple):
    """A shard as a kernel holds it. Its size and its layout's widths include any padding."""

    table: TableConfig[UpdateRule]
    layout: Layout
    offset: tuple[int, ...]
    size: tuple[int, ...]

    @property
    def name(self) -> str:
        """The name of the table's config."""
        return self.table.config.name


def filled_share(table: TableConfig[UpdateRule], layout: Layout) -> float:
    """Return the share of a row's mean square that is left after padding, if the rule takes one."""
    takes_mean = table.optimizer.kind.facts.mean_square
    return table.config.embedding_dim / sum(layout.widths) if takes_mean else 1.0


class Step(NamedTuple):
    """One optimizer step: its number, from 1, and the settings that it was taken with."""

    number: int
    hyperparameters: Mapping[str, float]


class FusedTables:
    """Shards with one rule, type and pooling. Their ids have been checked already."""

    def __init__(
        self,
        shards: Sequence[KernelShard],
        pooling: PoolingMode,
        device: torch.device,
        prefetching: bool,
        output_dtype: torch.dtype = torch.float32,
        stacked: bool = False,
    ) -> None:
        """Allocate the shards, which are yet to be filled.

        Args:
            shards: In the order of the features, of which each has its table's.
            pooling: How a bag's rows are combined.
            device: Where they are looked up.
            prefetching: Whether the prefetch pipeline fills the cache, if there is one.
            output_dtype: Of the outputs.
            stacked: Whether the shards make one tall table with one feature.
        """
        self.shards, self._stacked, first = shards, stacked, shards[0]
        self.rule, self._filled = first.table.optimizer, filled_share(first.table, first.layout)
        #: How many updates the tables have had.
        self.steps = 0
        sizes = [(s.size, s.layout.kernel) for s in shards]
        self.table_of_feature = [
            index for index, s in enumerate(shards) for _ in s.table.config.feature_names
        ]
        if stacked:
            sizes = [((sum(s.size[0] for s in shards), first.size[1]), first.layout.kernel)]
            self.table_of_feature = [0]
        resident = EmbeddingLocation.DEVICE if device.type == "cuda" else EmbeddingLocation.HOST
        precision = data_type_to_sparse_type(first.table.config.data_type)
        options = {"cache_precision": precision} | self.rule.fused_params(self._filled)
        if cached := [(s.size[0], f) for s in shards if (f := s.layout.cache_fraction)]:
            rows = max(1, sum(rows for rows, _ in cached))
            options["cache_load_factor"] = sum(n * f for n, f in cached) / rows or cached[0][1]
            # Unless FBGEMM is told of the pipeline, a prefetch may evict rows that are in use.
            options["prefetch_pipeline"] = prefetching or options.get("prefetch_pipeline", False)
        self.kernel = SplitTableBatchedEmbeddingBagsCodegen(
            [
                (*size, _OFFLOADED.get(kernel, resident), ComputeDevice[device.type.upper()])
                for size, kernel in sizes
            ],
            **options
            | {
                "feature_table_map": self.table_of_feature,
                "table_names": [shard.name for shard in shards[: len(sizes)]],
                "pooling_mode": pooling,
                "weights_precision": precision,
                "output_dtype": SparseType.from_dtype(output_dtype),
                "bounds_check_mode": BoundsCheckMode.NONE,
                "device": device,
            },
        )
        # On the device, FBGEMM would read its count back in every lookup before the first update.
        self.kernel.iter = self.kernel.iter.cpu()
        self._configured: Mapping[str, float] = {}
        self._averaged_in_step = 0
        #: The ids of the batches that have been prefetched, and not yet looked up.
        self._prefetched: deque[torch.Tensor] = deque()
        self._latest: tuple[torch.Tensor, Step, GradientEdge] | None = None

    def look_up(self, bags: Bags, training: bool) -> torch.Tensor:
        """Return the bags' outputs, outside any graph. With `training` an update may follow."""
        step = Step(self.steps + 1, self.rule.hyperparameters(self._filled))
        return self._forward(bags, step, training)

    def begin_step(self) -> Step:
        """Count an optimizer step, and return it for one or more calls of `update`."""
        self.steps += 1
        return Step(self.steps, self.rule.hyperparameters(self._filled))

    def update(self, bags: Bags, gradient: torch.Tensor, step: Step) -> None:
        """Update the bags' rows, once each, from the gradient of their outputs."""
        if not len(bags.ids):
            return
        if not (self._latest and self._latest[0] is bags.ids and self._latest[1] == step):
            self._forward(bags, step, True)
        assert self._latest
        edge, self._latest = self._latest[2], None
        torch.autograd.backward([edge], [gradient])

    def _forward(self, bags: Bags, step: Step, training: bool) -> torch.Tensor:
        kernel, self._latest = self.kernel, None
        if self._prefetched:
            ids = self._prefetched.popleft()
            if (ids.data_ptr(), len(ids)) != (bags.ids.data_ptr(), len(bags.ids)):
                self._forget_prefetched()
        if step.hyperparameters != self._configured:
            self._configured = step.hyperparameters
            others = dict(step.hyperparameters)
            kernel.set_learning_rate(others.pop("learning_rate"))
            kernel.optimizer_args = kernel.optimizer_args._replace(**others)
        if self.rule.kind not in (Optimizer.SGD, Optimizer.ADAGRAD):  # FBGEMM counts lookups.
            kernel.iter.fill_(step.number - 1)
            kernel.iter_cpu.fill_(step.number - 1)
            kernel.training = training
            if not self.rule.kind.facts.class_name:  # These take a moving average in a lookup.
                kernel.training = training and self._averaged_in_step != step.number
                self._averaged_in_step = step.number if training else self._averaged_in_step
        fills_cache = not kernel.timesteps_prefetched
        if fills_cache:
            self._wait_for_prefetches()
        with torch.set_grad_enabled(training), without_checkpoint_hooks():
            # A lane's thread may run while torch.fx, for some other model, has patched `__call__`.
            call = kernel.forward if self._stacked and bags.ids.is_cpu else kernel
            output = call(bags.ids.long(), bags.offsets, bags.weights)
            if training:
                self._latest = bags.ids, step, get_gradient_edge(output)
        if fills_cache:
            self._prefetches_wait()
        return output.detach()

    def prefetch(self, bags: Bags, forward_stream: torch.Stream | None) -> None:
        """Bring the bags' rows into the cache, if there is one that locks the rows in use."""
        kernel = self.kernel
        if kernel.prefetch_pipeline and kernel.lxu_cache_weights.numel() and len(bags.ids):
            kernel.prefetch(bags.ids.long(), bags.offsets.long(), forward_stream)
            self._prefetched.append(bags.ids)

    def _forget_prefetched(self) -> None:
        """FBGEMM would give the next lookup, whatever its ids, the prefetched batch's slots."""
        self._wait_for_prefetches()
        self._prefetched.clear()
        self.kernel.timesteps_prefetched.clear()
        self.kernel.lxu_cache_locations_list.clear()
        self.kernel.lxu_cache_locking_counter.zero_()

    def _wait_for_prefetches(self) -> None:
        if stream := self.kernel.prefetch_stream:
            torch.accelerator.current_stream().wait_stream(stream)

    def _prefetches_wait(self) -> None:
        if stream := self.kernel.prefetch_stream:
            stream.wait_stream(torch.accelerator.current_stream())

    def local_shards(self) -> Iterator[tuple[str, LocalShard]]:
        """Yield each shard's memory and state, padding included, after its table's name."""
        weights = self.kernel.split_embedding_weights()
        if self.rule.kind is Optimizer.LARS_SGD:  # FBGEMM does not name its state.
            states = [{"momentum_buffer": each} for (each,) in self.kernel.split_optimizer_states()]
        else:
            states = self.kernel.get_optimizer_state() or [{}] * len(weights)
        tops = itertools.accumulate((shard.size[0] for shard in self.shards), initial=0)
        for index, (shard, top) in enumerate(zip(self.shards, tops, strict=False)):
            table, top = (0, top) if self._stacked else (index, 0)
            rows = slice(top, top + shard.size[0])
            state = {
                name: (each if each.dim() == 2 else each.unsqueeze(1)).detach()[rows]
                for name, each in states[table].items()
                if each.is_floating_point()
            }
            yield shard.name, LocalShard(shard.offset, weights[table][rows], state)

    def flush(self) -> None:
        """Write cached rows back, so that `local_shards` has their values."""
        self._wait_for_prefetches()
        self.kernel.flush()
        self._prefetches_wait()

    def forget(self) -> None:
        """Forget cached rows and the latest lookup, since the weights have been written to."""
        self._latest = None
        if self._prefetched:
            self._forget_prefetched()
        self.kernel.reset_cache_states()
        self._prefetches_wait()

    def steps_of(self, name: str) -> int:
        """Return how many updates a table has had."""
        return self.steps

    def set_steps(self, name: str, steps: int) -> None:
        """Set a table's count of updates, which the kernel's other tables share."""
        self.steps = steps

    def memory(self) -> Iterator[torch.Tensor]:
        """Yield everything that the kernel has allocated."""
        return self.kernel.buffers()
