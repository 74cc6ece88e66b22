"""The tutorial's program, on two CPU ranks, and the page that quotes it."""

import contextlib
import io
import re
from pathlib import Path
from unittest import mock

from examples import tutorial
from tests.ranks import on_ranks


def run_program(*arguments):
    """The launcher has made the process group, which the program makes itself under torchrun."""
    group = {"init_process_group": mock.DEFAULT, "destroy_process_group": mock.DEFAULT}
    with (
        mock.patch.multiple("torch.distributed", **group),
        mock.patch("torch.cuda.is_available", return_value=False),
        mock.patch("sys.argv", ["tutorial.py", *map(str, arguments)]),
        contextlib.redirect_stdout(io.StringIO()) as printed,
    ):
        tutorial.main()
    return printed.getvalue()


def test_it_learns_and_resumes_with_new_users(tmp_path):
    ratings, path = tutorial.made_up_ratings(40 * 512), tmp_path / "ratings.csv"
    arguments = tmp_path / "run", "--ratings", path
    ratings.head(30 * 512).to_csv(path, index=False)
    first, _ = on_ranks(run_program, 2, *arguments, "--trial", device_type="cpu")
    assert re.search(r"auto .* agree\n *torchrec .* reference", first)

    ratings.loc[30 * 512 :, "userId"] += 100
    ratings.to_csv(path, index=False)
    second, _ = on_ranks(run_program, 2, *arguments, device_type="cpu")
    assert "resumed after 15,360 ratings" in second
    early, late = (float(re.search(r"loss ([\d.]+)", text)[1]) for text in (first, second))
    assert late < early < 0.6


def test_the_page_quotes_the_program():
    page = (Path(tutorial.__file__).parents[1] / "docs" / "tutorial.md").read_text("utf-8")
    quoted = "".join(re.findall(r"```python\n(.*?)```", page, re.DOTALL)).splitlines()
    program = {line.strip() for line in Path(tutorial.__file__).read_text("utf-8").splitlines()}
    assert len(quoted) > 10
    assert [line for line in quoted if line.strip() not in program] == []
