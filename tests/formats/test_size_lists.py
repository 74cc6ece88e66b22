import numpy as np
import pytest

import shardwise as sw
from shardwise.cli.main import run

ROWS = [1460, 583, 10131227]
SCRIPT = """#!/bin/bash
# --embedding_dim 8
SIZES=1460,583,10131227
torchrun dlrm_main.py \\
    --embedding_dim 16 --num_embeddings_per_feature $SIZES \\
    --batch_size 64 --test_batch_size 9 --multi_hot_sizes=3,1,20 --adagrad
"""


def shapes(model):
    return [(table.name, table.rows, table.dim) for table in model.tables]


@pytest.mark.parametrize(
    "source",
    [
        ROWS,
        np.array(ROWS),
        "1460-583-10131227",
        "1460\n583\n10131227",
        "[1460, 583, 10131227]",
        "--arch-embedding-size=1460-583-10131227 --arch-sparse-feature-size=4",
        "Namespace(embedding_dim=4, num_embeddings_per_feature='1460,583,10131227')",
    ],
)
def test_a_list_of_sizes_is_a_model(source, tmp_path):
    expected = [(f"t_cat_{index}", rows, 16) for index, rows in enumerate(ROWS)]
    assert shapes(sw.load_model(source, dim=16, batch_size=2)) == expected
    if isinstance(source, str):
        (tmp_path / "sizes").write_text(source + "\n")
        assert shapes(sw.load_model(tmp_path / "sizes", dim=16, batch_size=2)) == expected


def test_a_launch_script_gives_the_rest_too(tmp_path):
    (tmp_path / "run.sh").write_text(SCRIPT)
    model = sw.load_model(tmp_path / "run.sh")
    assert [(t.rows, t.dim, t.pooling_factor) for t in model.tables] == [
        (1460, 16, 3),
        (583, 16, 1),
        (10131227, 16, 20),
    ]
    assert (model.batch_size, model.optimizer) == (64, "adagrad")


def test_bags_whose_size_is_not_stated_are_said_to_be_assumed():
    command = "--arch-embedding-size=90-80 --arch-sparse-feature-size=4 "
    assert "pooling factor of 1 is assumed" in sw.load_model(command, batch_size=2).assumptions()[1]
    command += "--num-indices-per-lookup=20 --num-indices-per-lookup-fixed=true"
    assert [t.pooling_factor for t in sw.load_model(command, batch_size=2).tables] == [20, 20]


def test_a_table_of_numbers_is_not_taken_for_a_list(tmp_path):
    (tmp_path / "m.csv").write_text("1460,16\n583,16\n")
    with pytest.raises(sw.InputError, match="no header"):
        sw.load_model(tmp_path / "m.csv", dim=16, batch_size=2)


def test_a_long_list_on_the_command_line(tmp_path):
    sizes, out = ",".join(["40000000"] * 40), str(tmp_path / "p.json")
    flags = "--dim 16 --batch-size 8 --device h100 --strategy row_wise -o"
    assert run(["plan", sizes, *flags.split(), out]) == 0
    assert len(sw.Plan.load(out).tables) == 40


@pytest.mark.parametrize(
    ("source", "message"),
    [
        ("1460,583", "gives no width"),
        ("40,000,000", "thousands separators"),
        ("--num_embeddings_per_feature $SIZES", "not a list of whole numbers"),
        ("--num_embeddings_per_feature 5,6 --multi_hot_sizes 1", "2 table sizes and 1 multi-hot"),
    ],
)
def test_a_list_that_says_too_little_is_refused(source, message):
    with pytest.raises(sw.InputError, match=message):
        sw.load_model(source, batch_size=2)
