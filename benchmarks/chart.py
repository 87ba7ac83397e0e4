#!/usr/bin/env python3
"""Prints the figures of `workloads.py` beside its peers' in Markdown, and draws the README's chart.

    unipool run python workloads.py | python chart.py [FILE.svg]

It needs Matplotlib. The peers' figures are from peers_h100.json, so it compares only on that card.
"""

import json
import pathlib
import sys
from typing import Any

import matplotlib.pyplot as plt

HERE = pathlib.Path(__file__).resolve().parent
PEERS = json.loads((HERE / "peers_h100.json").read_text())
COLOURS = {"unipool": "#1565c0", "MLX": "#9e9e9e", "llama.cpp": "#2e7d32", "PyTorch": "#ef6c00"}
TITLES = {
    "decode_tok_s": "Decoding, tokens a second",
    "prompt_tok_s": "Reading a prompt, tokens a second",
    "ms": "Training and encoders, ms (less is faster)",
}
# For each workload, the figure of each library.
Rows = dict[str, dict[str, float]]


def written(figure: float) -> str:
    return f"{figure:,.0f}" if figure >= 100 else f"{figure:.3g}"


def print_table(title: str, rows: Rows) -> None:
    libraries = [name for name in COLOURS if any(name in row for row in rows.values())]
    print(f"| {title} | {' | '.join(libraries)} |\n{'|---' * (len(libraries) + 1)}|")
    for name, row in rows.items():
        print(f"| `{name}` | {' | '.join(written(row[each]) if each in row else '' for each in libraries)} |")
    print()


def draw(axes: Any, title: str, rows: Rows) -> None:
    """Each workload has a scale of its own."""
    rows = {name: row for name, row in rows.items() if len(row) > 1}
    for place, row in enumerate(rows.values()):
        for rank, (library, figure) in enumerate(row.items()):
            centre = place + (rank - (len(row) - 1) / 2) * 0.28
            bar = axes.barh(centre, figure / max(row.values()), 0.28, color=COLOURS[library])
            axes.bar_label(bar, [written(figure)], padding=2, fontsize=7)
    axes.set_yticks(range(len(rows)), rows)
    axes.set(xticks=[], title=title, xlim=(0, 1.15), ylim=(len(rows) - 0.5, -0.5))
    axes.spines[["top", "right", "bottom"]].set_visible(False)


def main(path: str = str(HERE.parent / "docs" / "h100.svg")) -> None:
    results = [json.loads(line) for line in sys.stdin]
    plt.rcParams.update({"svg.fonttype": "none", "font.size": 9})
    layout = [["decode_tok_s", "prompt_tok_s"]] * 2 + [["decode_tok_s", "ms"]]
    figure, panels = plt.subplot_mosaic(layout, figsize=(10, 7.5), layout="constrained")
    for key, title in TITLES.items():
        rows = {
            result["name"]: {"unipool": result[key], **PEERS[key].get(result["name"], {})}
            for result in results
            if key in result
        }
        print_table(title, rows)
        draw(panels[key], title, rows)
    keys = [plt.Rectangle((0, 0), 1, 1, color=colour) for colour in COLOURS.values()]
    figure.legend(keys, COLOURS, loc="outside lower center", ncols=len(COLOURS), frameon=False)
    figure.savefig(path, metadata={"Date": None})


if __name__ == "__main__":
    main(*sys.argv[1:])
