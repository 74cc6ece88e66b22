"""A model's tables, and how it is trained or served."""

from collections import Counter
from collections.abc import Mapping
from functools import cached_property
from typing import Any, Literal, Self

from pydantic import Field, NonNegativeInt, model_validator

from shardwise.common.errors import some
from shardwise.common.files import PathLike
from shardwise.common.schema import Amount, FewBytes, Milliseconds, Share
from shardwise.core.constrained import Constrained
from shardwise.core.constraint import UNCONSTRAINED, Constraint
from shardwise.core.table import Optimizer, Table

MAX_TABLES = 50_000


class Model(Constrained):
    """A model's embedding tables, and how they are trained or served.

    Every argument is a keyword, and a key of a model file. Only `tables` and `batch_size` (per
    rank) are required. The fields of `Constraint` may be given too, and hold for every table.

    Raises:
        InputError: A field is not known or not valid, two tables share a name, or rules conflict.
    """

    name: str = "model"
    tables: tuple[Table, ...] = Field(min_length=1, max_length=MAX_TABLES)
    #: Samples per rank and step.
    batch_size: int = Field(gt=0, le=2**24)
    #: Of the tables that name none. None: not known, and taken as SGD, as TorchRec does.
    optimizer: Optimizer | None = None
    #: Forward only: no gradients and no optimizer state.
    inference: bool = False
    #: Parameters outside the tables.
    dense_parameters: NonNegativeInt = 0
    dense_sharding: Literal["replicated", "fsdp"] = "replicated"
    #: The forward and backward time of the dense layers on one rank, at `batch_size`.
    dense_ms: Milliseconds | None = Field(default=None, ge=0, le=1e9)
    #: Their floating-point operations for one sample. Without `dense_ms`, these give the time.
    dense_flops: Amount | None = Field(default=None, gt=0, le=1e18)
    #: The share of that time in layers that need no embeddings, such as DLRM's bottom MLP.
    dense_overlap: Share = Field(default=0.0, ge=0, le=1)
    #: What the dense layers keep of one sample for the backward pass.
    dense_activation_bytes: FewBytes = Field(default=0, le=2**38)
    #: The train pipeline: TorchRec's TrainPipelineSparseDist or PrefetchTrainPipelineSparseDist,
    #: or Shardwise's own `TrainPipeline`, for which the planner chooses lookahead table by table.
    pipeline: Literal["none", "sparse_dist", "prefetch", "lookahead"] = "none"
    #: The data type in which outputs and their gradients travel.
    wire_dtype: Literal["fp32", "fp16", "bf16"] = "fp32"
    #: Batches whose ids are on the device at once, if more than `pipeline` holds. It bears on
    #: memory alone.
    pipeline_depth: int = Field(default=1, ge=1, le=8)
    #: Backward passes before each step of the optimizer. Tables hold the gradients of all of them,
    #: so it bears on memory alone.
    accumulation_steps: int = Field(default=1, ge=1, le=4096)
    #: Holds for every table, together with the table's own.
    constraint: Constraint = UNCONSTRAINED

    @model_validator(mode="after")
    def _check(self) -> Self:
        counts = Counter(table.name for table in self.tables)
        if repeated := [repr(name) for name, count in counts.items() if count > 1]:
            raise ValueError(f"more than one table is named {some(repeated)}. Rename them.")
        for table in self.tables:
            self.constraint_of(table)
            if table.dtype.quantized and not self.inference:
                raise ValueError(
                    f"table {table.name!r} is {table.dtype}, which cannot train. "
                    "Plan for inference, or use fp32 or fp16."
                )
        return self

    def __repr__(self) -> str:
        return f"<Model {self.name!r}: {len(self.tables):,} tables, batch size {self.batch_size:,}>"

    __str__ = __repr__

    @staticmethod
    def from_module(
        module: Any,
        batch_size: int,
        *,
        pooling_factors: Mapping[str, float] | None = None,
        constraints: Mapping[str, Constraint | Mapping[str, Any]] | None = None,
        **fields: Any,
    ) -> "Model":
        """Read the tables of a module's TorchRec collections.

        Args:
            module: The torch module, before it is sharded. It may be on the meta device.
            batch_size: Samples per rank and step.
            pooling_factors: The mean ids per bag, by the name of a table or of a feature.
            constraints: Rules, by the name of their table.
            fields: Other fields of `Model`.

        Returns:
            The model.

        Raises:
            InputError: The module has no tables that can be planned, or an argument is wrong.
        """
        from shardwise.formats.module_model import read_module

        return read_module(module, batch_size, pooling_factors or {}, constraints or {}, fields)

    def save(self, path: PathLike) -> None:
        """Write a file for `load_model`.

        Args:
            path: Its suffix picks the format: YAML, JSON, or CSV for the tables alone.

        Raises:
            InputError: The suffix is none of these, or the file cannot be written.
        """
        from shardwise.formats.model_file import save_model

        save_model(self, path)

    def to_data(self) -> dict[str, Any]:
        """Return the model as plain values, with its tables last."""
        data = super().to_data()
        del data["tables"]
        return {"name": self.name, **data, "tables": [table.to_data() for table in self.tables]}

    @cached_property
    def by_name(self) -> dict[str, Table]:
        """Return the tables by their names."""
        return {table.name: table for table in self.tables}

    @cached_property
    def dims(self) -> frozenset[int]:
        """Return the widths that its tables have."""
        return frozenset(table.dim for table in self.tables)

    @property
    def has_dense_time(self) -> bool:
        """Tell whether the model states the time of its dense layers, or the work that gives it."""
        return self.dense_ms is not None or self.dense_flops is not None

    @property
    def plans_whole_step(self) -> bool:
        """Tell whether a plan's `step_ms` counts dense layers and overlap, or only the tables."""
        return self.has_dense_time or self.pipeline != "none"

    def at_batch_size(self, batch_size: int) -> Self:
        """Return the model at another batch size per rank, with `dense_ms` scaled in proportion."""
        scale = batch_size / self.batch_size
        return self.replace(batch_size=batch_size, dense_ms=self.dense_ms and self.dense_ms * scale)

    def optimizer_of(self, table: Table) -> Optimizer | None:
        """Return the table's optimizer, or None for inference."""
        return None if self.inference else table.optimizer or self.optimizer or Optimizer.SGD

    def constraint_of(self, table: Table) -> Constraint:
        """Return the rules that hold for a table: its own and the model's together."""
        return self.constraint.merge(table.constraint, table.name)

    def assumptions(self) -> list[str]:
        """List what the estimates take for granted because the model does not say."""
        notes = []
        if not (self.inference or self.optimizer or all(t.optimizer for t in self.tables)):
            notes.append(
                "No optimizer is given, so SGD is assumed, which keeps no state. "
                "Name yours: Adagrad doubles a table's memory."
            )
        if unknown := [t.name for t in self.tables if t.pooling_factor is None]:
            notes.append(
                f"A pooling factor of 1 is assumed for {some(unknown, 3)}. "
                "Give pooling_factor, or measure it with `shardwise profile`."
            )
        if self.pipeline == "lookahead" and not (self.has_dense_time or self.inference):
            notes.append(
                "No dense time is given, so lookahead is taken to have nothing to hide behind. "
                "Give dense_ms or dense_flops."
            )
        return notes
