"""The README's chart."""

from pathlib import Path

_COLOURS = ("#c9c9c9", "#8a8a8a", "#9cc3e6", "#1f6fb5")


def draw(rates: dict[str, dict[str, float]], title: str, path: Path) -> None:
    """Grouped bars, from tokens/s by runner and then by category."""
    import matplotlib
    from matplotlib.figure import Figure

    figure = Figure(figsize=(8, 3.4), layout="constrained")
    axes, categories, width = figure.subplots(), list(next(iter(rates.values()))), 0.84 / len(rates)
    for index, ((name, by_category), colour) in enumerate(zip(rates.items(), _COLOURS[-len(rates) :], strict=True)):
        places = [place + (index - (len(rates) - 1) / 2) * width for place in range(len(categories))]
        bars = axes.bar(places, [by_category[category] for category in categories], width, label=name, color=colour)
        axes.bar_label(bars, fmt="%.0f", fontsize=8)
    axes.set_xticks(range(len(categories)), categories)
    axes.set(title=title, ylabel="tokens/s")
    axes.spines[["top", "right"]].set_visible(False)
    axes.legend(frameon=False, loc="upper left", ncols=2, fontsize=9)
    axes.margins(y=0.12)
    with matplotlib.rc_context({"svg.fonttype": "none", "svg.hashsalt": ""}):  # small, and the same each time
        figure.savefig(path, metadata={"Date": None} if path.suffix == ".svg" else None)
