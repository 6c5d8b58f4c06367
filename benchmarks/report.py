"""The comparison as a Markdown table and a plot."""

from itertools import groupby
from pathlib import Path
from statistics import median
from typing import Any

from benchmarks.timing import spread

Row = dict[str, Any]

_COLUMNS = (
    "Model | Requests × prompt | Engine, best settings | Tokens/s (least–most; runs) | "
    "To fastest peer | First token, ms | Gap p50, p99, ms | Peak MB | Of limit"
)
_COLOURS = {
    "Tokenmill": "#c2410c",
    "OpenVINO GenAI": "#1d4ed8",
    "llama.cpp": "#15803d",
    "transformers": "#6b7280",
}


def table(rows: list[Row]) -> str:
    lines = [f"| {_COLUMNS} |", "|---" * (_COLUMNS.count("|") + 1) + "|"]
    for (model, workload), group in _groups(rows):
        for index, row in enumerate(group):
            rates = row["tokens_per_second"]
            cells = [
                *((model, workload) if index == 0 else ("", "")),
                f"{row['engine']}, {row['variant']}",
                f"{spread(rates, '.1f' if rates[0] < 100 else '.0f')[:-1]}; {len(rates)})",
                f"**{_lead(row, group):.2f}×**" if row["engine"] == "Tokenmill" else "",
                f"{row['first_token_ms']:.0f}",
                "{:.1f}, {:.0f}".format(*row["gap_ms"]),
                f"{row['peak_mb']:.0f}",
                f"{row['share_of_limit']:.0%}",
            ]
            lines.append(f"| {' | '.join(cells)} |")
    return "\n".join(lines)


def plot(rows: list[Row], file: Path) -> None:
    from matplotlib.figure import Figure

    groups = [each for each in _groups(rows) if each[0][0] != "gpt2"]
    models = list(dict.fromkeys(model for (model, _), _ in groups))
    if not models:
        return
    figure = Figure(figsize=(13, 2.6 * len(models)), layout="constrained")
    panels = figure.subplots(len(models), len(groups) // len(models), squeeze=False)
    for panel, ((model, workload), group) in zip(panels.flat, groups, strict=True):
        for place, row in enumerate(reversed(group)):
            rates, middle = row["tokens_per_second"], _rate(row)
            errors = [[middle - min(rates)], [max(rates) - middle]]
            alpha = 1.0 if row["bits"] == 16 else 0.55
            panel.barh(place, middle, xerr=errors, color=_COLOURS[row["engine"]], alpha=alpha)
        panel.set_yticks(range(len(group)), [_short_name(row) for row in group[::-1]], fontsize=8)
        panel.set_title(f"{model}, {workload}", fontsize=10)
        panel.spines[["top", "right"]].set_visible(False)
    figure.supxlabel("Output tokens/s: median, least and most", fontsize=10)
    figure.savefig(file, dpi=90)


def _groups(rows: list[Row]) -> list[tuple[tuple[str, str], list[Row]]]:
    grouped = groupby(rows, key=lambda row: (row["model"], row["workload"]))
    return [(key, sorted(group, key=_rate, reverse=True)) for key, group in grouped]


def _short_name(row: Row) -> str:
    return f"{row['engine'].split()[0]} {row['variant'].partition(',')[0]}"


def _rate(row: Row) -> float:
    return median(row["tokens_per_second"])


def _lead(ours: Row, group: list[Row]) -> float:
    """Our int8 is held against peers at 8 or 16 bits, and our 16 bits against theirs."""
    peers = [row for row in group if row["engine"] != "Tokenmill" and row["bits"] >= ours["bits"]]
    return _rate(ours) / max(map(_rate, peers))
