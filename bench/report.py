"""Times as Markdown tables and as plots."""

from collections.abc import Callable, Sequence
from itertools import product
from pathlib import Path
from statistics import geometric_mean

from matplotlib import rc_context
from matplotlib.figure import Figure

from .timing import Times


def size_name(size: float) -> str:
    for shift, unit in ((30, "GiB"), (20, "MiB"), (10, "KiB")):
        if size >= 1 << shift:
            return f"{size / (1 << shift):g} {unit}"
    return f"{size:g} B"


def speed_ups(times: Times, name: str, rivals: Sequence[str]) -> str:
    """A table whose cells have the speed-up of `name`, and its microseconds."""
    rows = product(times.operations, times.sizes)
    gains = {row: times.speed_up(name, rivals, *row) for row in rows}

    def cell(operation: str, size: int) -> str:
        time = times.median(name, operation, size)
        return f"{gains[operation, size]:.2f}x ({time:,.{2 if time < 10 else 0}f})"

    mean, worst = geometric_mean(gains.values()), min(gains.values())
    against = rivals[0] if len(rivals) == 1 else f"the best of {', '.join(rivals)}"
    summary = f"{name} against {against}: geometric mean {mean:.2f}x, worst row {worst:.2f}x."
    paragraphs = [summary, _table(times, cell)]
    if len(rivals) > 1 and worst < 1:
        lost = [_loss(times, name, rivals, *row) for row, gain in gains.items() if gain < 1]
        paragraphs.append(f"Lost: {'; '.join(lost)}.")
    return "\n\n".join(paragraphs)


def _loss(times: Times, name: str, rivals: Sequence[str], operation: str, size: int) -> str:
    winner = min(rivals, key=lambda rival: times.speed_up(name, [rival], operation, size))
    return f"{operation} of {size_name(size)} to {winner}"


def time_kept(times: Times, name: str, rival: str, limit: str) -> str:
    """For each step, the share of the time between `rival` and `limit` that `name` saves."""
    lines = [f"| Milliseconds | {rival} | {name} | {limit} | Kept |", "|---|---:|---:|---:|---:|"]
    for row in product(times.operations, times.sizes):
        most, ours, least = (times.median(it, *row) / 1000 for it in (rival, name, limit))
        kept = (most - ours) / (most - least)
        lines.append(f"| {row[0]} | {most:.1f} | {ours:.1f} | {least:.1f} | {kept:.0%} |")
    return "\n".join(lines)


def over_floor(times: Times, name: str, floor: str) -> str:
    rows = product(times.operations, times.sizes)
    mean = geometric_mean(times.speed_up(floor, [name], *row) for row in rows)
    return f"{name} takes {mean:.2f} times as long as {floor}."


def steepest_steps(times: Times, name: str) -> str:
    """For each operation, the steps from one size to the next that add most to the time."""
    lines = ["| | Steepest | Second | Third |", "|---|---:|---:|---:|"]
    for operation in times.operations:
        medians = [times.median(name, operation, size) for size in times.sizes]
        steps = [(medians[at] / medians[at - 1], times.sizes[at]) for at in range(1, len(medians))]
        cells = [f"{step:.2f}x to {size_name(size)}" for step, size in sorted(steps)[:-4:-1]]
        lines.append(f"| {operation} | {' | '.join(cells)} |")
    return "\n".join(lines)


def _table(times: Times, cell: Callable[[str, int], str]) -> str:
    lines = [
        f"| | {' | '.join(map(size_name, times.sizes))} |",
        "|---|" + "---:|" * len(times.sizes),
    ]
    for operation in times.operations:
        lines.append(f"| {operation} | {' | '.join(cell(operation, it) for it in times.sizes)} |")
    return "\n".join(lines)


def plot(times: Times, names: Sequence[str], path: Path) -> None:
    """Time against size, with a panel for each operation. The first name's line stands out."""
    figure = Figure((2 + 2.2 * len(times.operations), 3.4), layout="constrained")
    (panels,) = figure.subplots(1, len(times.operations), sharey=True, squeeze=False)
    for panel, operation in zip(panels, times.operations, strict=True):
        for index, name in enumerate(names):
            medians = [times.median(name, operation, size) for size in times.sizes]
            style = {"color": "black", "linewidth": 2, "zorder": 3} if index == 0 else {}
            panel.loglog(times.sizes, medians, **{"linewidth": 1, "label": name} | style)
        ticks = times.sizes[:: max(1, len(times.sizes) // 3)]
        panel.set_xticks(ticks, map(size_name, ticks), fontsize=8)
        panel.minorticks_off()
        panel.grid(alpha=0.3)
        panel.set_title(operation)
    panels[0].set_ylabel("microseconds")
    figure.legend(*panels[0].get_legend_handles_labels(), loc="outside lower center", ncols=6)
    with rc_context({"svg.fonttype": "none", "svg.hashsalt": "hccl"}):
        figure.savefig(path, metadata={"Date": None, "Creator": None})
