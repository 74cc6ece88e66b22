"""Reports as one HTML file that needs no network. The template, style and script are in page/."""

import base64
import hashlib
import json
from collections.abc import Mapping, Sequence
from importlib import resources
from typing import Any

import jinja2
from markupsafe import Markup

from shardwise.common.units import format_bytes
from shardwise.core.layout import Layout
from shardwise.core.plan import Plan
from shardwise.reports import figures, wording
from shardwise.reports.document import Bar, Grid, Remark, Section
from shardwise.reports.plan import memory, phases, summary
from shardwise.reports.text import figure, printable, rank_ranges, rough
from shardwise.reports.timeline import timeline

_SCRIPTS = ("charts.js", "report.js")


def page(sections: Sequence[Section], plans: Mapping[str, Plan]) -> str:
    """Return a page with `sections` and then a view into each of `plans`. Either may be empty."""
    environment = jinja2.Environment(
        loader=jinja2.PackageLoader("shardwise.reports", "page"),
        autoescape=True,
        undefined=jinja2.StrictUndefined,
        trim_blocks=True,
        lstrip_blocks=True,
    )
    environment.filters.update(text=printable, figure=figure, phases=_grid_phases)
    environment.tests.update(bar=_is(Bar), remark=_is(Remark))
    views = [_view(label, plan) for label, plan in plans.items()]
    grids = [section.grid for section in sections if section.grid]
    names = [phase for plan in plans.values() for phase in plan.phase_ms]
    grids += [section.grid for view in views for section in view["timeline"]]
    names += [phase for grid in grids for bar in _bars(grid) for phase in bar.phase_ms]
    names = list(dict.fromkeys(names))
    script = "\n".join(map(_asset, _SCRIPTS))
    return environment.get_template("report.html").render(
        title=(sections[0] if sections else views[0]["summary"]).title,
        sections=sections,
        views=views,
        phases=names,
        style=Markup(_asset("report.css")),
        script=Markup(script),
        script_hash=base64.b64encode(hashlib.sha256(script.encode()).digest()).decode(),
        data=Markup(_data(list(plans.values()), names)),
    )


def framed(document: str, title: str) -> str:
    """Put a page in a sandboxed frame, so that its styles and ids stay out of a notebook."""
    frame = Markup(
        '<p>{0}</p><iframe sandbox="allow-scripts" title="{0}" srcdoc="{1}" '
        'style="width:100%;height:720px;border:0;resize:vertical"></iframe>'
    )
    return str(frame.format(printable(title), document))


def _asset(name: str) -> str:
    return (resources.files("shardwise.reports") / "page" / name).read_text(encoding="utf-8")


def _is(cls: type) -> Any:
    return lambda value: isinstance(value, cls)


def _grid_phases(grid: Grid) -> list[str]:
    """Return the phases for a grid's legend. There are none if each bar is of one phase."""
    return list(
        max((bar.phase_ms for bar in _bars(grid) if len(bar.phase_ms) > 1), key=len, default=())
    )


def _bars(grid: Grid) -> list[Bar]:
    return [cell for row in grid.rows for cell in row if isinstance(cell, Bar)]


def _view(label: str, plan: Plan) -> dict[str, Any]:
    """Return the parts of a plan's view that need no script."""
    peak = figures.fullest(plan)
    gap = "not known" if plan.gap is None else f"≤ {plan.gap:.2%}"
    alone = "" if figures.counts_dense_time(plan) else " (dense time left out)"
    return {
        "label": label,
        "tiles": [
            (f"Step, estimated{alone}", f"{figure(plan.step_ms)} ms"),
            (f"Samples a second, estimated{alone}", rough(plan.samples_per_s)),
            ("Gap to optimal", "none, proven" if plan.optimal else gap),
            ("Peak memory, estimated", format_bytes(peak.memory_bytes)),
            ("Imbalance, estimated", f"{figures.imbalance(plan):.2f}"),
        ],
        "summary": summary(plan),
        "timeline": timeline(plan),
        "phases": phases(plan),
        "memory": memory(plan),
        "notes": plan.notes,
    }


def _data(plans: Sequence[Plan], phase_names: list[str]) -> str:
    """Return what the script draws, as JSON that cannot close its element."""
    models: dict[tuple[Any, ...], int] = {}
    entries = []
    for plan in plans:
        tables = tuple(
            (printable(t.name), t.rows, t.dim, round(t.ids_per_sample, 2), figures.weight_bytes(t))
            for t in plan.model.tables
        )
        entries.append({"model": models.setdefault(tables, len(models)), **_plan_data(plan)})
    data = {"phases": phase_names, "models": list(models), "plans": entries}
    return json.dumps(data, separators=(",", ":")).replace("<", "\\u003c")


def _plan_data(plan: Plan) -> dict[str, Any]:
    """Describe each table by its layout's number and the first rank of each column shard."""
    layouts: dict[Layout, int] = {}
    tables = [
        (
            layouts.setdefault(placement.layout, len(layouts)),
            placement.ranks[:: placement.sharding.span(plan.cluster)],
            rank_ranges(placement.ranks),
        )
        for placement in plan.tables
    ]
    items = dict.fromkeys(item for load in plan.ranks for item in load.memory_items)
    return {
        "tables": tables,
        "layouts": [
            {
                "text": wording.describe_layout(layout),
                "sharding": layout.sharding,
                "offloads": layout.kernel.offloads,
                "widths": layout.widths,
                "span": layout.sharding.span(plan.cluster),
                "splitsRows": layout.sharding.splits_rows,
            }
            for layout in layouts
        ],
        "capacity": [load.capacity_bytes for load in plan.ranks],
        "time": {
            phase: [float(f"{load.phase_ms[phase]:.4g}") for load in plan.ranks]
            for phase in plan.ranks[0].phase_ms
        },
        "memory": {
            printable(item): [load.memory_items.get(item, 0) for load in plan.ranks]
            for item in items
        },
    }
