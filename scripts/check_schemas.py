"""Has a model answer under each of a sample of JSON schemas, and checks every finished reply with `jsonschema`.

FOLDER is searched for .json files, such as the data folder of JSONSchemaBench. It needs the `race` extra.
"""

import json
import random
import sys
from collections import Counter
from pathlib import Path

import click
import jsonschema

from jaxinfer import LLM, GenerationError, RequestError, SamplingParams

ASKED = [{"role": "user", "content": "Make up a short example in JSON."}]


@click.command(help=__doc__)
@click.argument("folder", type=click.Path(exists=True, file_okay=False, path_type=Path))
@click.option("-m", "--model", default="HuggingFaceTB/SmolLM2-135M-Instruct")
@click.option("--count", default=200)
@click.option("--max-tokens", default=400)
@click.option("--seed", default=0)
def main(folder: Path, model: str, count: int, max_tokens: int, seed: int) -> None:
    llm = LLM(model, quant="int8")
    outcomes = Counter[str]()
    started = []
    for path in random.Random(seed).sample(sorted(folder.rglob("*.json")), count):
        params = SamplingParams(json_schema=path.read_text(), max_tokens=max_tokens, temperature=0.7, seed=seed)
        try:
            started.append((path, params.json_schema, llm.stream(ASKED, params)))
        except RequestError as error:
            outcomes["refused"] += 1
            click.echo(f"{path.name}: {error}", err=True)
    for path, schema, stream in started:
        try:
            text = "".join(stream)
            is_finished = stream.completion and stream.completion.finish_reason == "stop"
            if is_finished:
                jsonschema.validate(json.loads(text), schema)
            outcomes["valid" if is_finished else "cut off"] += 1
        except (GenerationError, ValueError, jsonschema.ValidationError, jsonschema.SchemaError) as error:
            outcomes["failed" if isinstance(error, GenerationError) else "invalid"] += 1
            click.echo(f"{path.name}: {type(error).__name__}: {error!s:.300}", err=True)
    click.echo(f"{model}, route {llm.model.route.name}: " + ", ".join(f"{n} {name}" for name, n in outcomes.items()))
    sys.exit(bool(outcomes["invalid"]))


if __name__ == "__main__":
    main()
