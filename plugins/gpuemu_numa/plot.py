"""Every run as a dot, beside each placement's mean and interval."""

from __future__ import annotations

import io
from collections.abc import Sequence

from gpuemu_core.sdk.basics import missing_extra
from gpuemu_numa.advice import Report
from gpuemu_numa.latencies import PER_MILLE
from gpuemu_numa.records import Run


def draw(report: Report, runs: Sequence[Run]) -> str:
    try:
        from matplotlib.figure import Figure
    except ImportError:
        raise missing_extra("matplotlib", "numa") from None

    figure = Figure(figsize=(12, 4), layout="constrained")
    for axes, key in zip(figure.subplots(1, len(PER_MILLE)), PER_MILLE, strict=True):
        for x, summary in enumerate(report.placements):
            own = [run.latencies.percentiles for run in runs if run.placement == summary.placement]
            dots = [percentiles[key].ms for percentiles in own if key in percentiles]
            # From left to right in the order of the rounds, so that drift shows.
            spread = [x - 0.3 + 0.35 * index / len(dots) for index in range(len(dots))]
            axes.plot(spread, dots, "o", color=f"C{x}", alpha=0.5, markersize=4)
            if mean := summary.latency_ms.get(key):
                arms = [[mean.value - mean.low], [mean.high - mean.value]]
                axes.errorbar([x + 0.18], [mean.value], arms, fmt="s", color=f"C{x}", capsize=4)
        if not any(key in run.latencies.percentiles for run in runs):
            axes.text(0.5, 0.5, "too few samples", ha="center", transform=axes.transAxes)
            axes.set_yticks([])
        axes.set_xticks(range(len(report.placements)), [each.placement for each in report.placements])
        axes.set(title=key, ylabel="latency (ms)", xlim=(-0.5, len(report.placements) - 0.5))
        axes.grid(axis="y", alpha=0.3)
    figure.supxlabel("Dots: single runs. Squares: geometric mean, with its 95% confidence interval.", size=10)
    image = io.StringIO()
    figure.savefig(image, format="svg", metadata={"Date": None})
    return image.getvalue()
