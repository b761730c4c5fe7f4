"""Draws the scoreboards: each level's problems by their speed over eager, ours beside torch.compile's.

    python benchmarks/chart.py docs/scoreboard.csv docs/level3.csv docs/scoreboard.svg

Needs matplotlib. A problem without a submission counts as eager's time.
"""

import argparse
import csv
from pathlib import Path
from statistics import geometric_mean

import matplotlib.pyplot as plt

OURS, THEIRS, BEST = "#0b62d6", "#d9730d", "#6b6b6b"
STYLE = {"svg.fonttype": "none", "svg.hashsalt": "", "axes.spines.top": False, "axes.spines.right": False}
TICKS = (0.25, 1, 4, 16, 64)

Series = dict[str, tuple[list[float], str]]  # by name: the speed-ups, and a colour


def read(path: Path) -> list[dict[str, str]]:
    with path.open(encoding="utf-8-sig", newline="") as file:
        return list(csv.DictReader(file))


def of_layers(rows: list[dict[str, str]], folder: str) -> Series:
    own = [row for row in rows if Path(row["problem"]).parent.name == folder]
    columns = {"autotune": ("speedup", OURS), "torch.compile": ("compile_speedup", THEIRS)}
    return {name: ([float(row[column]) for row in own], colour) for name, (column, colour) in columns.items()}


def of_networks(rows: list[dict[str, str]]) -> Series:
    def over_eager(*names: str) -> list[float]:
        times = ([float(row[f"{name}_ms"] or row["eager_ms"]) for name in names] for row in rows)
        return [float(row["eager_ms"]) / min(each) for row, each in zip(rows, times, strict=True)]

    return {
        "autotune, accuracy gate": (over_eager("accuracy"), OURS),
        "best, with CUDA graphs": (over_eager("eager", "eager_graph", "compile", "compile_graph"), BEST),
        "torch.compile": (over_eager("compile"), THEIRS),
    }


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    for name in ("scoreboard", "level3", "output"):
        parser.add_argument(name, type=Path)
    options = parser.parse_args()
    levels = {f"level {number}": of_layers(read(options.scoreboard), f"level{number}") for number in (1, 2)}
    levels["level 3"] = of_networks(read(options.level3))

    plt.rcParams |= STYLE
    figure, panels = plt.subplots(1, len(levels), figsize=(11, 3.6), sharey=True, layout="constrained")
    for panel, (title, series) in zip(panels, levels.items(), strict=True):
        for name, (values, colour) in series.items():
            label = f"{name}: {geometric_mean(values):.2f}x"
            panel.plot(range(1, len(values) + 1), sorted(values), drawstyle="steps-mid", color=colour, label=label)
        panel.axhline(1, color="grey", linewidth=0.6)
        panel.set(title=title, xlabel="Problems, each line in its own order", yscale="log")
        panel.set_yticks(TICKS, [f"{tick:g}x" for tick in TICKS])
        panel.minorticks_off()
        panel.legend(title="Geometric mean", frameon=False, loc="upper left", alignment="left")
    panels[0].set_ylabel("Speed over eager PyTorch")
    figure.savefig(options.output, metadata={"Date": None})


if __name__ == "__main__":
    main()
