"""A table's optimizer, in the terms of FBGEMM's fused kernels and of torch.optim.

FBGEMM ignores the options that it lacks, and has defaults of its own. Here each option either
means what it means to the unsharded module, or is refused.
"""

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

#: Published: FBGEMM's default.
DEFAULT_LR = 0.01

#: Published: FBGEMM's default, which tables take if a sharder names their optimizer.
_FBGEMM_EPS = 1e-8

#: Options of torch.optim that fused tables honour too.
_SHARED = {"lr", "eps", "betas", "initial_accumulator_value"}
#: Options that choose torch's implementation, and TorchRec's note of the optimizer's type.
_WITHOUT_EFFECT = {"foreach", "fused", "capturable", "optimizer"}
#: Options of FBGEMM that change the update, and that replicated tables therefore cannot follow.
_FUSED_ARITHMETIC = {"gradient_clipping", "max_norm", "weight_decay_mode"}
#: The kinds of weight decay whose arithmetic can be kept in a padded kernel.
_DECAYS_WITH_PADDING = (WeightDecayMode.NONE, WeightDecayMode.L2, WeightDecayMode.DECOUPLE)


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
    #: Tables that do not train get SGD with a learning rate that stays 0.
    frozen: bool = False
    #: Whether Adam is FBGEMM's also for replicated tables, and not torch's.
    fbgemm_adam: bool = False
    #: What schedulers write to. Kernels take their learning rate from here before each lookup.
    param_group: dict[str, Any] = field(init=False)

    def __post_init__(self) -> None:
        lr = DEFAULT_LR if self.initial_lr is None else self.initial_lr
        self.param_group = {"params": [], "lr": lr}

    @property
    def lr(self) -> float:
        """The learning rate that the next update will use."""
        return float(self.param_group["lr"])

    @property
    def settings(self) -> tuple[Any, ...]:
        """What two instances must agree in to be the same optimizer."""
        options = self.torch_options, self.kernel_options, self.initial_lr
        return self.kind, *options, self.frozen, self.fbgemm_adam

    @property
    def torch_class(self) -> Any:
        """The class that makes this update in plain torch."""
        return _torch_class(self.kind, self.fbgemm_adam)

    @property
    def _shared(self) -> Container[str]:
        """The options of the torch class that fused tables honour too."""
        follows_fbgemm = issubclass(self.torch_class, row_optimizers.RowOptimizer)
        return _defaults(self.torch_class) if follows_fbgemm else _SHARED

    def refusal(self, replicated: bool, padded: bool = False) -> str | None:
        """Return why a replicated, or a fused, table would not train as these settings ask."""
        mode = self.kernel_options.get("weight_decay_mode", WeightDecayMode.NONE)
        if padded and mode not in _DECAYS_WITH_PADDING:
            return f"padding its width would change {mode}. Make its dim a multiple of 4"
        if replicated:
            unfit = {k: v for k, v in self.kernel_options.items() if k in _FUSED_ARITHMETIC}
            remedy = "Drop it, or rule out data_parallel for the table"
        else:
            unfit = {k: v for k, v in self.torch_options.items() if k not in self._shared}
            remedy = "Drop it, or make the table data_parallel"
        for name, value in unfit.items():
            where = "a replicated table" if replicated else f"FBGEMM's fused {self.kind}"
            return f"{where} would ignore {name}={value!r}. {remedy}"
        return None

    def fused_params(self, filled: float = 1.0) -> dict[str, Any]:
        """Return the keywords of FBGEMM's kernel.

        Args:
            filled: The share of the kernel's columns that are no padding. A row's mean square
                gradient comes out too small by this factor, which these keywords and
                `lr_factor` make up for exactly.
        """
        options = _defaults(self.torch_class) | self.torch_options
        params = {
            "optimizer": EmbOptimType(self.kind.facts.fbgemm_name),
            "learning_rate": self.lr,
            "stochastic_rounding": False,
        }
        for name in options.keys() & _KERNEL_DEFAULTS.keys():
            if name in self._shared:
                params[name] = options[name]
        if "betas" in options:
            params["beta1"], params["beta2"] = options["betas"]
        params |= self.kernel_options
        if filled < 1 and self.kind.facts.mean_square:
            params["eps"] *= math.sqrt(filled)
            if "weight_decay" in params and params.get("weight_decay_mode") != WeightDecayMode.L2:
                params["weight_decay"] /= math.sqrt(filled)
        return dict(sorted(params.items()))

    def lr_factor(self, filled: float) -> float:
        """Return what a padded kernel's learning rate is multiplied by. See `fused_params`."""
        facts = self.kind.facts
        return math.sqrt(filled) if facts.mean_square and not facts.row_norms else 1.0

    def on(self, parameters: list[torch.Tensor]) -> torch.optim.Optimizer:
        """Return an optimizer that makes the same update to `parameters` in plain torch."""
        return self.torch_class(parameters, lr=self.lr, **self.torch_options)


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
    kind: Optimizer, given: Mapping[str, Any], fbgemm_defaults: bool = False
) -> TableOptimizer:
    """Return the settings that the keywords `given` stand for, by torch's names or FBGEMM's.

    Args:
        kind: The optimizer.
        given: Its options.
        fbgemm_defaults: Whether `eps` and Adam are FBGEMM's, as under one of TorchRec's sharders.

    Raises:
        InputError: An option is unknown, or the learning rate is no number.
    """
    options = {name: value for name, value in given.items() if name not in _WITHOUT_EFFECT}
    fbgemm_adam = fbgemm_defaults and kind is Optimizer.ADAM
    known = _defaults(_torch_class(kind, fbgemm_adam))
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
        elif name not in _FUSED_ARITHMETIC or value != _KERNEL_DEFAULTS[name]:
            kernel_options[name] = value
    lr = None if lr is None else float(lr)
    return TableOptimizer(kind, torch_options, kernel_options, lr, fbgemm_adam=fbgemm_adam)


def frozen() -> TableOptimizer:
    """Return the settings of a table that does not train."""
    return TableOptimizer(Optimizer.SGD, {}, {}, 0.0, frozen=True)
