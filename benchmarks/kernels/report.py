"""Tables and a plot from the benchmark's results."""

from collections.abc import Iterable
from pathlib import Path
from typing import Any

NAMES = ("eager", "torch.compile", "Liger", "ours")
Results = dict[str, Any]


def _table(header: Iterable[str], rows: Iterable[Iterable[str]]) -> str:
    titles = list(header)
    return "\n".join("| " + " | ".join(row) + " |" for row in [titles, ["---"] * len(titles), *rows])


def tables(results: Results) -> str:
    """Markdown for the parts that were run."""
    parts = [", ".join(f"{key} {value}" for key, value in results["setup"].items())]
    if "bandwidth" in results:
        rows = [
            [case, f"{row['floor_ms']:.3f}", *(f"{row['floor_ms'] / row['ms'][name]:.1%}" for name in NAMES)]
            for case, row in results["bandwidth"].items()
        ]
        parts.append(_table(["Op and shape", "Floor, ms", *NAMES], rows))
    if "linear" in results:
        row = results["linear"]
        rows = [
            [name, f"{ms:.1f}", f"{ms / row['ms']['torch.compile']:.2f}", f"{row['extra_gib'][name]:.2f}"]
            for name, ms in row["ms"].items()
        ]
        parts.append(_table(["linear_cross_entropy", "ms", "Time / torch.compile's", "Extra memory, GiB"], rows))
    if "small" in results:
        rows = [
            [
                case,
                *(f"{modes['training'][name] * 1e3:.0f}" for name in NAMES),
                *(f"{ms['ours'] / ms['Liger']:.2f}" for ms in modes.values()),
            ]
            for case, modes in results["small"].items()
        ]
        parts.append(_table(["Forward call, µs", *NAMES, "ours / Liger", "The same under no_grad"], rows))
    if "llama" in results:
        liger = results["llama"]["Liger"]
        rows = [
            [
                name,
                f"{row['ms']:.1f}",
                f"{row['ms'] / liger['ms']:.2f}",
                f"{row['peak_gib']:.2f}",
                f"{row['peak_gib'] / liger['peak_gib']:.2f}",
            ]
            for name, row in results["llama"].items()
        ]
        parts.append(_table(["Llama step", "ms", "Time / Liger's", "Peak memory, GiB", "Memory / Liger's"], rows))
    return "\n\n".join(parts)


def plot(results: Results, path: Path) -> None:
    """Each contender's share of the memory floor, as groups of bars."""
    from matplotlib.figure import Figure

    cases = results["bandwidth"]
    figure = Figure(figsize=(8, 1.2 + 0.45 * len(cases)), layout="constrained")
    axes = figure.subplots()
    for index, (name, colour) in enumerate(zip(NAMES, ("#bbbbbb", "#e69f00", "#009e73", "#0072b2"), strict=True)):
        shares = [100 * row["floor_ms"] / row["ms"][name] for row in cases.values()]
        axes.barh([place + 0.21 * (index - 1.5) for place in range(len(cases))], shares, 0.2, label=name, color=colour)
    axes.axvline(100, color="black", linewidth=0.8)
    axes.set_yticks(range(len(cases)), list(cases))
    axes.set_ylim(len(cases) - 0.5, -0.5)
    axes.set_xlabel("Memory floor / time, % (more is better)")
    axes.set_title(f"{results['setup']['gpu']}, bfloat16, forward + backward")
    figure.legend(loc="outside lower center", ncols=len(NAMES), frameon=False)
    figure.savefig(path, dpi=100)
