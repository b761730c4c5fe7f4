"""Draws a scoreboard: each folder's problems by their speed over eager, ours beside torch.compile's.

    python benchmarks/chart.py docs/scoreboard.csv docs/scoreboard.svg level1 level2

Needs matplotlib. A problem without a submission counts as eager's time.
"""

import argparse
import csv
from pathlib import Path
from statistics import geometric_mean

import matplotlib.pyplot as plt

SERIES = {"autotune": ("ms", "#0b62d6"), "torch.compile": ("compile_ms", "#d9730d")}
TICKS = (0.25, 0.5, 1, 2, 4, 8, 16, 32)


def speedups(rows: list[dict[str, str]], column: str) -> list[float]:
    return sorted(float(row["eager_ms"]) / float(row[column]) if row[column] else 1.0 for row in rows)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("scoreboard", type=Path)
    parser.add_argument("output", type=Path)
    parser.add_argument("folders", nargs="+")
    options = parser.parse_args()
    with options.scoreboard.open(encoding="utf-8-sig", newline="") as file:
        rows = list(csv.DictReader(file))

    plt.rcParams |= {"svg.fonttype": "none", "svg.hashsalt": "", "axes.spines.top": False, "axes.spines.right": False}
    figure, [panels] = plt.subplots(
        1, len(options.folders), figsize=(9, 3.4), sharey=True, squeeze=False, layout="constrained"
    )
    for panel, folder in zip(panels, options.folders, strict=True):
        own = [row for row in rows if Path(row["problem"]).parent.name == folder]
        for name, (column, colour) in SERIES.items():
            values = speedups(own, column)
            label = f"{name}: {geometric_mean(values):.2f}x"
            panel.plot(range(1, len(values) + 1), values, drawstyle="steps-mid", color=colour, label=label)
        panel.axhline(1, color="grey", linewidth=0.6)
        panel.set(title=folder, xlabel="Problems, each line in its own order", yscale="log")
        panel.set_yticks(TICKS, [f"{tick:g}x" for tick in TICKS])
        panel.minorticks_off()
        panel.legend(title="Geometric mean", frameon=False, loc="upper left", alignment="left")
    panels[0].set_ylabel("Speed over eager PyTorch")
    figure.savefig(options.output, metadata={"Date": None})


if __name__ == "__main__":
    main()
