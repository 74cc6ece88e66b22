"""A table's optimizer, in the terms of FBGEMM's fused kernels and of torch.optim.

FBGEMM ignores the options that it lacks, and has defaults of its own. Here each option either
means what it means to the unsharded module, or is refused.
"""

import functools
import inspect
import math
from collections.abc import Container, Mapping
from dataclasses import dataclass, field
from typing import Any

import torch
from fbgemm_gpu.split_embedding_configs import EmbOptimType
from fbgemm_gpu.split_table_batched_embeddings_ops_training import (
    SplitTableBatchedEmbeddingBagsCodegen,
    WeightDecayMode,
)

from shardwise.common.errors import InputError, suggest
from shardwise.core.table import Optimizer
from shardwise.training.optim import row_optimizers
from shardwise.training.optim.classes import OPTIMIZER_CLASSES

#: Published: FBGEMM's default, which tables take if a sharder names their optimizer.
_FBGEMM_EPS = 1e-8

#: Options of torch.optim that fused tables honour too.
_SHARED = {"lr", "eps", "betas", "initial_accumulator_value"}
#: Options that choose torch's implementation, and TorchRec's note of the optimizer's type.
_WITHOUT_EFFECT = {"foreach", "fused", "capturable", "optimizer"}
#: Options of FBGEMM that change the update, and that replicated tables therefore cannot follow.
_FUSED_ARITHMETIC = {"max_norm", "weight_decay_mode"}
#: Options of FBGEMM that a collection applies itself, to tables of every layout.
_BY_COLLECTION = {"gradient_clipping", "max_gradient", "output_dtype", "bounds_check_mode"}
#: What a scheduler may change beside the learning rate, under torch's names.
_SCHEDULED = ("betas", "momentum", "eps", "weight_decay")
#: The kinds of weight decay whose arithmetic can be kept in a padded kernel, and in plain torch.
_PLAIN_DECAYS = (WeightDecayMode.NONE, WeightDecayMode.L2, WeightDecayMode.DECOUPLE)


@functools.cache
def _defaults(function: Any) -> dict[str, Any]:
    parameters = inspect.signature(function).parameters.values()
    return {each.name: each.default for each in parameters if each.default is not each.empty}


_KERNEL_DEFAULTS = _defaults(SplitTableBatchedEmbeddingBagsCodegen)


@dataclass(eq=False)
class TableOptimizer:
    """How some tables train. Tables with the same settings share one instance, under any plan."""

    kind: Optimizer
    #: Those of the torch.optim class that differ from its defaults, but for the learning rate.
    torch_options: dict[str, Any]
    #: Those that only FBGEMM knows.
    kernel_options: dict[str, Any]
    #: None: not given.
    initial_lr: float | None
    #: Whether the program asked for updates in the backward pass.
    in_backward: bool = False
    #: Whether Adam is FBGEMM's also for replicated tables, and not torch's.
    fbgemm_adam: bool = False
    #: What schedulers write to. Every update reads it. Its "lr" is 0 until a rate is given.
    param_group: dict[str, Any] = field(init=False)

    def __post_init__(self) -> None:
        self.param_group = {"params": [], "lr": self.initial_lr or 0.0}
        self._has_rate = self.initial_lr is not None
        self._in_torch: torch.optim.Optimizer | None = None
        self._own_options = _defaults(self.torch_class) | self.torch_options

    @property
    def has_rate(self) -> bool:
        """Whether the program has given these tables a learning rate, in any way."""
        self._has_rate |= bool(self.param_group["lr"])
        return self._has_rate

    def give_rate(self, lr: float) -> None:
        """Set the learning rate, which may be 0."""
        self.param_group["lr"], self._has_rate = lr, True

    @property
    def lr(self) -> float:
        """The learning rate that the next update will use."""
        return float(self.param_group["lr"])

    @property
    def settings(self) -> tuple[object, ...]:
        """What two instances must agree in to be the same optimizer."""
        options = self.torch_options, self.kernel_options, self.initial_lr
        return self.kind, *options, self.in_backward, self.fbgemm_adam

    @property
    def torch_class(self) -> Any:
        """The class that makes this update in plain torch."""
        return _torch_class(self.kind, self.fbgemm_adam)

    @property
    def max_gradient(self) -> float | None:
        """The bound of FBGEMM's `gradient_clipping`, if that is on."""
        options = _KERNEL_DEFAULTS | self.kernel_options
        return options["max_gradient"] if options["gradient_clipping"] else None

    @property
    def initial_sum(self) -> float:
        """What Adagrad's sums start from."""
        return self.torch_options.get("initial_accumulator_value", 0.0)

    @property
    def decay_mode(self) -> WeightDecayMode:
        """FBGEMM's kind of weight decay, of the rows that a batch touches."""
        return self.kernel_options.get("weight_decay_mode", WeightDecayMode.NONE)

    @property
    def changes_rows_in_lookups(self) -> bool:
        """Whether a row's values depend on the step in which it is looked up."""
        return not self.kind.facts.class_name or self.decay_mode not in _PLAIN_DECAYS

    def scheduled(self) -> dict[str, Any]:
        """Return what schedulers have set of the options that this optimizer uses."""
        group, own = self.param_group, self._own_options
        return {name: group[name] for name in _SCHEDULED if name in group and own.get(name)}

    def differences(self, optimizer_class: object, options: Mapping[str, Any]) -> list[str]:
        """Return the options in which another optimizer of the same class differs from this one."""
        if optimizer_class is not OPTIMIZER_CLASSES.get(self.kind):
            return []
        names = sorted(options.keys() & self._own_options.keys() - _WITHOUT_EFFECT - {"lr"})
        return [name for name in names if options[name] != self._own_options[name]]

    def show_option(self, name: str, otherwise: object) -> None:
        """Put an option in `param_group`, for a scheduler that expects it in every group."""
        self.param_group.setdefault(name, self._own_options.get(name) or otherwise)

    @property
    def _shared(self) -> Container[str]:
        """The options of the torch class that fused tables honour too."""
        follows_fbgemm = issubclass(self.torch_class, row_optimizers.RowOptimizer)
        return _defaults(self.torch_class) if follows_fbgemm else _SHARED

    def refusal(self, replicated: bool, padded: bool = False) -> str | None:
        """Return why a replicated, or a fused, table would not train as these settings ask."""
        mode = self.decay_mode
        if padded and mode not in _PLAIN_DECAYS:
            return f"padding its width would change {mode}. Make its dim a multiple of 4"
        if replicated:
            unfit = {k: v for k, v in self.kernel_options.items() if k in _FUSED_ARITHMETIC}
            if self.kind is Optimizer.ROWWISE_ADAGRAD and mode in _PLAIN_DECAYS:
                unfit = {}
            remedy = "Drop it, or rule out data_parallel for the table"
        else:
            unfit = {k: v for k, v in self.torch_options.items() if k not in self._shared}
            remedy = "Drop it, or make the table data_parallel"
        for name, value in unfit.items():
            where = "a replicated table" if replicated else f"FBGEMM's fused {self.kind}"
            return f"{where} would ignore {name}={value!r}. {remedy}"
        return None

    def fused_params(self, filled: float = 1.0) -> dict[str, Any]:
        """Return the keywords of FBGEMM's kernel, as schedulers have left them.

        Args:
            filled: The share of the kernel's columns that are no padding. A row's mean square
                gradient comes out too small by this factor, which these keywords undo exactly.
        """
        options = self._own_options | self.scheduled()
        params = {
            "optimizer": EmbOptimType(self.kind.facts.fbgemm_name),
            "learning_rate": self.lr,
            "stochastic_rounding": False,
        }
        params |= {
            n: options[n] for n in options.keys() & _KERNEL_DEFAULTS.keys() if n in self._shared
        }
        if "betas" in options:
            params["beta1"], params["beta2"] = options["betas"]
        params |= {n: each for n, each in self.kernel_options.items() if n not in _BY_COLLECTION}
        if filled < 1 and self.kind.facts.mean_square:
            params["eps"] *= math.sqrt(filled)
            if not self.kind.facts.row_norms:
                params["learning_rate"] *= math.sqrt(filled)
            if "weight_decay" in params and self.decay_mode != WeightDecayMode.L2:
                params["weight_decay"] /= math.sqrt(filled)
        return params

    def hyperparameters(self, filled: float = 1.0) -> dict[str, float]:
        """Return those of `fused_params` that may change from step to step."""
        params = self.fused_params(filled)
        names = "learning_rate", "beta1", "beta2", "momentum", "eps", "weight_decay"
        return {name: float(params[name]) for name in names if name in params}

    def on(self, parameters: list[torch.Tensor]) -> torch.optim.Optimizer:
        """Return an optimizer that makes the same update to `parameters` in plain torch."""
        if (
            self.kind is Optimizer.ROWWISE_ADAGRAD
            and self.kernel_options.keys() & _FUSED_ARITHMETIC
        ):
            given = {"weight_decay": 0.0, "max_norm": 0.0} | self.kernel_options
            _, l2, decoupled = (
                given["weight_decay"] * (self.decay_mode is m) for m in _PLAIN_DECAYS
            )
            return row_optimizers.DecayingRowWiseAdagrad(
                parameters, self.lr, self._own_options["eps"], l2, decoupled, given["max_norm"]
            )
        return self.torch_class(parameters, lr=self.lr, **self.torch_options)

    def initial_state(self, weights: torch.Tensor) -> dict[str, torch.Tensor]:
        """Return the state of a matrix, also what torch would make only in its first step."""
        optimizer = self.on([weights])
        state, options = dict(optimizer.state[weights]), optimizer.defaults
        if isinstance(optimizer, torch.optim.Adam):
            names = ["exp_avg", "exp_avg_sq"] + ["max_exp_avg_sq"] * options["amsgrad"]
            state = {
                "step": torch.tensor(0.0),
                **{name: torch.zeros_like(weights) for name in names},
            }
        elif isinstance(optimizer, torch.optim.SGD) and options["momentum"]:
            state = {"momentum_buffer": torch.zeros_like(weights)}
        return state

    def step(self, states: Mapping[torch.Tensor, dict[str, torch.Tensor]], first: bool) -> None:
        """Update these matrices and their states in plain torch, each by its `grad`."""
        if self._in_torch is None:
            self._in_torch = self.on([torch.empty(0, 1)])
        optimizer, (group,) = self._in_torch, self._in_torch.param_groups
        group.update(self.scheduled(), params=list(states), lr=self.lr)
        if "dampening" in group:  # torch starts its momentum from the first gradient, undamped.
            group["dampening"] = 0 if first else self._own_options["dampening"]
        optimizer.state.update(states)
        optimizer.step()
        optimizer.state.clear()
        group["params"] = []


def _torch_class(kind: Optimizer, fbgemm_adam: bool) -> Any:
    if fbgemm_adam:
        return row_optimizers.RowAdam
    # The optimizers with no class are variants of row-wise Adagrad, and take its options.
    stock = OPTIMIZER_CLASSES.get(kind, OPTIMIZER_CLASSES[Optimizer.ROWWISE_ADAGRAD])
    return getattr(row_optimizers, stock.__name__, stock)


def option_names() -> set[str]:
    """Return every keyword that some table's optimizer takes."""
    classes = [_torch_class(kind, False) for kind in Optimizer]
    return set(_KERNEL_DEFAULTS).union(_WITHOUT_EFFECT, *map(_defaults, classes))


def kind_of(fbgemm_type: Any) -> Optimizer:
    """Return the optimizer that a sharder's `fused_params` name."""
    for kind in Optimizer:
        if isinstance(fbgemm_type, EmbOptimType) and fbgemm_type.value == kind.facts.fbgemm_name:
            return kind
    names = [EmbOptimType(kind.facts.fbgemm_name).name for kind in Optimizer]
    raise InputError(
        f"a sharder's optimizer is {fbgemm_type!r}. Give FBGEMM's EmbOptimType.{', '.join(names)}."
    )


def table_optimizer(
    kind: Optimizer,
    given: Mapping[str, Any],
    fbgemm_defaults: bool = False,
    in_backward: bool = False,
) -> TableOptimizer:
    """Return the settings that the keywords `given` stand for, by torch's names or FBGEMM's.

    Args:
        kind: The optimizer.
        given: Its options.
        fbgemm_defaults: Whether `eps` and Adam are FBGEMM's, as under one of TorchRec's sharders.
        in_backward: Whether `apply_optimizer_in_backward` gave the tables this optimizer.

    Raises:
        InputError: An option is unknown, or the learning rate is no number.
    """
    options = {name: value for name, value in given.items() if name not in _WITHOUT_EFFECT}
    fbgemm_adam = fbgemm_defaults and kind is Optimizer.ADAM
    known = dict(_defaults(_torch_class(kind, fbgemm_adam)))
    if fbgemm_defaults and "eps" in known:
        options.setdefault("eps", _FBGEMM_EPS)
    lr = options.pop("lr", options.pop("learning_rate", None))
    if lr is not None and not (isinstance(lr, int | float | torch.Tensor) and lr >= 0):
        raise InputError(f"a learning rate must be a number of 0 or more, not {lr!r}.")
    if "betas" in known and options.keys() & {"beta1", "beta2"}:
        first, second = known["betas"]
        options["betas"] = (options.pop("beta1", first), options.pop("beta2", second))
    if options.get("weight_decay_mode", WeightDecayMode.NONE) != WeightDecayMode.NONE:
        known.pop("weight_decay", None)  # FBGEMM's own decay, of the rows that a batch touches.
    torch_options, kernel_options = {}, {}
    for name, value in options.items():
        if name in known:
            if value != known[name]:
                torch_options[name] = value
        elif name not in _KERNEL_DEFAULTS:
            raise InputError(f"{kind} has no option {name!r}. {suggest(name, known)}")
        elif (
            name not in _FUSED_ARITHMETIC | _BY_COLLECTION
            or value != _KERNEL_DEFAULTS[name]
            or name == "bounds_check_mode"
        ):
            kernel_options[name] = value
    lr = None if lr is None else float(lr)
    return TableOptimizer(kind, torch_options, kernel_options, lr, in_backward, fbgemm_adam)


def for_inference() -> TableOptimizer:
    """Return the settings of a table that never trains, and so keeps no state."""
    return TableOptimizer(Optimizer.SGD, {}, {}, 0.0)
