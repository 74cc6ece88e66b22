"""A module's dense layers, run without their tables: their work, their memory and their time."""

import copy
import statistics
from collections.abc import Callable, Iterator, Mapping
from typing import Any

import torch
from torch import nn
from torch.utils.flop_counter import FlopCounterMode
from torchrec import JaggedTensor, KeyedJaggedTensor, KeyedTensor
from torchrec.distributed.types import ShardedModule
from torchrec.modules.embedding_modules import get_embedding_names_by_table

from shardwise.common.errors import InputError
from shardwise.core.model import Model
from shardwise.formats.collections import Collection, find_collections
from shardwise.formats.modules import dense_parameters
from shardwise.measure.timing import stopwatch
from shardwise.runtime.private.collections import Deferred
from shardwise.training.dense import materialize

_WARMUP_STEPS, _TIMED_STEPS = 2, 7


def describe_dense(
    model: Model, module: nn.Module, sample: Any, *, time_on: str | torch.device | None = None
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
        dense = _DenseLayers(module, sample, device, train=not model.inference)
        try:
            dense.step()  # It makes the stand-ins' outputs, and any lazy parameters.
        except InputError:
            raise
        except Exception as error:
            raise InputError(
                f"the module failed on the sample with {type(error).__name__}: {error}. "
                "Pass one batch, as the module's forward takes it."
            ) from error
        plain = all(table.bags_per_sample == 1 for table in model.tables)
        samples = dense.samples if plain and dense.samples else model.batch_size
        flops, overlap = dense.count_flops()
        return model.replace(
            dense_parameters=dense_parameters(dense.module),
            dense_flops=flops / samples or None,
            dense_overlap=overlap,
            dense_activation_bytes=-(-dense.activation_bytes() // samples),
            dense_ms=None if time_on is None else dense.time_ms() * model.batch_size / samples,
        )


def _device(name: str | torch.device | None) -> torch.device:
    try:
        return torch.zeros(1, device=name or "cpu").device
    except (RuntimeError, AssertionError, TypeError) as error:
        raise InputError(
            f"time_on: torch cannot use {name!r} here ({error}). Leave it out for an estimate."
        ) from None


class _Arriving(Deferred):
    """An output that, like a sharded collection's, is waited for only at its first use."""

    def __init__(self, output: Any, on_wait: Callable[[], None]) -> None:
        super().__init__()
        self._output, self._on_wait = output, on_wait

    def finish(self) -> Any:
        self._on_wait()
        return self._output


class _StandIn(nn.Module):
    """Takes a collection's place, and returns random outputs of the right shapes."""

    def __init__(self, collection: Collection, device: torch.device) -> None:
        super().__init__()
        self.collection, self.target = collection, device
        self.note: Callable[[str], None] = lambda _: None
        self.samples = 0
        #: The random outputs by key and shape, made once so that they cost no time.
        self.values: dict[tuple[Any, ...], torch.Tensor] = {}

    def __getattr__(self, name: str) -> Any:
        """Answer the model's questions, such as `embedding_bag_configs`, as the collection does."""
        return getattr(self.__dict__["collection"].module, name)

    def _random(self, key: str, *shape: int) -> torch.Tensor:
        if (key, shape) not in self.values:
            self.values[key, shape] = torch.rand(shape, device=self.target, requires_grad=True)
        return self.values[key, shape]

    def forward(self, features: KeyedJaggedTensor) -> Any:
        configs = list(self.collection.configs)
        outputs = [
            (key, feature, config.embedding_dim)
            for config, keys in zip(configs, get_embedding_names_by_table(configs), strict=True)
            for key, feature in zip(keys, config.feature_names, strict=True)
        ]
        inverse = features.inverse_indices_or_none()
        self.samples = inverse[1].shape[1] if inverse else features.stride()
        output: Any
        if self.collection.pooled:
            keys, _, dims = map(list, zip(*outputs, strict=True))
            output = KeyedTensor(keys, dims, self._random("", self.samples, sum(dims)))
        else:
            ids = features.to_dict()
            output = {
                key: JaggedTensor(
                    self._random(key, len(ids[name].values()), dim), lengths=ids[name].lengths()
                )
                for key, name, dim in outputs
            }
        self.note("sent")
        return _Arriving(output, lambda: self.note("used"))


class _DenseLayers:
    """A copy of a module on one device, with stand-ins for its collections."""

    def __init__(self, module: nn.Module, sample: Any, device: torch.device, train: bool) -> None:
        stand_ins = {id(each.module): _StandIn(each, device) for each in find_collections(module)}
        self.module = copy.deepcopy(module, dict(stand_ins)).train(train)
        materialize(self.module, device)
        self._stand_ins, self._device, self._train = list(stand_ins.values()), device, train
        self._arguments = _moved(sample if type(sample) is tuple else (sample,), device)

    @property
    def samples(self) -> int:
        """How many samples the collections saw in the last step."""
        return max((stand_in.samples for stand_in in self._stand_ins), default=0)

    def _outputs(self) -> Iterator[torch.Tensor]:
        return (tensor for stand_in in self._stand_ins for tensor in stand_in.values.values())

    def step(self, after_forward: Callable[[], None] = lambda: None) -> None:
        """Run the forward pass and, in training, the backward pass."""
        with torch.set_grad_enabled(self._train):
            result = self.module(*self._arguments)
        after_forward()
        if not self._train:
            return
        loss = next((tensor for tensor in _tensors(result) if tensor.requires_grad), None)
        if loss is None:
            raise InputError(
                "no output of the module has a gradient. Return the loss, or plan for inference."
            )
        loss.sum().backward()
        for tensor in (*self.module.parameters(), *self._outputs()):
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

    def time_ms(self) -> float:
        """Return the median time of a step."""
        lap, times = stopwatch(self._device), []
        for _ in range(_WARMUP_STEPS + _TIMED_STEPS):
            self.step()
            times.append(lap())
        return statistics.median(times[_WARMUP_STEPS:])


def _moved(value: Any, device: torch.device) -> Any:
    """Return a batch on `device`: anything with a `to` method, or containers of such things."""
    if hasattr(value, "to"):
        return value.to(device)
    if isinstance(value, Mapping):
        return {key: _moved(each, device) for key, each in value.items()}
    if isinstance(value, list | tuple):
        items = [_moved(each, device) for each in value]
        return type(value)(*items) if hasattr(value, "_fields") else type(value)(items)
    return value


def _tensors(result: Any) -> Iterator[torch.Tensor]:
    """Yield the tensors in a module's result, in order."""
    if isinstance(result, torch.Tensor):
        yield result
    elif isinstance(result, Mapping | list | tuple):
        for each in result.values() if isinstance(result, Mapping) else result:
            yield from _tensors(each)
