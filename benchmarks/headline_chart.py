"""Draws the README's chart: each real model's speed over torch.compile.

    python benchmarks/headline_chart.py models.jsonl training.jsonl docs/headline.svg

The first two are what models.py and training.py print. Needs matplotlib.
"""

import argparse
import json
from collections.abc import Container
from pathlib import Path

import matplotlib.pyplot as plt
from chart import OURS, STYLE, THEIRS

STEPS = ("llama_train", "gpt2_train")


def over_compile(path: Path, column: str, names: Container[str] | None = None) -> dict[str, float]:
    rows = map(json.loads, path.read_text(encoding="utf-8-sig").splitlines())
    times = {row["workload"]: row[column] for row in rows if names is None or row.get("workload") in names}
    return {name: ms["compile"] / ms["ours"] for name, ms in times.items()}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    for name in ("models", "training", "output"):
        parser.add_argument(name, type=Path)
    options = parser.parse_args()
    groups = {
        "Inference, both in a CUDA graph": over_compile(options.models, "graph_ms"),
        "Training step": over_compile(options.training, "ms", STEPS),
    }

    plt.rcParams |= STYLE
    widths = list(map(len, groups.values()))
    figure, panels = plt.subplots(1, 2, figsize=(10, 2.3), sharey=True, width_ratios=widths, layout="constrained")
    for panel, (title, speeds) in zip(panels, groups.items(), strict=True):
        bars = panel.bar([name.replace("_", "\n") for name in speeds], speeds.values(), color=OURS, width=0.6)
        panel.bar_label(bars, fmt="{:.1f}x")
        panel.axhline(1, color=THEIRS)
        panel.set(title=title, ymargin=0.12)
    panels[0].set_ylabel("Over torch.compile")
    figure.savefig(options.output, metadata={"Date": None})


if __name__ == "__main__":
    main()
