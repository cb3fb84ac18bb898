"""Renews the table under "NVIDIA H100" in docs/performance.md, whose rows name their own workloads.

    python -m tools.table > layers.jsonl
    python -m tools.sweep layers.jsonl sweep.jsonl --rivals-below 0
    python -m tools.table sweep.jsonl

A row is a built-in workload, and after commas its batch, its type and layout, and a direction or "bias and ReLU". A
row that the sweep has not finished stays as it is.
"""

import argparse
import json
import re
from pathlib import Path
from typing import Any

from miopy.bench import workload
from miopy.dtypes import FLOAT8
from miopy.problem import ConvProblem
from miopy.solvers.common.cost import tensor_bytes
from tools.chart import PERFORMANCE, rows_of
from tools.fit import layers_in


def layers_of(label: str) -> list[workload.Layer]:
    name, *parts = label.split(", ")
    settings: dict[str, Any] = {}
    for part in parts:
        if part.startswith("batch "):
            settings["batch"] = int(part.removeprefix("batch "))
        elif part.startswith("backward-"):
            settings["direction"] = part.replace("-", "_")
        elif part == "bias and ReLU":
            settings |= {"bias": True, "activation": "relu"}
        else:
            dtype, *layout = part.split()
            settings |= {"dtype": FLOAT8 if dtype == "float8" else dtype, "layout": layout[0] if layout else None}
    return workload.load(name, **settings)


def row_of(label: str, measured: dict[ConvProblem, Any]) -> str | None:
    layers = layers_of(label)
    if not all(each.problem in measured and measured[each.problem]["timings"][0]["error"] == 0 for each in layers):
        return None
    ours = peers = workspace = lost = 0
    for layer in layers:
        line = measured[layer.problem]
        timing, peer = line["timings"][0], line["peer_seconds"] or 0
        ours, peers = ours + timing["seconds"] * layer.count, peers + peer * layer.count
        lost += timing["seconds"] > peer
        workspace = max(workspace, timing["workspace_bytes"] / tensor_bytes(layer.problem))
    beside = f"{peers * 1e6:,.0f} | **{peers / ours:.2f}** | {lost} of {len(layers)}" if peers else "| |"
    return f"| {label} | {ours * 1e6:,.0f} | {beside} | {workspace:.2f} |"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("sweeps", type=Path, nargs="*")
    sweeps, text = parser.parse_args().sweeps, PERFORMANCE.read_text()
    labels = [cells[0] for cells in rows_of(text)]
    if not sweeps:
        rows = {each.problem: label for label in labels for each in layers_of(label)}
        for problem, label in rows.items():
            print(json.dumps({"row": label, "problem": problem.model_dump(exclude_defaults=True)}))
        return
    measured = {ConvProblem(**line["problem"]): line for line in layers_in(sweeps)}
    for label in labels:
        if row := row_of(label, measured):
            text = re.sub(rf"(?m)^\| {re.escape(label)} \|.*", row, text, count=1)
        else:
            print(f"{label}: a layer is missing or wrong")
    PERFORMANCE.write_text(text)


if __name__ == "__main__":
    main()
