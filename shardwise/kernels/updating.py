"""What the kernels ask of training, and what they offer it.

Kernels look up, and hold the gradients that come back. They never decide to update:
`training/optim` does, through these protocols.
"""

from collections.abc import Iterator, Mapping
from typing import Protocol

import torch

from shardwise.core.optimizer import Optimizer


class UpdateRule(Protocol):
    """How some tables train. Tables with the same settings share one rule, under any plan."""

    kind: Optimizer

    @property
    def max_gradient(self) -> float | None:
        """The bound of FBGEMM's `gradient_clipping`, if that is on."""

    @property
    def initial_sum(self) -> float:
        """What Adagrad's sums start from."""

    @property
    def changes_rows_in_lookups(self) -> bool:
        """Whether a row's values depend on the step in which it is looked up."""

    def fused_params(self, filled: float = 1.0) -> dict[str, object]:
        """Return the keywords of FBGEMM's kernel, whose columns are a share `filled` no padding."""

    def hyperparameters(self, filled: float = 1.0) -> Mapping[str, float]:
        """Return what schedulers may change, as it is now and under FBGEMM's names."""

    def initial_state(self, weights: torch.Tensor) -> dict[str, torch.Tensor]:
        """Return the state that torch's optimizer starts a matrix with."""

    def step(self, states: Mapping[torch.Tensor, dict[str, torch.Tensor]], first: bool) -> None:
        """Update these matrices and their states in plain torch, each by its `grad`."""


class GradientHolder(Protocol):
    """Keeps the gradients of some tables until it is told to apply or to drop them."""

    rule: UpdateRule
    #: Whether every rank holds the same gradient, and not its own share.
    replicated: bool

    def start_reduction(self) -> None:
        """Start whatever exchange the backward pass has left open. All ranks call it."""

    def gradients(self) -> list[torch.Tensor]:
        """Return what is held, which may be scaled in place. All ranks call it."""

    def row_gradients(self) -> Iterator[torch.Tensor]:
        """Yield the values of the tables' true gradient, in which each row occurs once."""

    def apply(self) -> None:
        """Make one update from all that is held, or start it. `finish` follows."""

    def finish(self) -> None:
        """Do the part of the update that can wait until every holder has had `apply`."""

    def drop(self) -> None:
        """Forget the held gradients."""


class BackwardListener(Protocol):
    """Is told how a backward pass proceeds through the collections."""

    #: Whether the sharded model's `forward` is running.
    in_forward: bool

    def before_lookup(self, two_level: bool) -> None:
        """Note a lookup that may be trained on, and whether it has two exchanges in a row."""

    def join_backward(self) -> None:
        """Have the backward pass that is under way end with the updates that are then due."""

    def priority_of_exchange(self) -> int | None:
        """Return a low priority if the next collection's exchange has to wait for dense layers."""

    def reach_collection(self) -> None:
        """Note that a collection is about to exchange its gradients, as it is on every rank."""

    def loss_scale(self) -> torch.Tensor | None:
        """Return what a `GradScaler` has multiplied this pass's loss by, if one has."""

    def waits_for_step(self, rule: UpdateRule) -> bool:
        """Tell whether tables with this rule update in an optimizer's step."""

    def drop_gradients(self) -> None:
        """Forget the gradients that all of the model's tables hold."""
