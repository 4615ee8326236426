"""Predicted against measured, for the manual."""

from collections.abc import Sequence
from pathlib import Path
from typing import Any

_PANELS = (
    ("step time (ms)", "step_time", "predicted_time", 1e3, 0.15),
    ("peak memory (MiB)", "peak_memory", "predicted_memory", 2**-20, 0.10),
)


def write_plot(runs: Sequence[dict[str, Any]], path: Path) -> None:
    from matplotlib.figure import Figure

    figure = Figure(figsize=(9, 4.2), layout="constrained")
    for axes, (title, measured, predicted, unit, target) in zip(figure.subplots(1, 2), _PANELS):
        top = 1.1 * unit * max(max(run[measured], run[predicted]) for run in runs)
        band = [0, top * (1 - target)], [0, top * (1 + target)]
        axes.fill_between([0, top], *band, color="0.92", label=f"within {target:.0%}")
        axes.plot([0, top], [0, top], color="0.5", linewidth=0.8)
        for name, marker in zip(dict.fromkeys(run["model"] for run in runs), "os^"):
            points = [(run[measured] * unit, run[predicted] * unit) for run in runs if run["model"] == name]
            axes.scatter([x for x, _ in points], [y for _, y in points], marker=marker, label=name, zorder=3)
        axes.set(title=title, xlabel="measured", ylabel="predicted", xlim=(0, top), ylim=(0, top))
        axes.legend(frameon=False, loc="upper left")
    figure.savefig(path, metadata={"Date": None})
