"""A module's dense layers, run without their tables: their work, their memory and their time."""

import copy
import statistics
from collections.abc import Callable, Iterator
from typing import TypeAlias

import torch
import torch.distributed as dist
from torch import nn
from torch.utils.flop_counter import FlopCounterMode
from torchrec import JaggedTensor, KeyedJaggedTensor, KeyedTensor
from torchrec.distributed.types import LazyAwaitable, ShardedModule
from torchrec.modules.embedding_modules import get_embedding_names_by_table

from shardwise.common.errors import InputError
from shardwise.core.model import Model
from shardwise.formats.collections import Collection, find_collections
from shardwise.formats.modules import tables_of
from shardwise.kernels.torch_private import share_forward_hooks
from shardwise.measure.timing import stopwatch
from shardwise.measure.traffic import HostIds, Lookup, batch_size_of, samples_in
from shardwise.training.batches import arguments_of, moved, tensors_in, unshared
from shardwise.training.dense import materialize

_WARMUP_STEPS, _TIMED_STEPS = 2, 7

#: What a collection returns.
_Output: TypeAlias = KeyedTensor | dict[str, JaggedTensor]


def describe_dense(
    model: Model, module: nn.Module, sample: object, *, time_on: str | torch.device | None = None
) -> Model:
    """Return `model` with the work, memory and perhaps the time of `module`'s dense layers.

    A copy of the module runs, in which random numbers stand in for the tables. So the tables may be
    on the meta device, and `module` is left as it is.

    Args:
        model: The model of `module`'s tables, as from `Model.from_module`.
        module: The unsharded module. The first of its outputs that has a gradient is the loss.
        sample: One rank's batch, as `module` takes it. A plain tuple is several arguments.
        time_on: The device on which to measure `dense_ms`, such as "cuda". It must be of the kind
            that you plan for. By default nothing is timed, and the time is estimated for each
            device from `dense_flops`.

    Returns:
        The model with `dense_parameters`, `dense_flops`, `dense_overlap`, `dense_activation_bytes`
        and `dense_ms` replaced.

    Raises:
        InputError: The module is sharded, cannot run on `sample`, or has nothing to train, or
            this machine lacks the device.
    """
    if not isinstance(model, Model):
        raise InputError(f"model is a {type(model).__name__}. Pass what Model.from_module returns.")
    if not isinstance(module, nn.Module) or any(
        isinstance(each, ShardedModule) for each in module.modules()
    ):
        raise InputError("describe_dense needs the torch module as it is before sharding.")
    device = _device(time_on)
    with torch.random.fork_rng([device] if device.type == "cuda" else []):
        dense = DenseLayers(module, device, train=not model.inference)
        samples = batch_size_of(dense.load(sample))
        if not samples or any(table.bags_per_sample != 1 for table in model.tables):
            samples = model.batch_size
        work = dense.work(samples)
        if time_on is None:
            return model.replace(**work, dense_ms=None)
        times = [dense.step_ms() for _ in range(_WARMUP_STEPS + _TIMED_STEPS)][_WARMUP_STEPS:]
        return model.replace(**work, dense_ms=statistics.median(times) * model.batch_size / samples)


def _device(name: str | torch.device | None) -> torch.device:
    try:
        return torch.zeros(1, device=name or "cpu").device
    except (RuntimeError, AssertionError, TypeError) as error:
        raise InputError(
            f"time_on: torch cannot use {name!r} here ({error}). Leave it out for an estimate."
        ) from None


class _Arriving(LazyAwaitable[_Output]):
    """An output that, like a sharded collection's, is waited for only at its first use."""

    def __init__(self, output: _Output, on_wait: Callable[[], None]) -> None:
        super().__init__()
        self._output, self._on_wait = output, on_wait

    def _wait_impl(self) -> _Output:
        self._on_wait()
        return self._output


class _StandIn(nn.Module):
    """Takes a collection's place, and returns random outputs of the right shapes."""

    def __init__(self, collection: Collection, device: torch.device) -> None:
        super().__init__()
        self.collection, self.target = collection, device
        self._remaps = collection.kind.facts.remaps_ids
        # A collision map is sharded with its tables. The raw ids then show their traffic.
        self.__dict__["replaced"] = collection.outer if self._remaps else collection.module
        share_forward_hooks(self.__dict__["replaced"], self)
        self.note: Callable[[str], None] = lambda _: None
        #: The inputs of each call in this forward pass.
        self.inputs: list[KeyedJaggedTensor] = []
        #: The random outputs by call and key, kept so that they cost no time.
        self.values: dict[tuple[int, str], torch.Tensor] = {}

    def __getattr__(self, name: str) -> torch.Tensor | nn.Module:
        """Answer the model's questions, such as `embedding_bag_configs`, as the collection does."""
        return getattr(self.__dict__["replaced"], name)

    def _random(self, name: str, *shape: int) -> torch.Tensor:
        key = len(self.inputs), name
        if key not in self.values or self.values[key].shape != shape:
            self.values[key] = torch.rand(shape, device=self.target, requires_grad=True)
        return self.values[key]

    def forward(
        self, features: KeyedJaggedTensor
    ) -> _Arriving | tuple[_Arriving, KeyedJaggedTensor]:
        self.inputs.append(features)
        configs = list(self.collection.configs)
        outputs = [
            (key, feature, config.embedding_dim)
            for config, keys in zip(configs, get_embedding_names_by_table(configs), strict=True)
            for key, feature in zip(keys, config.feature_names, strict=True)
        ]
        output: _Output
        if self.collection.pooled:
            keys, _, dims = map(list, zip(*outputs, strict=True))
            output = KeyedTensor(keys, dims, self._random("", samples_in(features), sum(dims)))
        else:
            ids = features.to_dict()
            output = {
                key: JaggedTensor(
                    self._random(key, len(ids[name].values()), dim),
                    weights=ids[name].values() if self.collection.module.need_indices() else None,
                    lengths=ids[name].lengths(),
                )
                for key, name, dim in outputs
            }
        self.note("sent")
        arriving = _Arriving(output, lambda: self.note("used"))
        return (arriving, _as_row_zero(features)) if self._remaps else arriving


def _as_row_zero(features: KeyedJaggedTensor) -> KeyedJaggedTensor:
    """Stand in for the ids that a collision map returns."""
    rows = torch.zeros_like(features.values())
    return KeyedJaggedTensor(features.keys(), rows, lengths=features.lengths())


class DenseLayers:
    """A copy of a module on one device, with stand-ins for its collections."""

    def __init__(self, module: nn.Module, device: torch.device, train: bool) -> None:
        found = find_collections(module)
        self._tables, self._device, self._train = tables_of(found), device, train
        self._stand_ins = [_StandIn(each, device) for each in found]
        attributes = (value for each in module.modules() for value in vars(each).values())
        copies: dict[int, object] = {
            id(value): value for value in attributes if isinstance(value, dist.ProcessGroup)
        }
        copies |= {id(each.replaced): each for each in self._stand_ins}
        self.module = copy.deepcopy(module, copies).train(train)
        materialize(self.module, device, guess=True)
        self._args: tuple[object, ...] = ()
        self._kwargs: dict[str, object] = {}

    def load(self, batch: object) -> list[Lookup]:
        """Take the batch that later steps run on, and return the ids that it brings to the tables.

        Raises:
            InputError: The module cannot run on the batch.
        """
        try:
            own = moved(unshared(batch, self._device), self._device)
            self._args, self._kwargs = arguments_of(self.module, own)
            with torch.set_grad_enabled(self._train):
                self._forward()  # It also makes the stand-ins' outputs, and any lazy parameters.
            return [lookup for stand_in in self._stand_ins for lookup in self._lookups(stand_in)]
        except InputError:
            raise
        except Exception as error:
            raise InputError(
                f"the module failed on the sample with {type(error).__name__}: {error}. "
                "A batch must be what the module's forward takes."
            ) from error

    def _lookups(self, stand_in: _StandIn) -> Iterator[Lookup]:
        collection = stand_in.collection
        tables = {t.name: t.features for t in self._tables if t.collection is collection}
        for features in stand_in.inputs:
            yield from HostIds(features).lookups(tables)

    def work(self, samples: int) -> dict[str, float | None]:
        """Return the fields of `Model` that need no clock, for a loaded batch of `samples`."""
        flops, overlap = self.count_flops()
        return {
            "dense_parameters": sum(each.numel() for each in self.module.parameters()),
            "dense_flops": flops / samples or None,
            "dense_overlap": overlap,
            "dense_activation_bytes": -(-self.activation_bytes() // samples),
        }

    def _outputs(self) -> Iterator[torch.Tensor]:
        return (tensor for stand_in in self._stand_ins for tensor in stand_in.values.values())

    def _forward(self) -> object:
        for stand_in in self._stand_ins:
            stand_in.inputs.clear()
        return self.module(*self._args, **self._kwargs)

    def step(self, after_forward: Callable[[], None] = lambda: None) -> None:
        """Run the forward pass and, in training, the backward pass."""
        with torch.set_grad_enabled(self._train):
            result = self._forward()
            after_forward()
            if not self._train:
                return
            loss = next((tensor for tensor in tensors_in(result) if tensor.requires_grad), None)
            if loss is None:
                raise InputError(
                    "no output of the module has a gradient. Return the loss, or plan for "
                    "inference."
                )
            # Naming the leaves spares the real tables, whose weights the module may read.
            leaves = [t for t in (*self.module.parameters(), *self._outputs()) if t.requires_grad]
            loss.sum().backward(inputs=leaves)
        for tensor in leaves:
            tensor.grad = None

    def count_flops(self) -> tuple[int, float]:
        """Return a step's operations, and their share between the lookups and their first use."""
        marks: dict[str, int] = {}
        with FlopCounterMode(display=False) as counter:

            def note(event: str) -> None:
                if event == "forward" or "used" not in marks:
                    marks[event] = counter.get_total_flops()

            for stand_in in self._stand_ins:
                stand_in.note = note
            self.step(lambda: note("forward"))
        for stand_in in self._stand_ins:
            stand_in.note = lambda _: None
        beside = marks["used"] - marks["sent"] if "used" in marks else 0
        return counter.get_total_flops(), beside / max(marks["forward"], 1)

    def activation_bytes(self) -> int:
        """Return what the forward pass saves for the backward, and the largest one's gradient."""
        saved: dict[int, int] = {}

        def keep(tensor: torch.Tensor) -> torch.Tensor:
            if tensor.layout is torch.strided and not tensor.is_nested:
                saved[tensor.untyped_storage().data_ptr()] = tensor.untyped_storage().nbytes()
            return tensor

        with torch.autograd.graph.saved_tensors_hooks(keep, lambda tensor: tensor):
            self.step()
        for counted in (*self.module.parameters(), *self._outputs()):
            saved.pop(counted.untyped_storage().data_ptr(), None)
        return sum(saved.values()) + max(saved.values(), default=0)

    def step_ms(self) -> float:
        """Return the time of one step."""
        lap = stopwatch(self._device)
        self.step()
        return lap()
