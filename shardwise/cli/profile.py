"""`shardwise profile`."""

import re
from collections import defaultdict
from typing import Any

import click

from shardwise import api
from shardwise.cli.options import COUNT, load_plan, model_from, model_options
from shardwise.cli.output import is_plan_file, refuse_inputs
from shardwise.cli.progress import progress
from shardwise.common.errors import InputError, NoPlanError
from shardwise.core.model import Model
from shardwise.core.plan import Plan
from shardwise.estimators.skew import curve_of
from shardwise.formats.documents import to_yaml
from shardwise.formats.model_file import check_model_output, file_data
from shardwise.profiling.measure import profile
from shardwise.reports.document import Grid, Section
from shardwise.reports.drift import Drift
from shardwise.reports.terminal import print_sections
from shardwise.reports.text import counted, printable

#: The summary lists this many tables.
LISTED_TABLES = 20


@click.command()
@model_options
@click.argument("samples", nargs=-1, required=True)
@click.option(
    "--feature",
    "pairs",
    metavar="FEATURE=TABLE",
    multiple=True,
    help="A column that feeds a table of another name. May be repeated.",
)
@click.option("--raw-ids", is_flag=True, help="The ids are keys: hash them onto the rows.")
@click.option(
    "--separator",
    "separators",
    metavar="[COLUMN=]TEXT",
    multiple=True,
    help="What stands between a cell's ids, such as '\\x03', or none. May be repeated.",
)
@click.option("--columns", metavar="LIST", help="The names of all columns, if there is no header.")
@click.option("--delimiter", metavar="TEXT", help="What stands between cells, such as '\\t'.")
@click.option("--max-samples", type=COUNT, metavar="N", help="Stop after about N.")
@click.option(
    "-o",
    "--output",
    metavar="FILE",
    help="Write the model to a .yaml, .json or .csv file.  [default: print it as YAML]",
)
def command(
    samples: tuple[str, ...],
    pairs: tuple[str, ...],
    raw_ids: bool,
    separators: tuple[str, ...],
    columns: str | None,
    delimiter: str | None,
    max_samples: int | None,
    output: str | None,
    **options: Any,
) -> None:
    """Measure pooling factors and skew from sample batches, and write the model with them.

    SAMPLES are Parquet, text or NumPy files, or folders of them, with a row for each sample and a
    column for each feature. A cell holds an id or a list of ids, written like 3|17|4 in CSV.
    Criteo's and MovieLens' files are read as they are.

    MODEL may be a plan. The command then says what has changed since the plan was made, and what a
    replan would gain and move.
    """
    features = defaultdict(list)
    for pair in pairs:
        feature, _, table = pair.partition("=")
        if not (feature and table):
            raise InputError(f"--feature: {pair!r} is not a pair. Write it like clicks=item_id.")
        features[feature].append(table)
    by_column = defaultdict(list)
    for text in separators:
        named = re.fullmatch(r"([\w .-]+)=(.+)", text, re.DOTALL)
        by_column[named[1] if named else ""].append(_unescaped(named[2] if named else text))
    if output:
        check_model_output(output)
        refuse_inputs([output])
    plan = _plan_from(options)
    given = plan.model if plan else model_from(options)
    with progress("Profiling") as tell:
        model = profile(
            given,
            samples,
            features=features,
            raw_ids=raw_ids,
            separator=by_column,
            columns=columns,
            delimiter=delimiter and _unescaped(delimiter),
            max_samples=max_samples,
            progress=tell,
        )
    if not (output or plan):
        click.echo(to_yaml(file_data(model)), nl=False)
        return
    if output:
        model.save(output)
    print_sections([_summary(model, given), *(_drift(plan, model).sections() if plan else ())])
    if output:
        click.echo(f"Wrote {printable(output)}", err=True)


def _plan_from(options: dict[str, Any]) -> Plan | None:
    """Return the plan that MODEL names, or None if it names a model."""
    if not is_plan_file(options["model"]):
        return None
    if flags := [name for name, value in options.items() if name != "model" and value is not None]:
        raise InputError(
            f"--{flags[0].replace('_', '-')} would change the plan's model. Leave it out, or name "
            "the model's file."
        )
    return load_plan(options["model"])


def _drift(plan: Plan, seen: Model) -> Drift:
    with progress("Replanning") as tell:
        try:
            replan = api.plan(
                seen, plan.cluster, previous=plan, cost_model=plan.cost_model, progress=tell
            )
        except NoPlanError as error:
            return Drift(plan, seen, None, str(error))
    return Drift(plan, seen, replan)


def _unescaped(text: str) -> str:
    r"""Turn the escapes `\t`, `\x03` and `\u0003`, which are easier to type, into characters."""
    escape = r"\\(t|x[0-9a-fA-F]{2}|u[0-9a-fA-F]{4}|[0-7]{3})"
    return re.sub(escape, lambda found: found[0].encode().decode("unicode_escape"), text)


def _summary(model: Model, given: Model) -> Section:
    """List the traffic of `model`. A table that no feature fed is still the one in `given`."""
    tables = sorted(model.tables, key=lambda table: -table.ids_per_sample)
    rows = []
    for table in tables[:LISTED_TABLES]:
        if table is given.by_name[table.name]:
            rows.append([table.name, f"{table.rows:,}", "-", "-", "-", "not measured"])
            continue
        ids = table.ids_per_sample * model.batch_size
        rows.append(
            [
                table.name,
                f"{table.rows:,}",
                "-" if table.pooling_factor is None else f"{table.pooling_factor:,.2f}",
                f"{ids:,.0f}",
                f"{curve_of(table).distinct(ids):,.0f}",
                ("skewed" if table.frequency or table.zipf else "uniform")
                + ", clustered" * bool(table.distinct),
            ]
        )
    rest = len(tables) - len(rows)
    return Section(
        f"Traffic of {model.name}, for a batch of {model.batch_size:,}",
        grid=Grid(["table", "rows", "ids per bag", "ids", "distinct rows", "skew"], "<>>>><", rows),
        sentences=[f"And {counted(rest, 'table')} with fewer ids."] if rest else [],
    )
