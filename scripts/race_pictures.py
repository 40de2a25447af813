"""Times the first token after a picture, beside llama.cpp on a CPU.

The engines take turns on pictures of noise, and see each picture once. Every time includes decoding and scaling the
picture, and leaves out loading and compiling. llama.cpp runs with each projector, with flash attention on and off.
"""

import base64
import io
import statistics
import sys
import time
from collections import defaultdict
from collections.abc import Callable
from contextlib import ExitStack
from pathlib import Path

sys.path.insert(0, str(Path(__file__).resolve().parents[1]))

import click
import numpy as np
import psutil
from PIL import Image

from jaxinfer import LLM, SamplingParams
from jaxinfer.quant.formats import QUANTS
from jaxinfer.text.messages import Message
from scripts.racing.llama_cpp import llama_server

FILE = click.Path(exists=True, dir_okay=False, path_type=Path)


@click.command(help=__doc__)
@click.option("--server", type=FILE, required=True, help="The llama-server binary.")
@click.option("--gguf", type=FILE, required=True)
@click.option("--mmproj", "projectors", type=FILE, multiple=True, required=True)
@click.option("--flash-attn", "flash_settings", type=click.Choice(["on", "off"]), multiple=True, default=["on", "off"])
@click.option("-m", "--model", default="HuggingFaceTB/SmolVLM-500M-Instruct")
@click.option("--quant", type=click.Choice(QUANTS))
@click.option("--size", type=(int, int), default=(2048, 1024), help="A picture's width and height.")
@click.option("--rounds", default=3)
@click.option("--threads", default=psutil.cpu_count(logical=False), help="For llama.cpp.")
def main(
    server: Path,
    gguf: Path,
    projectors: tuple[Path, ...],
    flash_settings: tuple[str, ...],
    model: str,
    quant: str | None,
    size: tuple[int, int],
    rounds: int,
    threads: int,
) -> None:
    llm = LLM(model, quant=quant, prefix_cache=False)

    def ask_jaxinfer(messages: list[Message]) -> int:
        return len(llm.chat(messages, SamplingParams(max_tokens=1)).prompt_token_ids)

    ask_jaxinfer(_question(size, seed=rounds))
    seconds = defaultdict(list)
    prompt_tokens = {}
    with ExitStack() as servers:
        runners: dict[str, Callable[[list[Message]], int]] = {
            f"jaxinfer, {llm.model.precision}, route {llm.model.route.name}": ask_jaxinfer
        }
        for projector in projectors:
            for flash in flash_settings:
                options: dict[str, object] = {"--mmproj": projector.resolve(), "--flash-attn": flash}
                peer = servers.enter_context(llama_server(server, gguf, threads, options))
                runners[f"llama.cpp, {projector.name}, flash attention {flash}"] = peer.first_token
        for seed in range(rounds):
            messages = _question(size, seed)
            for name, ask in runners.items():
                started = time.perf_counter()
                prompt_tokens[name] = ask(messages)
                seconds[name].append(time.perf_counter() - started)

    click.echo("| Engine | Prompt tokens | Median seconds |")
    for name, times in seconds.items():
        click.echo(f"| {name} | {prompt_tokens[name]} | {statistics.median(times):.1f} |")


def _question(size: tuple[int, int], seed: int) -> list[Message]:
    width, height = size
    pixels = np.random.default_rng(seed).integers(0, 256, (height, width, 3), np.uint8)
    file = io.BytesIO()
    Image.fromarray(pixels).save(file, "JPEG")
    url = f"data:image/jpeg;base64,{base64.b64encode(file.getvalue()).decode()}"
    parts = [{"type": "image_url", "image_url": {"url": url}}, {"type": "text", "text": "What is this?"}]
    return [{"role": "user", "content": parts}]


if __name__ == "__main__":
    main()
