"""Times what a batch job does besides running the model: reading its rows, its journal, and writing its output."""

import contextlib
import json
import sys
import tempfile
import time
from collections.abc import Iterator
from pathlib import Path

sys.path.insert(0, str(Path(__file__).resolve().parents[1]))

import click

from jaxinfer.batch.job import open_job
from jaxinfer.batch.settings import BatchSettings
from jaxinfer.host import processor_name
from scripts.racing.orders import SCHEMA, orders

FIELDS = {"name": "Ines Ito", "city": "Lisbon", "product": "rain jackets", "quantity": 53, "order_number": "G-65125"}


@click.command(help=__doc__)
@click.option("--rows", default=100_000)
@click.option("--suffix", type=click.Choice([".jsonl", ".csv", ".parquet"]), default=".parquet")
def main(rows: int, suffix: str) -> None:
    @contextlib.contextmanager
    def timing(stage: str) -> Iterator[None]:
        started = time.perf_counter()
        yield
        click.echo(f"{stage}: {(time.perf_counter() - started) / rows * 1e6:.0f} microseconds a row")

    click.echo(f"CPU: {processor_name()}")
    with tempfile.TemporaryDirectory() as folder, contextlib.ExitStack() as stack:
        source = Path(folder) / "texts.jsonl"
        source.write_text("".join(json.dumps(row) + "\n" for row in orders(rows)))
        output = source.with_name(f"output{suffix}")
        settings = BatchSettings(template="{text}", sampling={"json_schema": SCHEMA})
        with timing("Checking the input"):
            job = stack.enter_context(open_job([str(source)], str(output), settings, "generate"))
            job.begin({}, overwrite=False)
        with timing("Reading each row, and recording its result"):
            for row in job.pending_rows():
                job.add(row.number, FIELDS | {"finish_reason": "stop"})
            job.commit()
        [journal] = Path(folder).rglob("journal.sqlite")
        click.echo(
            f"Bytes a row: {source.stat().st_size // rows} read, {journal.stat().st_size // rows} in the journal"
        )
        with timing("Writing the output"):
            job.finish()


if __name__ == "__main__":
    main()
