"""Draws the serving chart: `python -m benchmarks.charts '{workload: {server: rate}}' FILE`."""

import json
import sys

import matplotlib.pyplot as plt

TITLES = {"mlp": "Three-layer MLP", "embed": "all-MiniLM-L6-v2, mixed lengths"}


def draw(results, path):
    plt.rcParams.update({"svg.fonttype": "none", "svg.hashsalt": "abreast"})
    figure, panels = plt.subplots(len(TITLES), figsize=(7, 3.8), layout="constrained")
    for panel, (workload, title) in zip(panels, TITLES.items(), strict=True):
        rates = results[workload]
        names = sorted(rates, key=rates.get)
        colours = ["#1f66c9" if name == "Abreast" else "#aab1ba" for name in names]
        bars = panel.barh(names, [rates[name] for name in names], color=colours)
        panel.bar_label(bars, fmt="{:,.0f}", padding=4)
        panel.set_title(f"{title}: requests/s at 64 connections", loc="left", fontsize=10)
        panel.set(xticks=[], xmargin=0.12, frame_on=False)
        panel.tick_params(length=0)
    figure.savefig(path, metadata={"Date": None, "Creator": None})


if __name__ == "__main__":
    draw(json.loads(sys.argv[1]), sys.argv[2])
