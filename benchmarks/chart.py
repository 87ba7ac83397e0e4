#!/usr/bin/env python3
"""Reruns the GPU's benchmarks, prints their tables in Markdown and draws the README's chart.

    chart.py [FILE.svg]

It needs mlx-lm, PyTorch and Matplotlib, and takes about two minutes. MLX's figures are those in
mlx_h100.json, so the comparison with it holds only on that card.
"""

import json
import pathlib
import subprocess
import sys
from typing import Any

import matplotlib.pyplot as plt

HERE = pathlib.Path(__file__).resolve().parent
MLX = json.loads((HERE / "mlx_h100.json").read_text())
COMPILED_ROWS = ["gelu_compiled", "norm_composed", "mlp_gradient"]
COLOURS = {"unipool": "#1565c0", "MLX": "#9e9e9e", "PyTorch": "#ef6c00"}


def run(*arguments: Any) -> str:
    command = [sys.executable, *map(str, arguments)]
    return subprocess.run(command, stdout=subprocess.PIPE, text=True, check=True).stdout


def model_rates(model: str) -> dict[str, float]:
    name = "llama_" + model.lower().replace(" ", "_").replace("-", "")
    figures = json.loads(run("-m", "unipool", HERE / "workloads.py", name))
    return {phase: figures[f"{phase}_tok_s"] for phase in ("prompt", "decode")}


def yardstick(library: str, *rows: str) -> dict[str, float]:
    return json.loads(run(HERE / "yardstick.py", library, "gpu", *rows))


def bars(axes: Any, title: str, labels: list[str], series: dict[str, list[float]], number: str) -> None:
    height = 0.8 / len(series)
    for place, (name, values) in enumerate(series.items()):
        centres = [row + (place + 0.5) * height - 0.4 for row in range(len(labels))]
        drawn = axes.barh(centres, values, height, label=name, color=COLOURS[name])
        axes.bar_label(
            drawn, [number.format(value) if value else "" for value in values], padding=2, fontsize=7
        )
    axes.set_yticks(range(len(labels)), labels)
    axes.set(xticks=[], title=title, ylim=(len(labels) - 0.5, -0.5))
    axes.spines[["top", "right", "bottom"]].set_visible(False)


def main(path: str = str(HERE.parent / "docs" / "h100.svg")) -> None:
    models = {model: model_rates(model) for model in MLX["models"]}
    for model, rates in models.items():
        cells = (f"{rates[phase]:,.0f} | {MLX['models'][model][phase]:,}" for phase in ("decode", "prompt"))
        print(f"| {model} | {' | '.join(cells)} |", flush=True)
    ours, eager, compiled = (
        yardstick("unipool"),
        yardstick("torch"),
        yardstick("torch-compile", *COMPILED_ROWS),
    )
    rows = list(MLX["yardstick"])
    for row in rows:
        cells = (
            f"{times[row]:.3f}" if row in times else "" for times in (ours, MLX["yardstick"], eager, compiled)
        )
        print(f"| `{row}` | {' | '.join(cells)} |")

    plt.rcParams.update({"svg.fonttype": "none", "font.size": 9})
    figure, panels = plt.subplot_mosaic("ac;bc", figsize=(10, 6), layout="constrained")
    for panel, phase in ("a", "decode"), ("b", "prompt"):
        series = {
            name: [rates[model][phase] for model in models]
            for name, rates in [("unipool", models), ("MLX", MLX["models"])]
        }
        bars(panels[panel], f"mlx-lm, {phase}: tokens a second", list(models), series, "{:,.0f}")
    best = {row: min(eager[row], compiled.get(row, eager[row])) for row in rows if row in eager}
    speeds = {
        name: [MLX["yardstick"][row] / times[row] if row in times else 0 for row in rows]
        for name, times in [("unipool", ours), ("PyTorch", best)]
    }
    bars(panels["c"], "Speed over MLX's; PyTorch eager or compiled", rows, speeds, "{:.2f}")
    handles = [plt.Rectangle((0, 0), 1, 1, color=colour) for colour in COLOURS.values()]
    figure.legend(handles, COLOURS, loc="outside lower center", ncols=3, frameon=False)
    figure.savefig(path, metadata={"Date": None})


if __name__ == "__main__":
    main(*sys.argv[1:])
