"""Draws docs/accuracy.png from the points that the two accuracy benchmarks saved.

python -m benchmarks.plot_accuracy
"""

import json
from pathlib import Path

import matplotlib.pyplot as plt
import numpy as np

HERE = Path(__file__).parent
PANELS = {
    "FBGEMM kernels, never fitted": HERE / "results" / "kernel_accuracy.json",
    "Steps of public models on 2 gloo ranks": HERE / "results" / "step_accuracy.json",
}
MARKERS = "ox^sDv+P"


def draw(axes, title, series):
    every = np.concatenate([np.ravel(points) for points in series.values()])
    ends = np.array([every.min() / 1.3, every.max() * 1.3])
    axes.fill_between(ends, ends * 0.75, ends * 1.25, color="0.9", label="within 25%")
    axes.plot(ends, ends, color="0.4", linewidth=0.8)
    for index, (label, (measured, estimated)) in enumerate(series.items()):
        marker = MARKERS[index % len(MARKERS)]
        axes.scatter(measured, estimated, s=16, alpha=0.75, marker=marker, label=label)
    axes.set(xscale="log", yscale="log", xlim=ends, ylim=ends, aspect="equal")
    axes.set(title=title, xlabel="measured, ms", ylabel="estimated, ms")
    for axis in (axes.xaxis, axes.yaxis):
        axis.set_major_formatter("{x:g}")
    axes.legend(fontsize=8, loc="upper left")


def main():
    figure, panels = plt.subplots(1, 2, figsize=(10, 5.3), layout="constrained")
    for axes, (title, path) in zip(panels, PANELS.items(), strict=True):
        draw(axes, title, json.loads(path.read_text()))
    figure.savefig(HERE.parent / "docs" / "accuracy.png", dpi=100)


if __name__ == "__main__":
    main()
