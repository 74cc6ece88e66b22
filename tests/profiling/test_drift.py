"""`shardwise profile` with a plan."""

import numpy as np
import pandas as pd

import shardwise as sw
from shardwise.cli.main import run


def test_it_says_what_changed_since_the_plan(tmp_path, capsys):
    names = ("same", "longer", "hotter")
    tables = [sw.Table(name=name, rows=5000, dim=64, pooling_factor=1) for name in names]
    model = sw.Model(tables=tables, batch_size=512, optimizer="sgd")
    plan, samples, out = (str(tmp_path / name) for name in ("p.json", "s.csv", "m.yaml"))
    sw.plan(model, sw.Cluster.of("h100", 2)).save(plan)
    ids = np.random.default_rng(0).integers(5000, size=(4000, 4))
    longer = ["|".join(map(str, bag)) for bag in ids[:, 1:]]
    frame = pd.DataFrame({"same": ids[:, 0], "longer": longer, "hotter": ids[:, 0] % 7})
    frame.to_csv(samples, index=False)

    assert run(["profile", plan, samples, "-o", out]) == 0
    text = " ".join(capsys.readouterr().out.split())
    assert "changed in 2 of 3 tables" in text
    assert "longer pooling factor 1.00 -> 3.00" in text
    assert "hotter skew 1.00 -> 1.00 926 -> 7" in text
    assert "A replan" in text
    assert sw.load_model(out).by_name["longer"].pooling_factor == 3
    assert run(["profile", plan, samples, "--batch-size", "4"]) == 2
