"""One embedding table: its shape, its traffic and its rules."""

import itertools
import unicodedata
from enum import StrEnum
from typing import Annotated, Any

from pydantic import Field, ValidationInfo, field_validator

from shardwise.common import values
from shardwise.common.schema import Amount, Share
from shardwise.core.collection import CollectionKind
from shardwise.core.constrained import Constrained
from shardwise.core.constraint import UNCONSTRAINED, Constraint
from shardwise.core.optimizer import Optimizer

#: How far from 1 rounding may leave a sum of shares.
SHARE_TOLERANCE = 0.02


class Pooling(StrEnum):
    """How the rows of a bag's ids become the table's output."""

    SUM = "sum"
    MEAN = "mean"
    #: A sequence table: one output row per id.
    NONE = "none"

    @staticmethod
    def aliases() -> dict[str, str]:
        """Return the other spellings that files may use."""
        return {"sequence": "none", "avg": "mean", "average": "mean"}


class DataType(StrEnum):
    """The type in which a table's weights are stored."""

    FP32 = "fp32"
    FP16 = "fp16"
    BF16 = "bf16"
    INT8 = "int8"
    INT4 = "int4"

    @staticmethod
    def aliases() -> dict[str, str]:
        """Return the other spellings that files may use."""
        return {"float32": "fp32", "float": "fp32", "float16": "fp16", "bfloat16": "bf16"}

    @property
    def bits(self) -> int:
        """Return the size of one value."""
        return {"fp32": 32, "fp16": 16, "bf16": 16, "int8": 8, "int4": 4}[self]

    @property
    def quantized(self) -> bool:
        """Tell whether the type is for inference only."""
        return self in (DataType.INT8, DataType.INT4)


class Table(Constrained):
    """One embedding table: its shape, its traffic and its rules.

    Every argument is a keyword, and a key of a model file. Only `name`, `rows` and `dim` are
    required. The fields of `Constraint` may be given as keywords too.

    Raises:
        InputError: A field is not known or not valid.
    """

    name: str = Field(min_length=1, max_length=500)
    rows: int = Field(gt=0, le=10**12)
    dim: int = Field(gt=0, le=2**16)
    #: Mean ids per bag. None: not known, and taken as 1.
    pooling_factor: Amount | None = Field(default=None, ge=0, le=1e6)
    num_features: int = Field(default=1, gt=0, le=10_000)
    bags_per_sample: float = Field(default=1.0, gt=0, le=1e6)
    pooling: Pooling = Pooling.SUM
    weighted: bool = False
    dtype: DataType = DataType.FP32
    #: None: the model's.
    optimizer: Optimizer | None = None
    #: The path of the collection that holds the table. Each collection has its own collectives.
    module: str = ""
    #: The kind of that collection.
    collection: CollectionKind = CollectionKind.PLAIN
    #: What a managed-collision table's map from raw ids to rows keeps for each row.
    remap_row_bytes: int = Field(default=0, ge=0, le=2**20)
    #: What that map keeps for each id of a step: its history of ids between two evictions.
    remap_id_bytes: int = Field(default=0, ge=0, le=10**12)
    #: Whether the collection sends the remapped ids back to the ranks that asked for them.
    returns_ids: bool = False
    #: The exponent of the ids' Zipf law. With neither this nor `frequency`, ids are uniform.
    zipf: float | None = Field(default=None, ge=0, le=10)
    #: A measured curve: (n, share of ids that go to the n hottest rows), both rising.
    frequency: tuple[tuple[int, float], ...] | None = None
    #: A measured curve for ids whose repeats cluster: (n, distinct rows among n consecutive ids).
    distinct: tuple[tuple[int, float], ...] | None = None
    #: Measured shares of ids in equal blocks of rows, top to bottom.
    row_load: tuple[Annotated[Share, Field(ge=0)], ...] | None = None
    #: True: hot rows are scattered over the table. False: the first rows are the hottest.
    hashed: bool = False
    constraint: Constraint = UNCONSTRAINED

    @field_validator("name")
    @classmethod
    def _check_name(cls, name: str) -> str:
        if not name.strip() or any(unicodedata.category(c) in ("Cc", "Cs") for c in name):
            raise ValueError(
                f"{values.shown(name)} is blank or holds a control character. Rename the table."
            )
        return name

    @field_validator("frequency", "distinct", mode="before")
    @classmethod
    def _read_points(cls, curve: Any, info: ValidationInfo) -> Any:
        """Read points that are pairs, or text such as `10:0.5|1000:0.9`."""
        if curve is None:
            return None
        points = [p.split(":") if isinstance(p, str) else p for p in values.items(curve, False)]
        if not all(isinstance(point, list | tuple) and len(point) == 2 for point in points):
            if info.field_name == "distinct":
                raise ValueError("each point needs counts of ids and rows. Write [[64, 9], ...].")
            raise ValueError("each point needs a row count and a share. Write [[10, 0.5], ...].")
        read = values.count if info.field_name == "distinct" else values.share
        return tuple((values.count(first), read(second)) for first, second in points)

    @field_validator("frequency")
    @classmethod
    def _check_frequency(cls, curve: Any, info: ValidationInfo) -> Any:
        if curve is None:
            return None
        if info.data.get("zipf") is not None:
            raise ValueError("the table has a zipf exponent too. Keep one of the two.")
        if not curve:
            raise ValueError("the curve has no points. Add some, or leave it out.")
        rows = info.data.get("rows", curve[-1][0])
        for (before, below), (count, share) in itertools.pairwise(((0, 0.0), *curve)):
            if not (before < count <= rows and below <= share <= 1 and share > 0):
                raise ValueError(
                    f"the point [{count}, {share}] is out of order or range. Make the counts rise "
                    f"from 1 to at most the table's {rows:,} rows, and the shares to at most 1."
                )
        if curve[-1][0] == rows and curve[-1][1] < 1 - SHARE_TOLERANCE:
            raise ValueError(f"all {rows:,} rows get all the ids. End the curve at a share of 1.")
        return curve

    @field_validator("distinct")
    @classmethod
    def _check_distinct(cls, curve: Any) -> Any:
        for (before, fewer), (ids, rows) in itertools.pairwise(((0, 1.0), *(curve or ()))):
            if not (before < ids <= 10**15 and fewer <= rows <= ids):
                raise ValueError(
                    f"the point [{ids}, {rows}] is out of order or range. Make both counts rise "
                    "from 1, with no more rows than ids."
                )
        return curve or None

    @field_validator("row_load")
    @classmethod
    def _check_row_load(cls, shares: Any) -> Any:
        if shares is not None and not abs(sum(shares) - 1) <= SHARE_TOLERANCE:
            raise ValueError(f"the shares add up to {sum(shares):g}. Make them add up to 1.")
        return shares

    @property
    def ids_per_bag(self) -> float:
        """Return the pooling factor, or 1 if it is not known."""
        return 1.0 if self.pooling_factor is None else self.pooling_factor

    @property
    def bags(self) -> float:
        """Return the bags of one sample, over all of the table's features."""
        return self.num_features * self.bags_per_sample

    @property
    def ids_per_sample(self) -> float:
        """Return the mean ids of one sample, over all of the table's features."""
        return self.bags * self.ids_per_bag

    @property
    def pooled(self) -> bool:
        """Tell whether the table returns one vector a bag, and not one an id."""
        return self.pooling is not Pooling.NONE
