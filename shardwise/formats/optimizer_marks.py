"""The marks that `apply_optimizer_in_backward` leaves on a parameter.

They are how torch and TorchRec tell each other which optimizer trains a table, and nothing public
reads or writes them. This module imports no torch. Tried with torch 2.13 and TorchRec 1.7 to 1.9.
"""

from typing import Any


def in_backward_optimizers(parameter: Any) -> list[Any]:
    """Return the optimizers that update `parameter` during the backward pass."""
    return list(getattr(parameter, "_in_backward_optimizers", ()))


def set_in_backward_optimizer(parameter: Any, optimizer: Any) -> None:
    """Mark `parameter` as updated by `optimizer`, so that TorchRec's filters pass it by."""
    parameter._in_backward_optimizers = [optimizer]


def declared_optimizers(parameter: Any) -> list[tuple[type, dict[str, Any]]]:
    """Return the class and the keywords of each optimizer that was applied to `parameter`."""
    classes = getattr(parameter, "_optimizer_classes", None) or ()
    options = getattr(parameter, "_optimizer_kwargs", None) or [{}] * len(classes)
    return list(zip(classes, options, strict=False))


def declare_optimizer_class(parameter: Any, optimizer_class: type) -> None:
    """Name a table's optimizer to TorchRec's estimators, without making one."""
    parameter._optimizer_classes = [optimizer_class]


def declare_fused_params(parameter: Any, fused_params: dict[str, Any]) -> None:
    """Have TorchRec's sharders train a table with these keywords of FBGEMM's, and by no other."""
    parameter._optimizer_classes, parameter._optimizer_kwargs = [None], [fused_params]
