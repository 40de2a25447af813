"""Generates with OpenVINO GenAI. It reads its settings, and then requests, as lines of JSON, and answers each line."""

import json
import sys
import time
from typing import Any

import numpy as np
import openvino
import openvino_genai


def load_pipeline(settings: dict[str, Any]) -> Any:
    scheduler = openvino_genai.SchedulerConfig()
    scheduler.enable_prefix_caching = False
    scheduler.max_num_seqs = settings["users"]
    scheduler.max_num_batched_tokens = 2048
    properties = {"INFERENCE_NUM_THREADS": settings["threads"]}
    if "draft_model" in settings:
        properties["draft_model"] = openvino_genai.draft_model(settings["draft_model"], "CPU", **properties)
    elif "generation" in settings:
        properties["prompt_lookup"] = True
    return openvino_genai.ContinuousBatchingPipeline(settings["model"], scheduler, "CPU", properties)


def generate(pipeline: Any, generation: dict[str, Any], prompts: list[list[int]], max_tokens: int) -> dict[str, float]:
    config = pipeline.get_config()
    config.update_generation_config(max_new_tokens=max_tokens, do_sample=False, **generation)
    arrivals: list[float] = []

    class Clock(openvino_genai.StreamerBase):  # type: ignore[misc]
        def write(self, _: object) -> Any:
            arrivals.append(time.perf_counter())
            return openvino_genai.StreamingStatus.RUNNING

        def end(self) -> None:
            pass

    inputs = [openvino.Tensor(np.array([prompt], np.int64)) for prompt in prompts]
    started = time.perf_counter()
    results = pipeline.generate(inputs, [config] * len(inputs), Clock() if len(inputs) == 1 else None)
    ended = time.perf_counter()
    tokens = sum(len(result.m_generation_ids[0]) for result in results)
    return {"tokens": tokens, "ttft_s": min(arrivals, default=ended) - started, "total_s": ended - started}


def main() -> None:
    settings = json.loads(sys.stdin.readline())
    pipeline = load_pipeline(settings)
    print(json.dumps("ready"), flush=True)
    for line in sys.stdin:
        print(json.dumps(generate(pipeline, settings.get("generation", {}), **json.loads(line))), flush=True)


if __name__ == "__main__":
    main()
