"""Tables and a plot from the benchmark's results."""

from collections.abc import Iterable
from pathlib import Path
from statistics import geometric_mean
from typing import Any

NAMES = ("PyTorch", "torch.compile", "Liger", "ours")
Results = dict[str, Any]


def table(header: Iterable[str], rows: Iterable[Iterable[str]]) -> str:
    titles = list(header)
    return "\n".join("| " + " | ".join(row) + " |" for row in [titles, ["---"] * len(titles), *rows])


def _by_op(sweep: Results) -> dict[str, list[Results]]:
    return {op: [row for row in sweep.values() if row["op"] == op] for op in (row["op"] for row in sweep.values())}


def _shares(rows: list[Results], name: str, floor: str = "floor_ms") -> list[tuple[float, int]]:
    """Floor / time, and the width."""
    return [(row[floor] / row["ms"][name], row["width"]) for row in rows if name in row["ms"]]


def _summary(op: str, rows: list[Results]) -> list[str]:
    def mean(shares: list[tuple[float, int]]) -> str:
        if not shares:
            return "none"
        return f"{geometric_mean(share for share, _ in shares):.0%}" + f" ({len(shares)})" * (len(shares) < len(rows))

    reread = _shares(rows, "ours", "second_read_floor_ms")
    ahead = [
        (min(ms for name, ms in row["ms"].items() if name != "ours") / row["ms"]["ours"], row["width"]) for row in rows
    ]
    return [
        op,
        str(len(rows)),
        *(mean(_shares(rows, name)) for name in NAMES),
        mean(reread),
        "{:.0%} at {}".format(*min(reread)),
        "{:.2f}x at {}".format(*min(ahead)),
    ]


def steps_table(title: str, variants: Results) -> str:
    liger = variants["Liger"]
    rows = [
        [
            name,
            f"{row['ms']:.1f}",
            f"{row['ms'] / liger['ms']:.2f}",
            f"{row['peak_gib']:.2f}",
            f"{row['peak_gib'] / liger['peak_gib']:.2f}",
        ]
        for name, row in variants.items()
    ]
    return table([title, "ms", "Time / Liger's", "Peak memory, GiB", "Memory / Liger's"], rows)


def tables(results: Results) -> str:
    """Markdown for the parts that were run."""
    parts = [", ".join(f"{key} {value}" for key, value in results["setup"].items())]
    if "sweep" in results:
        header = ["Op", "Shapes", *NAMES, "ours, with second reads", "Its worst", "Worst beside the best peer"]
        parts.append(table(header, [_summary(*each) for each in _by_op(results["sweep"]).items()]))
    for case, row in results.get("linear", {}).items():
        rows = [
            [name, f"{ms:.1f}", f"{ms / row['ms']['torch.compile']:.2f}", f"{row['extra_gib'][name] * 1024:.0f}"]
            for name, ms in row["ms"].items()
        ]
        parts.append(table([case, "ms", "Time / torch.compile's", "Extra memory, MiB"], rows))
    if "small" in results:
        rows = [[case, *(f"{row['ms'][name] * 1e3:.0f}" for name in NAMES)] for case, row in results["small"].items()]
        parts.append(table(["Forward call, µs", *NAMES], rows))
    if "rope" in results:
        rows = [
            [case, *(f"{ms[name] * 1e3:.0f}" for name in ms), f"{ms['Liger'] / ms['patched']:.2f}x"]
            for case, ms in results["rope"].items()
        ]
        parts.append(table(["Rope's kernels, µs", "Liger", "rope", "patched", "Speed / Liger's"], rows))
    parts += [steps_table(*each) for each in results.get("models", {}).items()]
    return "\n\n".join(parts)


def plot(results: Results, path: Path) -> None:
    """Each contender's share of the memory floor against the width, in a panel for each op."""
    from matplotlib.figure import Figure

    ops = {op: rows for op, rows in _by_op(results["sweep"]).items() if not rows[0]["variant"]}
    figure = Figure(figsize=(10, 10), layout="constrained")
    for axes, (op, rows) in zip(figure.subplots(len(ops) // 2, 2, sharey=True).flat, ops.items(), strict=True):
        for name, colour in zip(NAMES, ("#999999", "#e69f00", "#009e73", "#0072b2"), strict=True):
            shares, widths = zip(*_shares(rows, name), strict=True)
            axes.plot(widths, [100 * share for share in shares], ".-", label=name, color=colour, linewidth=0.8)
        axes.axhline(100, color="black", linewidth=0.5)
        axes.set(xscale="log", title=op, ylim=(0, 110))
        axes.tick_params(which="minor", labelbottom=False)
    figure.supxlabel("Width")
    figure.supylabel("Memory floor / time, % (more is better)")
    figure.legend(*axes.get_legend_handles_labels(), loc="outside upper center", ncols=len(NAMES), frameon=False)
    figure.savefig(path, dpi=90)
