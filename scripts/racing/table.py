"""Turns a race's rates into its table."""

# Tokens/s by runner, and then by column. A runner's name is "ENGINE, SETTING".
Rates = dict[str, dict[str, float]]


def best_by_engine(rates: Rates) -> Rates:
    """Gives each peer its fastest setting in each column, and jaxinfer its default. jaxinfer comes last."""
    best: Rates = {}
    for name, columns in rates.items():
        engine = name.partition(",")[0]
        if engine != "jaxinfer":
            so_far = best.setdefault(engine, {})
            so_far |= {column: max(rate, so_far.get(column, 0)) for column, rate in columns.items()}
    if default := rates.get("jaxinfer, auto"):
        best["jaxinfer"] = dict(default)
    return best


def markdown_table(rates: Rates) -> str:
    """A row for each runner. The last row compares jaxinfer's default with the fastest peer of each column."""
    columns = list(dict.fromkeys(column for by_column in rates.values() for column in by_column))
    rows = [["Tokens/s", *columns], ["---"] * (1 + len(columns))]
    for name, by_column in rates.items():
        rows.append([name, *(f"{by_column[column]:.1f}" if column in by_column else "" for column in columns)])

    peers = best_by_engine(rates)
    ours = peers.pop("jaxinfer", None)
    if ours and peers:
        fastest = [max(by_column.get(column, 0) for by_column in peers.values()) for column in columns]
        ratios = [f"{ours[column] / rate:.2f}" if rate else "" for column, rate in zip(columns, fastest, strict=True)]
        rows.append(["jaxinfer, auto, times the fastest peer", *ratios])
    return "\n".join(f"| {' | '.join(row)} |" for row in rows)
