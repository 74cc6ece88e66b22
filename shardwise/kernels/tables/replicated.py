"""Tables that every rank holds whole, and that train on the ranks' mean gradient.

They lie one behind the other in a flat parameter, sorted by width. So tables of one width are one
matrix, and a lookup or an update takes as many operators for a hundred of them as for one.
"""

import itertools
import weakref
from collections.abc import Iterator, Sequence

import torch
import torch.distributed as dist
from fbgemm_gpu.split_table_batched_embeddings_ops_common import PoolingMode
from fbgemm_gpu.split_table_batched_embeddings_ops_training import (
    DenseTableBatchedEmbeddingBagsCodegen,
)
from torch import nn
from torchrec.distributed.comm_ops import get_gradient_division
from torchrec.modules.embedding_configs import data_type_to_dtype, data_type_to_sparse_type

from shardwise.core.padding import WIDTH_STEP
from shardwise.kernels.config import TableConfig
from shardwise.kernels.mesh import Mesh
from shardwise.kernels.rows.pooling import Bags, sum_bags
from shardwise.kernels.split_tensor import LocalShard
from shardwise.kernels.updating import UpdateRule


def fbgemm_looks_up(pooled: bool, width: int, device: torch.device) -> bool:
    """Tell whether FBGEMM's dense kernel serves such a table.

    On CPU it pools a sequence table's rows. On accelerators it takes only multiples of 4 columns.
    """
    return pooled if device.type == "cpu" else width % WIDTH_STEP == 0


class ReplicatedTables:
    """Tables with one rule and type. They put out sums, also where the pooling is a mean.

    The update and its state are always in FP32: in FP16, Adagrad divides 0 by 0.
    """

    replicated = True

    def __init__(self, tables: Sequence[TableConfig[UpdateRule]], pooled: bool, mesh: Mesh) -> None:
        """`tables` are sorted by width, and have only one unless FBGEMM looks them up."""
        self.rule, self._pooled, self._mesh = tables[0].optimizer, pooled, mesh
        configs, device = [table.config for table in tables], mesh.device
        self._names = [config.name for config in configs]
        self._shapes = [(config.num_embeddings, config.embedding_dim) for config in configs]
        self._edges = list(itertools.accumulate((r * d for r, d in self._shapes), initial=0))
        features = [index for index, config in enumerate(configs) for _ in config.feature_names]
        self._kernel = None
        if fbgemm_looks_up(pooled, self._shapes[0][1], device):
            self._kernel = DenseTableBatchedEmbeddingBagsCodegen(
                self._shapes,
                features,
                data_type_to_sparse_type(configs[0].data_type),
                PoolingMode.SUM if pooled else PoolingMode.NONE,
                use_cpu=device.type == "cpu",
            )
            self._weights: nn.Parameter = self._kernel.weights
        else:
            dtype = data_type_to_dtype(configs[0].data_type)
            self._weights = nn.Parameter(torch.zeros(self._edges[-1], dtype=dtype, device=device))
            tops = [self._edges[index] // self._shapes[0][1] for index in features]
            self._shifts = torch.tensor(tops, device=device)
        self._steps = torch.zeros(len(tables), device="cpu")
        #: For each table, the optimizer's state of all tables as wide, and its first row there.
        self._states: list[tuple[dict[str, torch.Tensor], int]] = []
        for _, same in itertools.groupby(range(len(tables)), lambda index: self._shapes[index][1]):
            run = list(same)
            state = self.rule.initial_state(self._matrix(self._weights.data, run).float())
            heights = (self._shapes[index][0] for index in run[:-1])
            self._states += [(state, top) for top in itertools.accumulate(heights, initial=0)]
        #: This rank's gradient that is yet to be averaged, and the ranks' mean with its all-reduce.
        self._own: torch.Tensor | None = None
        self._mean: tuple[torch.Tensor, dist.Work] | None = None
        #: The tables that were frozen in the latest lookup, and those that have a gradient.
        self._frozen, self._trained = frozenset[str](), set[str]()
        # Python cannot collect a cycle through a tensor's hooks, which would keep the tables.
        receive = weakref.WeakMethod(self._receive)
        self._weights.register_post_accumulate_grad_hook(lambda _: (to := receive()) and to())

    def look_up(self, bags: Bags, frozen: frozenset[str]) -> torch.Tensor:
        """Return in FP32 a row for each sample of pooled tables, or for each id of the others."""
        if torch.is_grad_enabled():
            self._frozen = frozen
        if self._kernel is not None:
            return self._kernel(bags.ids.long(), bags.offsets, bags.weights)
        size = (len(bags.offsets) - 1) // len(self._shifts)
        rows = bags.ids + self._shifts.index_select(0, bags.bag_of_each_id() // size)
        matrix = self._weights.float().view(-1, self._shapes[0][1])
        if not self._pooled:
            return nn.functional.embedding(rows, matrix)
        sums = sum_bags(matrix, bags._replace(ids=rows))
        return sums.view(len(self._shifts), size, -1).transpose(0, 1).flatten(1)

    def add_gradient(self, name: str, gradient: torch.Tensor) -> None:
        """Take the gradient of a loss that has read a table's weight itself."""
        if self._own is None:
            self._own = torch.zeros_like(self._weights, dtype=torch.float32)
        self._matrix(self._own, [self._names.index(name)]).add_(gradient)
        self._trained.add(name)

    def _receive(self) -> None:
        assert self._weights.grad is not None
        gradient, self._weights.grad = self._weights.grad.float(), None
        if trained := set(self._names) - self._frozen:
            if len(trained) < len(self._names):
                frozen = [i for i, name in enumerate(self._names) if name not in trained]
                for index in frozen:
                    self._matrix(gradient, [index]).zero_()
            self._trained |= trained
            self._own = gradient if self._own is None else self._own.add_(gradient)

    def start_reduction(self) -> None:
        """Start averaging what this rank has received since the last call."""
        gradient, self._own, size = self._own, None, self._mesh.size
        if gradient is None:
            return
        if get_gradient_division():
            gradient.div_(size)
        if self._mean:  # What every rank has is the sum of a share from each.
            self._mean[1].wait()
            gradient.add_(self._mean[0], alpha=1 / size)
        self._mean = gradient, dist.all_reduce(gradient, group=self._mesh.group, async_op=True)

    def gradients(self) -> list[torch.Tensor]:
        """Return the ranks' mean gradient."""
        self.start_reduction()
        if not self._mean:
            return []
        self._mean[1].wait()
        return [self._mean[0]]

    def row_gradients(self) -> Iterator[torch.Tensor]:
        """Yield the ranks' mean gradient."""
        return iter(self.gradients())

    def apply(self) -> None:
        """Do nothing yet, so that the all-reduce runs beside the other tables' updates."""
        self.start_reduction()

    @torch.no_grad()
    def finish(self) -> None:
        """Make one update from the ranks' mean gradient, and drop it."""
        if not (gradients := self.gradients()):
            return
        trained, steps = [name in self._trained for name in self._names], self._steps.tolist()
        self.drop()
        # Through `data`, so that a lookup that still awaits its backward pass does not object.
        weights = self._weights.data
        in_fp32, states = weights.float(), {}
        alike = [
            (shape[1], *rest) for shape, *rest in zip(self._shapes, steps, trained, strict=True)
        ]
        for (_, count, trains), same in itertools.groupby(range(len(alike)), alike.__getitem__):
            if trains:
                matrix = self._matrix(in_fp32, run := list(same))
                matrix.grad = self._matrix(gradients[0], run)
                states[matrix] = self._state(run[0], len(matrix), self._steps.new_tensor(count))
        self.rule.step(states, first=not any(steps))
        self._steps += self._steps.new_tensor(trained)
        if in_fp32.dtype != weights.dtype:
            weights.copy_(in_fp32)

    def drop(self) -> None:
        """Forget the held gradient. On a GPU its memory is free only after the all-reduce."""
        if self._mean and not self._mean[0].is_cpu:
            self._mean[1].wait()
        self._own, self._mean, self._trained = None, None, set()

    def local_shards(self) -> Iterator[tuple[str, LocalShard]]:
        """Yield each table's weights and state, after its name."""
        for index, name in enumerate(self._names):
            state = {n: each for n, each in self.torch_state(name).items() if n != "step"}
            yield name, LocalShard((0, 0), self._matrix(self._weights.data, [index]), state)

    def torch_state(self, name: str) -> dict[str, torch.Tensor]:
        """Return a table's state as torch's optimizer would keep it. It shares memory with this."""
        index = self._names.index(name)
        return self._state(index, self._shapes[index][0], self._steps[index])

    def steps_of(self, name: str) -> int:
        """Return how many updates a table has had."""
        return int(self._steps[self._names.index(name)])

    def set_steps(self, name: str, steps: int) -> None:
        """Set a table's count of updates."""
        self._steps[self._names.index(name)] = steps

    def memory(self) -> Iterator[torch.Tensor]:
        """Yield the weights."""
        yield self._weights

    def flush(self) -> None:
        """Do nothing: there is no cache."""

    def forget(self) -> None:
        """Do nothing: there is no cache."""

    def _matrix(self, flat: torch.Tensor, run: list[int]) -> torch.Tensor:
        """Return the rows of consecutive tables of one width."""
        part = flat[self._edges[run[0]] : self._edges[run[-1] + 1]]
        return part.view(-1, self._shapes[run[0]][1])

    def _state(self, index: int, rows: int, step: torch.Tensor) -> dict[str, torch.Tensor]:
        state, top = self._states[index]
        return {n: step if n == "step" else each[top : top + rows] for n, each in state.items()}
