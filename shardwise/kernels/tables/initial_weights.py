"""Initial weights that depend on rank 0's seed and on the table, and never on the plan.

Each rank runs a table's initialiser on windows of the rows that it holds, at the table's full
width, and keeps its own columns. `row_window` says how the initialiser still sees the whole shape.
"""

import contextlib
import random
import warnings
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import numpy as np
import torch
import torch.distributed as dist
from torch import nn
from torch.overrides import TorchFunctionMode

from shardwise.common.errors import ShardwiseWarning
from shardwise.kernels.agreement import all_gather_objects
from shardwise.kernels.tables.row_window import BringsWholeTableError, RowWindow, Run, mixed_seed

#: How many values are drawn from one seed. Changing it changes the table that a seed gives.
_BLOCK_VALUES = 2**18
#: How many blocks an initialiser gets in one call: 16 MiB.
_WINDOW_BLOCKS = 16
_HOST = torch.device("cpu")

#: The first of some consecutive rows of a table, and their values at full width in FP32.
Rows = tuple[int, torch.Tensor]


def shared_seed(group: dist.ProcessGroup, needed: bool = True) -> int:
    """Return a seed from the first rank's generator. Only ranks that need one draw from theirs."""
    own = int(torch.randint(2**62, (), device=_HOST)) if needed else None
    return next((seed for seed in all_gather_objects(own, group) if seed is not None), 0)


class NoDraws(TorchFunctionMode):
    """Builds kernels without the random weights that they would draw for themselves.

    How many they draw depends on the plan, and so would everything drawn afterwards.
    """

    def __torch_function__(
        self, func: Callable[..., Any], types: Any, args: Any = (), kwargs: Any = None
    ) -> Any:
        kwargs = kwargs or {}
        if func in (torch.Tensor.uniform_, nn.init.uniform_, nn.init.normal_):
            return args[0] if args else kwargs["tensor"]
        return (torch.zeros if func is torch.randn else func)(*args, **kwargs)


def initial_rows(
    config: Any, seed: int, key: str, wanted: Sequence[range], device: torch.device
) -> Iterator[Rows]:
    """Yield the initial values of some of a table's rows, a window at a time.

    Call it on every rank, also on one that wants no rows: an initialiser with a generator of its
    own then stays in step. A later window replaces what an earlier one gave for the same rows.

    Args:
        config: TorchRec's config of the table.
        seed: What `shared_seed` returned.
        key: A name that no other table of the model has.
        wanted: The rows of each of this rank's shards. The windows may hold others too.
        device: Where to draw.
    """
    table = _Table(config, mixed_seed(seed, key))
    if config.num_embeddings <= table.block_rows:
        if wanted or not _has_default_init(config):
            yield table.whole(device)
        return
    try:
        try:
            for rows in dict.fromkeys(wanted):
                yield from table.windows(rows, device, only_call=False)
        except BringsWholeTableError:
            span = range(min(rows.start for rows in wanted), max(rows.stop for rows in wanted))
            yield from table.windows(span, _HOST, only_call=True)
    except Exception as error:  # A fault of the initialiser itself comes up again below.
        yield table.whole(_HOST)
        if config.num_embeddings > _WINDOW_BLOCKS * table.block_rows:
            warnings.warn(
                f"The init_fn of table {config.name!r} needs all rows at once ({error}), so the "
                "table was built whole in host memory. One that works row by row avoids that.",
                ShardwiseWarning,
                stacklevel=2,
            )


def copy_overlap(rows: Rows, target: torch.Tensor, offset: tuple[int, ...]) -> None:
    """Copy the values of `rows` that fall in a shard, which starts at `offset` in its table."""
    (top, values), (row, column) = rows, offset
    part = values[max(0, row - top) : max(0, row + len(target) - top)]
    part = part[:, column : column + target.shape[1]]
    target[max(0, top - row) :][: len(part), : part.shape[1]] = part


class _Table:
    def __init__(self, config: Any, seed: int) -> None:
        self._init, self._seed = config.init_fn, seed
        self._shape = (config.num_embeddings, config.embedding_dim)
        self.block_rows = max(1, _BLOCK_VALUES // config.embedding_dim)

    def whole(self, device: torch.device) -> Rows:
        values = torch.zeros(self._shape, dtype=torch.float32, device=device)
        with _seeded(self._seed, device):
            self._init(values)
        return 0, values

    def windows(self, rows: range, device: torch.device, only_call: bool) -> Iterator[Rows]:
        """Yield windows that cover `rows`, and that start and end on the edges of blocks."""
        (height, width), block = self._shape, self.block_rows
        start, stop = rows.start // block * block, min(height, -(-rows.stop // block) * block)
        step = max(1, stop - start) if only_call else _WINDOW_BLOCKS * block
        for top in range(start, stop, step):
            values = torch.zeros(min(step, stop - top), width, dtype=torch.float32, device=device)
            run = Run(self._seed, block, only_call)
            with _seeded(self._seed, device):
                self._init(RowWindow(self._shape, values, top, 0, run))
            if run.saw_outside and values.isnan().any():
                raise ValueError("it makes rows from other rows")
            yield top, values


@contextlib.contextmanager
def _seeded(seed: int, device: torch.device) -> Iterator[None]:
    """Seed the global generators of torch, NumPy and Python, and put them back afterwards."""
    accelerators = [] if device.type == "cpu" else [device]
    states = np.random.get_state(), random.getstate()
    with torch.random.fork_rng(accelerators, device_type=device.type), torch.no_grad():
        torch.default_generator.manual_seed(seed)
        if accelerators:
            torch.get_device_module(device).manual_seed(seed)
        np.random.seed(seed)
        random.seed(seed)
        try:
            yield
        finally:
            np.random.set_state(states[0])
            random.setstate(states[1])


def _has_default_init(config: Any) -> bool:
    init = config.init_fn
    return getattr(init, "func", None) is nn.init.uniform_ and init.keywords.keys() == {"a", "b"}
