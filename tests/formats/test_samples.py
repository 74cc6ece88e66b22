"""The sample files that people have, each with the traffic that is known to be in it."""

import gzip
import json
import warnings

import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.parquet as pq
import pytest

import shardwise as sw
from shardwise.cli.main import run

pytestmark = pytest.mark.filterwarnings("ignore::shardwise.common.errors.ShardwiseWarning")


@pytest.fixture(autouse=True)
def _scratch_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def model_of(*names, **fields):
    tables = [sw.Table(name=name, rows=2000, dim=8, **fields) for name in names]
    return sw.Model(tables=tables, batch_size=1)


def factors(model):
    return [table.pooling_factor for table in model.tables]


def from_cells(cells, **options):
    pd.DataFrame({"label": 1, "a": cells}).to_csv("s.csv", index=False)
    return sw.profile(model_of("a"), "s.csv", **options).tables[0].pooling_factor


@pytest.mark.parametrize(
    ("cells", "options"),
    [
        (["1\x032\x033", "4"], {}),
        (["1\x032;3", "4"], {"raw_ids": True}),
        (["1 2 3", "4 5 6", "NULL"], {}),
        (["1,200", "3,4"], {}),
        (["1,200", "3,400"], {"separator": ","}),
        (["1:0.5\x032:1\x033:2", "4:1.5"], {}),
        (["1^2^3", "4"], {"separator": "^"}),
        (["1^2#3", "4"], {"separator": {"A": ["^", "#"]}}),
        ([np.arange(4).__str__().replace(" 2", "\n 2"), "[]"], {}),
        (["New York|Paris|Rome", "Oslo"], {"raw_ids": True}),
        (["a|b\x03c\x03d", "e"], {"raw_ids": True}),
        (["['a b', 'c,d', \"it's\"]", "['e']"], {"raw_ids": True}),
        (["['a' 'b' 'c']", "['e']"], {"raw_ids": True}),
    ],
)
def test_what_is_unambiguous_or_named_is_split(cells, options):
    assert from_cells(cells, **options) == 2


@pytest.mark.parametrize("cell", ["New York", "a,b", "1:2:3", "1^2", "12_34", "1,200", "a;b\x03c"])
def test_what_may_be_one_id_or_several_is_refused(cell):
    for raw_ids in (False, True):
        with pytest.raises(sw.InputError, match=r"s.csv, lines 2-3, a: .*--separator"):
            from_cells([cell, "7"], raw_ids=raw_ids)
    assert from_cells([cell, "7"], raw_ids=True, separator="none") == 1


def test_what_is_assumed_is_said():
    for cell, said in [("a|b", "Bars are taken"), ("a/b/c/d", "part of its keys")]:
        with pytest.warns(sw.ShardwiseWarning, match=said):
            from_cells([cell], raw_ids=True)
    with warnings.catch_warnings(action="error"):
        assert from_cells(["ab-12", "cd"], raw_ids=True) == 1


PARQUET = {
    "text": pa.array(["1\x032\x033", "", None, "4\x035\x036\x037\x038"]),
    "sequence text": pa.array(["1\x032;3", "", None, "4;5;6;7;8"]),
    "weighted text": pa.array(["1:1\x032:1\x033:2", "", None, "4:1\x035:1\x036:1\x037:1\x038:1"]),
    "bytes": pa.array([b"1\x032\x033", b"", None, b"4\x035\x036\x037\x038"]),
    "dictionary": pa.array(["1|2|3", "", None, "4|5|6|7|8"]).dictionary_encode(),
    "lists": pa.array([[1, 2, None, 3], [], None, [4, 5, 6, 7, 8]]),
    "lists of text": pa.array([["1:1", "2:1", "3:1"], [], None, [f"{i}:1" for i in range(4, 9)]]),
    "lists of lists": pa.array([[[1, 2], [3]], [[]], None, [[4], None, [5, 6, 7, 8]]]),
    "maps": pa.array(
        [[(1, 0.5), (2, 1.0), (3, 1.0)], [], None, [(i, 1.0) for i in range(4, 9)]],
        pa.map_(pa.int64(), pa.float32()),
    ),
}


@pytest.mark.parametrize("cells", PARQUET.values(), ids=PARQUET)
def test_parquet_as_torcheasyrec_writes_it(cells, tmp_path):
    (tmp_path / "data").mkdir()
    pq.write_table(pa.table({"a": cells}), "data/part-0.parquet", row_group_size=3)
    (tmp_path / "data" / "_SUCCESS").touch()
    model = model_of("a_emb", weighted=True)
    expected = sw.profile(model, pd.DataFrame({"a": [[1, 2, 3], [], [], [4, 5, 6, 7, 8]]}))
    assert factors(expected) == [2]
    assert sw.profile(model, "data") == expected


@pytest.mark.parametrize("label", ["1\t", ""])
def test_raw_and_preprocessed_criteo_give_the_same_model(label, tmp_path):
    keys = np.random.default_rng(0).choice([0, 0x68FD1E64, 0x12345678, 0xFFFFFFFF], (300, 26))
    lines = (
        label + "3\t\t-1\t" + "\t" * 10 + "\t".join(f"{k:08x}" if k else "" for k in row)
        for row in keys
    )
    (tmp_path / "day_0.gz").write_bytes(gzip.compress("\n".join(lines).encode()))
    (tmp_path / "npy").mkdir()
    for day in range(2):
        np.save(f"npy/day_{day}_sparse.npy", keys[150 * day : 150 * (day + 1)])
        np.save(f"npy/day_{day}_dense.npy", np.ones((150, 13), np.float32))
    np.save("by_column.npy", np.asfortranarray(keys))
    np.savez_compressed("dlrm.npz", X_cat=keys.astype(float), y=keys[:, 0])

    model = sw.load_model("criteo-kaggle", batch_size=1)
    rows = pd.DataFrame({t.name: keys[:, i] % t.rows for i, t in enumerate(model.tables)})
    expected = sw.profile(model, rows)
    for source in ("day_0.gz", "npy", "by_column.npy", "dlrm.npz"):
        with pytest.warns(sw.ShardwiseWarning, match="Criteo"):
            assert sw.profile(model, source) == expected


def test_mlperfs_multi_hot_archive():
    np.savez("day_0.npz", **{str(i): np.ones((5, i + 1), np.int32) for i in range(26)})
    assert factors(sw.profile(sw.load_model("mlperf-dlrm"), "day_0.npz")) == [*range(1, 27)]


@pytest.mark.parametrize(
    ("header", "mark"), [("", "::"), ("", "\t"), ("userId,movieId,rating,timestamp\n", ",")]
)
def test_movielens(header, mark, tmp_path):
    ratings = [(1, 1193, 5, 978300760), (1, 661, 3, 978302109), (2, 661, 3, 978301968)] * 9
    (tmp_path / "r").write_text(header + "".join(mark.join(map(str, r)) + "\n" for r in ratings))
    model = model_of("user", "t_item_id")
    frame = pd.DataFrame(ratings, columns=["user", "item_id", "rating", "time"])
    assert sw.profile(model, "r") == sw.profile(model, frame)


def test_the_options_on_the_command_line(tmp_path):
    model_of("a", "b").save("m.yaml")
    (tmp_path / "s").write_text("1\x02x y\x025~6~7\n0\x02z\x028\n")
    flags = ["--columns", "label,a,b", "--delimiter", r"\x02", "--raw-ids", "-o", "out.json"]
    assert run(["profile", "m.yaml", "s", *flags, "--separator", "none", "--separator", "b=~"]) == 0
    tables = json.loads((tmp_path / "out.json").read_text())["tables"]
    assert [table["pooling_factor"] for table in tables] == [1, 2]


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (b'a,b\n1,"2\n3,4\n5,6\n', "line 2: .* a quote is opened here"),
        (b'a,b\n1,2\n3,"4', "line 3: .* a quote is opened here"),
        (b'a,b\n1,"2\n3,4"\n5,6\n', "line 2: .* a quote is opened here"),
        (b"1,2\n3,4\n", "no header .* Name its 2 columns"),
        (b"a,A\n1,2\n", "more than one column is named"),
        (b"x;y\n1;2\n", "its columns are 'x', 'y'"),
        (b'{"x": [1]}\n', "holds JSON"),
        (b'a\n"[1 2 ... 8 9]"\n', "cut short with"),
        (gzip.compress(b"a\n" + b"1\n" * 99, mtime=0)[:-9], "damaged or cut short"),
        (b"PK\x03\x04 no archive", "damaged or cut short"),
        (b"\x93NUMPY\x01\x00\x01", "not a NumPy array"),
        (b"ORC" + bytes(range(256)) + bytes(99), "neither text, Parquet nor"),
        (b"", "no samples"),
    ],
)
def test_what_cannot_be_read_gets_its_cause_and_its_name(content, message, tmp_path):
    (tmp_path / "the-file").write_bytes(content)
    with pytest.raises(sw.InputError, match=message) as error:
        sw.profile(model_of("a"), "the-file")
    assert "the-file" in str(error.value)


def test_a_folder_of_unlike_files_is_refused(tmp_path):
    (tmp_path / "ratings.csv").write_text("userId,movieId\n1,2\n")
    (tmp_path / "movies.csv").write_text("movieId,title\n2,Up\n")
    with pytest.raises(sw.InputError, match="not parts of one data set"):
        sw.profile(model_of("user", "movie"), tmp_path)


@pytest.mark.parametrize(
    "rest", ['"new\nb,20,4,\nc,30,4,\n', '"new\nb,20,4,"old"\n', '"new\nb,20,4,5"\n', '"new']
)
def test_an_open_quote_in_a_model_is_refused(rest, tmp_path):
    (tmp_path / "m.csv").write_text("name,rows,dim,notes\na,10,4," + rest)
    with pytest.raises(sw.InputError, match=r"m.csv, line 2: .* quote"):
        sw.load_model("m.csv", batch_size=1)


def test_a_quoted_cell_may_hold_line_breaks(tmp_path):
    (tmp_path / "m.csv").write_text('name,rows,dim,notes\na,10,4,"one, two,\nand, or"\nb,20,4,\n')
    assert len(sw.load_model("m.csv", batch_size=1).tables) == 2


def test_arrays_as_numpy_saves_them_unnamed_or_compressed(tmp_path):
    ids = np.array([[1, 2], [1, 3], [1, 4], [5, 6]])
    model = sw.Model(tables=[sw.Table(name=n, rows=9, dim=4) for n in "ab"], batch_size=2)
    np.save(tmp_path / "s.npy", ids)
    (tmp_path / "s.npy.gz").write_bytes(gzip.compress((tmp_path / "s.npy").read_bytes()))
    np.savez(tmp_path / "one.npz", ids)
    np.savez(tmp_path / "two.npz", *ids.T)
    expected = sw.profile(model, pd.DataFrame(ids, columns=["\ufeffa", "b"]))
    for name in ("s.npy", "s.npy.gz", "one.npz", "two.npz"):
        assert sw.profile(model, tmp_path / name, columns=["a", "b"]) == expected
