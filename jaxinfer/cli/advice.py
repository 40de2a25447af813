"""What to run after `eval gate` has failed."""

import shlex
from collections.abc import Collection, Iterator, Mapping
from typing import Any

from jaxinfer.hub import open_source
from jaxinfer.loading.checkpoint import Manifest
from jaxinfer.quant.formats import FORMATS

_QUALITY = {"KL divergence", "Perplexity", "GSM8K", "Facts recalled"}
_CONSISTENCY = {"Same without drafting", "Same without caching", "Same when repeated"}


def next_steps(failed: Collection[str], model: Mapping[str, Any], baseline: str) -> Iterator[str]:
    """Suggests a command for each kind of measure that failed. `model` holds the judged `LLM`'s arguments."""
    given = {"-m": model["model"], "--quant": model["quant"], "--kv-dtype": model["kv_dtype"]}
    given["--lora"] = model.get("lora")
    options = shlex.join(word for option, value in given.items() if value for word in (option, value))
    if not _QUALITY.isdisjoint(failed):
        yield from _quality_advice(model, shlex.quote(baseline), options)
    if not _CONSISTENCY.isdisjoint(failed):
        yield f"To see whether the kernels are at fault: jaxinfer eval consistency {options} --route xla --draft none"
    if "Tokens/s" in failed:
        yield f"Five short replies give a rough speed. To measure it: jaxinfer bench {options}"


def _quality_advice(model: Mapping[str, Any], baseline: str, options: str) -> Iterator[str]:
    manifest = Manifest.find(open_source(model["model"]))
    record = manifest.made if manifest else {}
    quant = record.get("quant", model["quant"])
    method = record.get("method", "rtn")
    if model["kv_dtype"]:
        yield "To see what the 8-bit cache costs, run the gate again without --kv-dtype"
    if quant in FORMATS and FORMATS[quant].bits == 4:
        if (quant, method) == ("int4", "awq+gptq"):
            yield f"To train it: jaxinfer quantize -m {baseline} --quant int4 --method qat --data YOUR_TEXT"
        else:
            yield f"To lose less at four bits: jaxinfer quantize -m {baseline} --quant int4 --method awq+gptq"
        yield f"To lose almost nothing, at twice the size: jaxinfer quantize -m {baseline} --quant int8"
    elif quant and method == "rtn":
        yield f"To calibrate it: jaxinfer quantize -m {baseline} --quant int8 --method smoothquant"
    else:
        yield f"To measure it on your own text: jaxinfer eval quality {options} --baseline {baseline} --text YOUR_TEXT"
