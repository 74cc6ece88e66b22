import json
import subprocess
import sys

import pandas as pd
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import shardwise as sw
from shardwise.formats.model_file import example_names
from tests.formats.sample import MODEL, SAMPLES, TABLES

CLEAN = (
    sw.Table(name="user", rows=40_000_000, dim=128, pooling_factor=2.5),
    sw.Table(name="café", rows=39_060, dim=16, pooling_factor=1),
)
HEADER = "name,rows,dim,pooling_factor\n"
CSV = HEADER + "user,40000000,128,2.5\ncafé,39060,16,1\n"


@pytest.fixture
def load(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)

    def load(name, content, **fields):
        (tmp_path / name).write_bytes(content.encode() if isinstance(content, str) else content)
        return sw.load_model(name, **{"batch_size": 8, **fields})

    return load


@pytest.mark.parametrize("name", ["model-v1.yaml", "model-v1.json"])
def test_version_1_still_loads(name):
    assert sw.load_model(SAMPLES / name) == MODEL


def test_version_1_of_csv_still_loads():
    assert sw.load_model(SAMPLES / "model-v1.csv", batch_size=8).tables == TABLES


@pytest.mark.parametrize("suffix", ["yaml", "json", "csv"])
def test_a_saved_model_loads_the_same(tmp_path, suffix):
    MODEL.save(path := tmp_path / f"m.{suffix}")
    assert sw.load_model(path, batch_size=512).tables == TABLES
    assert suffix == "csv" or sw.load_model(path) == MODEL


AS_SAVED = {
    "bom and crlf": b"\xef\xbb\xbf" + CSV.replace("\n", "\r\n").encode(),
    "old mac line ends": CSV.replace("\n", "\r"),
    "utf-16 with tabs": CSV.replace(",", "\t").encode("utf-16"),
    "windows-1252": CSV.encode("cp1252"),
    "decimal commas": "name;rows;dim;pooling_factor\nuser;40.000.000;128;2,5\ncafé;39.060;16;1\n",
    "excel's separator line": "sep=;\n" + CSV.replace(",", ";"),
    "title and empty rows": "Tables by name, May,,\n,,,\n\n" + CSV.replace("\nc", "\n,,,\n\nc"),
    "comments": "# tables\n" + CSV + "# the end\n",
    "letter case and spaces": CSV.replace(HEADER, "NAME , Rows, Dim ,Pooling Factor\n"),
    "torchrec's names": CSV.replace("rows,dim", "num_embeddings,embedding_dim"),
    "exponents": HEADER + "user,4e7,128.0,25E-1\ncafé,3.906E+04,16,1\n",
    "thousands": HEADER + 'user,"40,000,000",128,2.5\ncafé,"39,060",16,1\n',
    "spaced thousands": HEADER + "user,40\u00a0000\u00a0000,128,2.5\ncafé,39_060,16,1\n",
    "an index and spare columns": f",{HEADER}0,user,40000000,128,2.5,,\n1,café,39060,16,1\n",
    "multiples": HEADER + "user,40M,128,2.5\ncafé,39.06k,16,1\n",
    "decimal multiples": "name;rows;dim;pooling_factor\nuser;0,04 B;128;2,5\ncafé;39,06K;16;1\n",
    "two files joined": CSV.replace("\nc", f"\n{HEADER}c"),
}


@pytest.mark.parametrize("content", AS_SAVED.values(), ids=AS_SAVED)
def test_csv_as_people_save_it(load, content):
    assert load("m.csv", content).tables == CLEAN


def test_a_column_of_remarks_and_a_row_of_totals_are_passed_over_with_warnings(load):
    text = CSV.replace("factor", "factor,Remarks").replace("2.5", "2.5,big") + "Total,40039060\n"
    with pytest.warns(UserWarning) as caught:
        assert load("m.csv", text).tables == CLEAN
    assert ["'Remarks'" in str(caught[0].message), "line 4" in str(caught[1].message)] == [True] * 2
    assert "total" in load("m.csv", CSV + "total,100,8,1\n").by_name


@pytest.mark.parametrize(
    "rows",
    [
        "TOTAL,40.0M,,\nAverage,20019530,72,1.75\nMax,40000000,128,2.5\nCount,2,2,2\n",
        ",40039060,144,\n",
        "Total (2 tables),40039060,144,3.5\nMean,#DIV/0!,,\n",
        "Gesamtergebnis,40039060,144,3.5\n",
        "Both together,40039060,,\n",
    ],
)
def test_summary_rows_are_no_tables(load, rows):
    with pytest.warns(sw.ShardwiseWarning, match="sums up the others"):
        assert load("m.csv", CSV + rows).tables == CLEAN
        assert sw.load_model(pd.read_csv("m.csv"), batch_size=8).tables == CLEAN


def test_tables_that_only_sound_like_summaries_are_kept(load):
    names = ["user", "Total Spend", "max", "count", "Max Price", "sum", "'Total"]
    model = load("m.csv", HEADER + "".join(f"{name},1000,8,1\n" for name in names))
    assert list(model.by_name) == [*names[:-1], "Total"]


@pytest.mark.parametrize(
    "column", ["feature:id", "type:sparse", "type:fp16", "model:ranker", "table_id:7", "rank:1"]
)
def test_a_users_own_column_is_not_taken_for_a_misspelling(load, column):
    name, cell = column.split(":")
    text = CSV.replace("\n", f",{cell}\n").replace(cell, name, 1)
    with pytest.warns(sw.ShardwiseWarning, match=f"are ignored: '{name}'"):
        assert load("m.csv", text).tables == CLEAN


def test_values_with_their_units(load):
    text = (
        YAML + "    cache_fraction: 25 %\ndense_ms: 0.1s\ndense_flops: 2.5G\ndense_overlap: 15%\n"
    )
    model = load("m.yaml", text, dense_parameters="40M", batch_size="8Ki")
    assert (model.dense_ms, model.dense_flops, model.dense_overlap) == (100, 2.5e9, 0.15)
    assert (model.dense_parameters, model.batch_size) == (40_000_000, 8192)
    assert model.tables[1].constraint.cache_fraction == 0.25
    for fields in ({"dense_ms": "6%"}, {"dense_overlap": "6ms"}, {"dense_parameters": "40GB"}):
        with pytest.raises(sw.InputError, match="has a unit that is not known"):
            load("m.yaml", YAML, **fields)


def test_other_numbers_settle_an_ambiguous_one(load):
    header = "name;rows;dim;pooling_factor\n"
    comma = load("m.csv", header + "a;10.000;8;1,500\nb;5;8;2,5\n").tables[0]
    point = load("m.csv", header + "a;10,000;8;1,500\nb;5;8;2.5\n").tables[0]
    assert (comma.rows, comma.pooling_factor) == (10_000, 1.5)
    assert (point.rows, point.pooling_factor) == (10_000, 1500)


YAML = "tables:\n  - {name: a, rows: 10, dim: 8}\n  - name: b\n    rows: 10\n    dim: 8\n"
JSON = '{"tables": [\n{"name": "a", "rows": 10, "dim": 8},\n{"name": "b",\n"rows": 20, "dim": 8}]}'
BOMB = "a0: &a0 [x, x]\n" + "".join(
    f"a{i + 1}: &a{i + 1} [{', '.join([f'*a{i}'] * 10)}]\n" for i in range(9)
)
REFUSED = [
    ("m.csv", HEADER + "a,1,8,1\nb,-5,8,1\n", "m.csv, line 3, rows: -5 is too small"),
    ("m.csv", HEADER + "a,1,8,NaN\n", "line 2, pooling_factor: 'NaN' is not a number"),
    ("m.csv", HEADER + "a,1.5,8,1\n", "line 2, rows: 1.5 is not a whole number"),
    ("m.csv", HEADER + "a,1e20,8,1\n", "line 2, rows: .* too large"),
    ("m.csv", HEADER + "a,,8,1\n", "line 2, rows: a value is required"),
    ("m.csv", HEADER + "a,1,8,1\n\na,1,8,1\n", "line 4, name: 'a' is also .* line 2"),
    ("m.csv", HEADER + "a,40,000,000,8,1\n", "line 2: .* has no name. .* put quotes"),
    ("m.csv", "name,rows,dim,pooling_factor,num_features\na,39,060,16,1\n", "line 2, dim: '060'"),
    ("m.csv", HEADER + '"a,1,8,1\nb,1,8,1\n', "line 2"),
    ("m.csv", "name;rows;dim\na;10.000;8\n", "line 2, rows: '10.000' may mean 10000 or 10"),
    ("m.csv", HEADER + 'a,5,8,"1,500"\n', "'1,500' may mean 1500 or 1.5"),
    ("m.csv", "x\nname,rows,dim,poling_factor\n", "line 2, poling_factor: .* 'pooling_factor'"),
    ("m.csv", "name,rows,dim,num_embeddings\n", "'rows' already gives rows"),
    ("m.csv", "name,rows\na,1\n", "line 1: there is no column for dim"),
    ("m.csv", "name,num_embeddings,dim\na,0,8\n", "line 2, num_embeddings: 0 is too small"),
    ("m.csv", "name,rows,dim,sharding\na,1,8,rowise\n", "line 2, sharding: .* mean 'row_wise'"),
    ("m.csv", "name,rows,dim,ranks\na,1,8,0-999999999\n", "line 2, ranks: .* too long"),
    ("m.csv", "name,rows,dmi\n", "no column for dim. Did you mean 'dim' by 'dmi'"),
    ("m.csv", "a,1,8\n", "no header"),
    ("m.csv", HEADER, "lists no tables"),
    ("m.csv", "\n", "is empty"),
    ("m.csv", b"PK\x03\x04\x00\x00", "not a text file"),
    ("m.yaml", YAML + "    dtype: fp61\n", "m.yaml, line 6, dtype: 'fp61' is not known"),
    ("m.yaml", YAML + "    pooling_facter: 2\n", "line 6, pooling_facter: .* 'pooling_factor'"),
    ("m.yaml", YAML + "    dim: 4\n", "line 6, dim: this key is given twice"),
    ("m.yaml", YAML + "    zipf: .nan\n", "line 6, zipf"),
    ("m.yaml", YAML + "    pooling_factor: 1,500\n", "line 6, pooling_factor: '1,500' may mean"),
    ("m.yaml", YAML + "    ranks: [0, -1]\n", "line 6, ranks: -1 is too small"),
    ("m.yaml", YAML + "    frequency: [[5, 0.5], [2, 0.9]]\n", "line 6, frequency: .* order"),
    ("m.yaml", YAML + "    frequency: [[11, 1]]\n", "line 6, frequency: .* 10 rows"),
    ("m.yaml", YAML + "    zipf: 1\n    frequency: [[5, 0.5]]\n", "Keep one of the two"),
    ("m.yaml", YAML + "    row_load: [0.5, 0.2]\n", "line 6, row_load: .* add up to 0.7"),
    ("m.yaml", YAML + "    count: 1e9\n", "line 6, count: .* too large"),
    ("m.yaml", YAML + "    count: 50000\n", "line 3: .* limit of 50,000"),
    ("m.yaml", YAML + "    dtype: int8\n", "'b' is int8, which cannot train"),
    ("m.yaml", YAML + "optimiser: sgd\n", "line 6, optimiser: .* 'optimizer'"),
    ("m.yaml", YAML + "Pipeline Depth: 0\n", "line 6, pipeline_depth: 0 is too small"),
    ("m.yaml", YAML + "sharding: diagonal\n", "line 6, sharding: .* Choose from: table_wise"),
    ("m.yaml", YAML + "defaults:\n  zipf: -1\n", "line 7, zipf: -1 is too small"),
    ("m.yaml", YAML + "format_version: 4\n", "line 6, format_version: .* Upgrade"),
    ("m.yaml", YAML.replace("tables", "tabels"), "line 1, tabels: .* 'tables'"),
    ("m.yaml", YAML.replace("    dim: 8\n", ""), "line 3, dim: a value is required"),
    ("m.yaml", YAML + "\tx: [", "line 6: this is not valid YAML"),
    ("m.yaml", "[" * 100_000, "nested more than 20"),
    ("m.yaml", "- {name: a, rows: 39,060, dim: 8}", "line 1: .* comma before 060"),
    (
        "m.yaml",
        "- {name: a, rows: 1, dim: 8, sharding: row_wise, table_wise}",
        "table_wise: this key",
    ),
    ("m.yaml", BOMB, "aliases written out"),
    ("m.yaml", "tables: &a [*a]", "refers to itself"),
    ("m.yaml", "just words", "not a model file"),
    ("m.json", JSON.replace("20", "true"), "m.json, line 4, rows: True is not a number"),
    ("m.json", JSON.replace("20", "NaN"), "line 4, rows: nan is not a finite number"),
    ("m.json", JSON.replace("20", "9" * 5000), "thousands of digits"),
    ("m.json", JSON.replace("20", '20, "rows": 1'), "line 4, rows: this key is given twice"),
    ("m.json", JSON.replace("8}]", "8},]"), "line 4: this is not valid JSON"),
    ("m.json", JSON.replace('"b"', '"b\\u001b"'), "line 3, name: .* control character"),
    ("m.json", "[" * 100_000, "nested more than 20"),
    ("m.json", "[" * 30 + "]" * 30, "nested more than 20"),
]


@pytest.mark.parametrize(("name", "content", "message"), REFUSED, ids=[m for *_, m in REFUSED])
def test_a_bad_file_is_refused_with_its_line_and_field(load, name, content, message):
    with pytest.raises(sw.InputError, match=message):
        load(name, content)


def test_an_oversized_file_is_refused(tmp_path):
    with (tmp_path / "m.csv").open("wb") as file:
        file.truncate(2**30)
    with pytest.raises(sw.InputError, match="larger than 64"):
        sw.load_model(tmp_path / "m.csv", batch_size=8)


def test_a_csv_needs_a_batch_size(load):
    with pytest.raises(sw.InputError, match="--batch-size"):
        load("m.csv", CSV, batch_size=None)


@pytest.mark.parametrize(
    ("source", "message"),
    [("mlperf-drlm", "mean 'mlperf-dlrm'"), ("gone.csv", "No such file"), (3, "from_module")],
)
def test_a_source_that_is_no_model(source, message):
    with pytest.raises(sw.InputError, match=message):
        sw.load_model(source)


def test_yaml_names_stay_text(load):
    names = ["no", "007", "1e3", "null", "2024-01-02", "1_000", "0x1F", "1:30"]
    text = "".join(f"- name: {name}\n  rows: 4e7\n  dim: 8\n" for name in names)
    assert list(load("m.yaml", text).by_name) == names


def test_tables_by_name_with_anchors_and_torchrecs_keys(load):
    text = (
        "tables:\n"
        "  a: &big {num_embeddings: 100, embedding_dim: 8, data_type: DataType.FP16}\n"
        "  b: {<<: *big, embedding_dim: 4, feature_names: [x, y], pooling: MEAN}\n"
    )
    assert load("m.yaml", text).tables == (
        sw.Table(name="a", rows=100, dim=8, dtype="fp16"),
        sw.Table(name="b", rows=100, dim=4, dtype="fp16", num_features=2, pooling="mean"),
    )


def test_arguments_replace_what_the_file_says():
    model = sw.load_model(SAMPLES / "model-v1.yaml", batch_size=7, dtype="bf16", min_width=32)
    assert (model.batch_size, model.constraint.min_width) == (7, 32)
    assert {table.dtype for table in model.tables} == {"bf16"}


def test_a_dataframe():
    frame = pd.DataFrame(
        {
            "Name": ["user", "café", None],
            "num_embeddings": [4e7, 39060, None],
            "dim": pd.array([128, 16, None], dtype="Int64"),
            "pooling_factor": [2.5, 1, None],
            "sharding": [None, "", None],
        }
    )
    assert sw.load_model(frame, batch_size=8).tables == CLEAN
    assert sw.load_model(frame[:2].set_index("Name"), batch_size=8).tables == CLEAN
    with pytest.raises(sw.InputError, match="the DataFrame, row 0, dim: -128 is too small"):
        sw.load_model(frame.assign(dim=-frame["dim"]), batch_size=8)


JUNK = st.recursive(
    st.none() | st.booleans() | st.integers() | st.floats() | st.text(max_size=4),
    lambda inner: st.lists(inner, max_size=3) | st.dictionaries(st.text(max_size=2), inner),
    max_leaves=5,
)


@settings(max_examples=250, derandomize=True, deadline=None, database=None)
@given(st.sampled_from([*sw.Table.known_keys(), *sw.Model.known_keys(), "defaults"]), JUNK)
def test_no_value_gives_another_error_than_an_input_error(tmp_path_factory, key, value):
    table = {"name": "a", "rows": 10, "dim": 8}
    path = tmp_path_factory.getbasetemp() / "junk.json"
    for data in ({"tables": [{**table, key: value}]}, {"tables": [table], key: value}):
        path.write_text(json.dumps({"batch_size": 1, **data}))
        try:
            assert sw.load_model(path).tables
        except sw.InputError as error:
            assert "junk.json" in str(error)


#: Published: each example's tables, and their size in GiB at four bytes a value.
EXAMPLES = {
    "criteo-kaggle": (26, 2),
    "deeprecsys-rm1": (8, 4),
    "dlrmv3-hstu": (3, 1926),
    "hugectr-t180": (177, 247),
    "hugectr-t510": (510, 427),
    "hugectr-t7": (7, 1662),
    "mlperf-dlrm": (26, 97),
    "mlperf-dlrm-v1": (26, 90),
    "nvidia-colossal": (2002, 22327),
    "nvidia-large": (612, 774),
    "nvidia-medium": (311, 206),
    "nvidia-small": (107, 26),
    "nvidia-tiny": (55, 4),
    "tzrec-taobao": (16, 0),
}


@pytest.mark.parametrize("name", example_names())
def test_an_example_has_its_published_size_and_assumes_nothing(name):
    model = sw.load_model(name)
    size_gib = round(sum(table.rows * table.dim for table in model.tables) * 4 / 2**30)
    assert (len(model.tables), size_gib) == EXAMPLES[name]
    assert model.assumptions() == []


def test_loading_imports_neither_torch_nor_pandas():
    code = (
        "import sys, shardwise as sw; sw.load_model('mlperf-dlrm'); sw.Cluster.of('h100', 8); "
        "sys.exit(bool({'torch', 'pandas'} & set(sys.modules)))"
    )
    subprocess.run([sys.executable, "-c", code], check=True, timeout=60)


def test_a_constraint_argument_replaces_the_files_rule(tmp_path):
    sw.Model(tables=CLEAN, batch_size=8, sharding="row_wise", min_width=8).save(tmp_path / "m.yaml")
    model = sw.load_model(tmp_path / "m.yaml", constraint=sw.Constraint(sharding="table_wise"))
    assert model.constraint == sw.Constraint(sharding="table_wise", min_width=8)


def test_a_dataframes_groups_may_be_numbers():
    frame = pd.DataFrame({"name": ["a", "b"], "rows": 9, "dim": 8, "group": [7, None]})
    tables = sw.load_model(frame, batch_size=8).tables
    assert [table.constraint.group for table in tables] == ["7", None]
