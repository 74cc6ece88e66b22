"""What a user allows for a table, or for every table."""

from enum import Enum
from typing import Any

from pydantic import Field, NonNegativeInt, PositiveInt, field_validator

from shardwise.common.errors import InputError, some
from shardwise.common.schema import Record, Share
from shardwise.core.layout import Kernel, Layout, Sharding


class Constraint(Record):
    """Rules that limit how a table may be sharded. A field left at None sets no limit.

    Args:
        sharding: The sharding types to allow.
        kernel: The kernels to allow.
        min_width: The narrowest column shard that a split by column may leave.
        ranks: The only ranks that may hold a shard.
        group: A name. The tables of one group are kept whole, on one rank.
        cache_fraction: The share of rows that `fused_uvm_caching` caches on the device.
        exact_optimizer: True forbids, and False allows, splits by column that change the
            optimizer's arithmetic. By default they are chosen only if `sharding` names such a type.
        dedup: True forces, and False forbids, sending each distinct row once.
        lookahead: True forces, and False forbids, sending rows while the dense layers compute.
        per_host: True forces, and False forbids, sending each distinct row once for each host.

    Raises:
        InputError: A field is not known or not valid.
    """

    sharding: tuple[Sharding, ...] | None = Field(default=None, min_length=1)
    kernel: tuple[Kernel, ...] | None = Field(default=None, min_length=1)
    #: The narrowest column shard that a split by column may leave.
    min_width: PositiveInt | None = None
    #: The only ranks that may hold a shard.
    ranks: tuple[NonNegativeInt, ...] | None = Field(default=None, min_length=1)
    #: Tables of one group are kept whole, on one rank.
    group: str | None = None
    #: Fixes the cached share of rows under `fused_uvm_caching`.
    cache_fraction: Share | None = Field(default=None, gt=0, le=1)
    #: Forbids (true) or allows (false) splits by column that change the optimizer's arithmetic.
    exact_optimizer: bool | None = None
    #: Forces (true) or forbids (false) sending each distinct row once.
    dedup: bool | None = None
    #: Forces (true) or forbids (false) sending distinct rows while the dense layers compute.
    lookahead: bool | None = None
    #: Forces (true) or forbids (false) sending each distinct row once for each host.
    per_host: bool | None = None

    @field_validator("sharding", "kernel", "ranks")
    @classmethod
    def _put_in_order(cls, allowed: Any) -> Any:
        """Sort a list and drop its repeats, so that rules which mean the same are equal."""
        if not allowed:
            return allowed
        order = list(type(allowed[0])).index if isinstance(allowed[0], Enum) else None
        return tuple(sorted(set(allowed), key=order))

    @property
    def keeps_arithmetic(self) -> bool:
        """Whether the planner must not choose a layout that changes the optimizer's arithmetic."""
        if self.exact_optimizer is not None:
            return self.exact_optimizer
        return not any(sharding.splits_columns for sharding in self.sharding or ())

    def merge(self, own: "Constraint", table_name: str) -> "Constraint":
        """Combine these model-wide rules with a table's own, so that both hold.

        Raises:
            InputError: The two conflict.
        """
        if self == UNCONSTRAINED:
            return own
        merged: dict[str, Any] = {}
        for field, wide in self:
            narrow = getattr(own, field)
            if wide is None or narrow is None:
                merged[field] = narrow if wide is None else wide
            elif field in ("min_width", "exact_optimizer"):
                merged[field] = max(wide, narrow)
            elif isinstance(wide, tuple) and (both := tuple(x for x in narrow if x in wide)):
                merged[field] = both
            elif wide == narrow:
                merged[field] = wide
            else:
                raise InputError(
                    f"the model-wide rule {self.rule(field)} conflicts with the rule "
                    f"{own.rule(field)} of table {table_name!r}. Widen or drop one of them."
                )
        return Constraint(**merged)

    def rule(self, field: str) -> str:
        """Quote one field for a message, such as `ranks=[0, 1]`."""
        value = getattr(self, field)
        return f"{field}=" + (
            f"[{some(map(str, value), 8)}]" if isinstance(value, tuple) else str(value)
        )

    def forbids(self, layout: Layout) -> str | None:
        """Return the name of the field that forbids `layout`, or None if none does."""
        if self.sharding and layout.sharding not in self.sharding:
            return "sharding"
        if self.kernel and layout.kernel not in self.kernel:
            return "kernel"
        if self.min_width and len(layout.widths) > 1 and min(layout.widths) < self.min_width:
            return "min_width"
        if self.group and layout.sharding is not Sharding.TABLE_WISE:
            return "group"
        if self.cache_fraction and layout.cache_fraction not in (None, self.cache_fraction):
            return "cache_fraction"
        for field in ("dedup", "lookahead", "per_host"):
            if getattr(self, field) not in (None, getattr(layout, field)):
                return field
        return None


UNCONSTRAINED = Constraint()
