"""What a TorchRec job has switched on. Its plan does not say, and its cost depends on it."""

from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Literal, Self

from shardwise.common.schema import Record
from shardwise.core import rules
from shardwise.core.constraint import UNCONSTRAINED
from shardwise.core.layout import Kernel, Placement
from shardwise.core.model import Model
from shardwise.core.table import Table
from shardwise.devices.cluster import Cluster

#: Starts the note on what was assumed, so that reports can pick it out.
ASSUMED = "TorchRec's job is costed"

_NO_ROW_RULES = dict.fromkeys(("dedup", "lookahead", "per_host"))


class TorchRecSettings(Record):
    """The settings of a TorchRec job. What is left at None is taken at its best."""

    #: `use_index_dedup`, which bears on sequence tables. None: whichever is faster.
    dedup: bool | None = None
    #: The precision of its `qcomm_codecs_registry`. None: the model's.
    wire_dtype: Literal["fp32", "fp16", "bf16"] | None = None
    #: Its train pipeline. None: the model's, or TorchRec's nearest to it.
    pipeline: Literal["none", "sparse_dist", "prefetch"] | None = None

    @classmethod
    def of(cls, given: "SettingsSource") -> Self:
        """Check the `torchrec` argument of a public function."""
        return cls.parse(
            {} if given is None else given, lambda at: "_".join(map(str, ("torchrec", *at)))
        )

    def over(self, read: "TorchRecSettings") -> Self:
        """Return these settings, with those that were `read` from a source in their gaps."""
        return self.replace(**read.to_data() | self.to_data())

    def model_as_run(self, model: Model, placements: Sequence[Placement]) -> Model:
        """Return the job's model: its wire and pipeline, and no rules on Shardwise's exchange."""
        pipeline = self.pipeline or model.pipeline
        if pipeline == "lookahead":
            cached = any(each.kernel is Kernel.FUSED_UVM_CACHING for each in placements)
            pipeline = "prefetch" if cached else "sparse_dist"
        return model.replace(
            wire_dtype=self.wire_dtype or model.wire_dtype,
            pipeline=pipeline,
            tables=[
                t if t.constraint == UNCONSTRAINED else t.replace(**_NO_ROW_RULES)
                for t in model.tables
            ],
            **_NO_ROW_RULES,
        )

    def candidates(
        self, model: Model, cluster: Cluster, placements: Sequence[Placement]
    ) -> list[tuple[Placement, ...]]:
        """Return the placements as the job may run them: without dedup, with it, or both."""

        def with_dedup(placement: Placement) -> Placement:
            table = model.by_name[placement.name]
            allowed = self.dedup or model.constraint_of(table).dedup is not False
            return deduplicated(table, placement, cluster) if allowed else placement

        plain, with_it = tuple(placements), tuple(map(with_dedup, placements))
        if self.dedup is None and with_it != plain:
            return [plain, with_it]
        return [with_it if self.dedup else plain]

    def assumption(self, model: Model, placements: Sequence[Placement]) -> str | None:
        """Say what was assumed in costing the job as `model` under `placements`, if anything."""
        assumed = []
        if self.dedup is None and not all(table.pooled for table in model.tables):
            state = "on" if any(each.dedup for each in placements) else "off"
            assumed.append(f"use_index_dedup {state} (--torchrec-dedup, --no-torchrec-dedup)")
        if self.wire_dtype is None:
            assumed.append(f"the model's {model.wire_dtype} wire (--torchrec-wire-dtype)")
        if self.pipeline is None:
            assumed.append(f"the pipeline {model.pipeline} (--torchrec-pipeline)")
        if not assumed:
            return None
        return (
            f"{ASSUMED} at its best where its settings are not known, so that no gain comes from "
            f"them: {', '.join(assumed)}. In Python, give them as torchrec={{...}}."
        )


#: The `torchrec` argument: a mapping with some of the keys `dedup`, `wire_dtype` and `pipeline`.
SettingsSource = TorchRecSettings | Mapping[str, object] | None


def deduplicated(table: Table, placement: Placement, cluster: Cluster) -> Placement:
    """Return a placement as it runs under `use_index_dedup`, which leaves pooled tables alone."""
    layout = replace(placement.layout, dedup=True)
    if table.pooled or rules.dedup_refusal(table, layout, cluster):
        return placement
    return replace(placement, layout=layout)
