"""One embedding table: its shape, its traffic and its rules."""

from enum import StrEnum

from pydantic import Field, NonNegativeFloat

from shardwise.common.schema import Record
from shardwise.spec.constraint import UNCONSTRAINED, Constraint


class Pooling(StrEnum):
    SUM = "sum"
    MEAN = "mean"
    #: A sequence table: one output row per id.
    NONE = "none"


class DataType(StrEnum):
    FP32 = "fp32"
    FP16 = "fp16"
    BF16 = "bf16"
    INT8 = "int8"
    INT4 = "int4"

    @property
    def bits(self) -> int:
        return {"fp32": 32, "fp16": 16, "bf16": 16, "int8": 8, "int4": 4}[self]

    @property
    def quantized(self) -> bool:
        return self in (DataType.INT8, DataType.INT4)


class Optimizer(StrEnum):
    SGD = "sgd"
    ADAGRAD = "adagrad"
    ROWWISE_ADAGRAD = "rowwise_adagrad"
    ADAM = "adam"


class Table(Record):
    name: str = Field(min_length=1, max_length=500)
    rows: int = Field(gt=0, le=10**12)
    dim: int = Field(gt=0, le=2**16)
    #: Mean ids per bag. None: not known, and taken as 1.
    pooling_factor: float | None = Field(default=None, ge=0, le=1e6)
    num_features: int = Field(default=1, gt=0, le=10_000)
    bags_per_sample: float = Field(default=1.0, gt=0, le=1e6)
    pooling: Pooling = Pooling.SUM
    weighted: bool = False
    dtype: DataType = DataType.FP32
    #: None: the model's.
    optimizer: Optimizer | None = None
    #: The path of the collection that holds the table. Each collection has its own collectives.
    module: str = ""
    #: The exponent of the ids' Zipf law. With neither this nor `frequency`, ids are uniform.
    zipf: float | None = Field(default=None, ge=0, le=10)
    #: A measured curve: (n, share of ids that go to the n hottest rows), both rising.
    frequency: tuple[tuple[int, float], ...] | None = None
    #: Measured shares of ids in equal blocks of rows, top to bottom.
    row_load: tuple[NonNegativeFloat, ...] | None = None
    #: True: hot rows are scattered over the table. False: the first rows are the hottest.
    hashed: bool = False
    constraint: Constraint = UNCONSTRAINED

    @property
    def ids_per_bag(self) -> float:
        return 1.0 if self.pooling_factor is None else self.pooling_factor

    @property
    def bags(self) -> float:
        """Bags per sample, over all of the table's features."""
        return self.num_features * self.bags_per_sample

    @property
    def ids_per_sample(self) -> float:
        return self.bags * self.ids_per_bag

    @property
    def pooled(self) -> bool:
        return self.pooling is not Pooling.NONE
