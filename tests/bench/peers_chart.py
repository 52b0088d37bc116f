"""Draws Ferrule's speeds over vLLM's, with a panel for each model that peers.py has recorded.

python tests/bench/peers_chart.py RECORD.json CHART.svg
"""

import json
import math
import sys
from pathlib import Path

import matplotlib.pyplot as plt

LABELS = {"in-vllm": "Ferrule under vLLM", "ferrule": "Ferrule's engine"}


def draw_model(axes, name, speeds):
    work = list(speeds["vllm"])
    engines = [engine for engine in LABELS if engine in speeds]
    width = 0.8 / len(LABELS)
    for index, engine in enumerate(engines):
        places = [place + (index - (len(engines) - 1) / 2) * width for place in range(len(work))]
        ratios = [speeds[engine].get(each, math.nan) / speeds["vllm"][each] for each in work]
        colour = f"C{list(LABELS).index(engine)}"
        bars = axes.bar(places, ratios, width, label=LABELS[engine], color=colour)
        axes.bar_label(bars, fmt="%.2f")
    axes.axhline(1, color="black", linewidth=0.8)
    axes.set_xticks(range(len(work)), work)
    axes.set_title(name)
    axes.margins(y=0.15)


def main(record, chart):
    models = json.loads(Path(record).read_text())
    plt.rcParams.update({"svg.fonttype": "none", "svg.hashsalt": "", "font.size": 9})
    figure = plt.figure(figsize=(7, 0.6 + 1.7 * len(models)), layout="constrained")
    panels = figure.subplots(len(models), sharex=True, squeeze=False)[:, 0]
    for axes, (name, speeds) in zip(panels, models.items(), strict=True):
        draw_model(axes, name, speeds)
    figure.supylabel("Speed, over vLLM's", fontsize=9)
    bars = {each.get_label(): each for axes in panels for each in axes.containers}
    figure.legend(bars.values(), bars.keys(), loc="outside upper center", ncols=2, frameon=False)
    figure.savefig(chart, metadata=dict.fromkeys(["Date", "Creator"]))


if __name__ == "__main__":
    main(*sys.argv[1:])
