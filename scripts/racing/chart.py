"""Draws the README's chart, with a panel for each file that `race.py --rates` wrote."""

import json
from pathlib import Path
from typing import Any

import click

_COLOURS = ("#e3e3e3", "#c9c9c9", "#9a9a9a", "#666666", "#1f6fb5")  # the last is jaxinfer's

Rates = dict[str, dict[str, float]]  # tokens/s by runner, and then by category


def draw(panels: dict[str, Rates], path: Path) -> None:
    """A panel of grouped bars for each title."""
    import matplotlib
    from matplotlib.figure import Figure

    figure = Figure(figsize=(8, 2.7 * len(panels)), layout="constrained")
    for axes, (title, rates) in zip(figure.subplots(len(panels), squeeze=False)[:, 0], panels.items(), strict=True):
        _draw_panel(axes, title, rates)
    with matplotlib.rc_context({"svg.fonttype": "none", "svg.hashsalt": ""}):  # small, and the same each time
        figure.savefig(path, metadata={"Date": None} if path.suffix == ".svg" else None)


def _draw_panel(axes: Any, title: str, rates: Rates) -> None:
    categories = list(next(iter(rates.values())))
    width = 0.84 / len(rates)
    for index, ((name, by_category), colour) in enumerate(zip(rates.items(), _COLOURS[-len(rates) :], strict=True)):
        places = [place + (index - (len(rates) - 1) / 2) * width for place in range(len(categories))]
        bars = axes.bar(places, [by_category[category] for category in categories], width, label=name, color=colour)
        axes.bar_label(bars, fmt="%.1f", fontsize=8)
    axes.set_xticks(range(len(categories)), categories)
    axes.set(title=title, ylabel="tokens/s")
    axes.spines[["top", "right"]].set_visible(False)
    axes.legend(frameon=False, loc="upper left", ncols=len(rates), fontsize=9)
    axes.margins(y=0.28)


@click.command(help=__doc__)
@click.argument("chart", type=click.Path(dir_okay=False, path_type=Path))
@click.argument("races", nargs=-1, required=True, type=click.Path(exists=True, dir_okay=False, path_type=Path))
def main(chart: Path, races: tuple[Path, ...]) -> None:
    draw({title: rates for race in races for title, rates in json.loads(race.read_text()).items()}, chart)


if __name__ == "__main__":
    main()
