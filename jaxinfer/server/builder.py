"""Warms up the models, and puts the server's ASGI app together."""

import asyncio
import contextlib
import logging
import sys
import time
from collections.abc import AsyncIterator, Mapping
from dataclasses import replace
from pathlib import Path
from typing import Any

from fastapi import FastAPI

from jaxinfer.engine.warm_up import BackgroundWarmUp, warm_up
from jaxinfer.errors import ModelError
from jaxinfer.llm import LLM
from jaxinfer.sampling_params import SamplingParams, describe_sampling_defaults
from jaxinfer.server.access import Access
from jaxinfer.server.app import Service, create_app
from jaxinfer.server.limits import ServerLimits
from jaxinfer.server.lora_routes import LoraFolder
from jaxinfer.server.options import ServerOptions
from jaxinfer.server.picture_access import PictureAccess
from jaxinfer.server.served_models import ServedModels

logger = logging.getLogger(__name__)

_THREAD_SWITCH_S = 0.0005  # a step must take the GIL back from the compiler's thread dozens of times


class Application:
    """The ASGI app, with the threads that work behind it. The end of the app's lifespan stops those threads."""

    def __init__(self, models: Mapping[str, LLM], options: ServerOptions, response_id_prefix: str = "") -> None:
        if not (isinstance(models, Mapping) and models and all(isinstance(llm, LLM) for llm in models.values())):
            raise ModelError(f"models must be a dict from names to LLMs, not {models!r:.80}")
        served = ServedModels(models)
        generative = served.generative
        lora_folder = None if options.lora_dir is None else LoraFolder(Path(options.lora_dir).expanduser(), served)
        for llm in served.encoders:
            llm.warm_up()
        defaults = sampling_defaults(generative, options) if generative else {}
        self._warm_ups = warm_up_to_serve(generative, defaults) if generative else []
        if generative and generative.tokenizer.can_chat and not generative.tokenizer.knows_tools:
            logger.info("The chat template knows no tools, so a request's tools are described in its system message")

        limits = _limits(generative or served.encoders[0], options)
        image_dir = None if options.allow_image_dir is None else Path(options.allow_image_dir)
        pictures = PictureAccess(options.allow_image_hosts, image_dir, limits.body_bytes)
        access = Access.of(options)
        if "*" not in access.hosts:
            logger.info("It answers only to the names %s; see --allow-host", ", ".join(access.hosts))
        self.service = Service(models, limits, defaults, pictures, response_id_prefix, lora_folder)
        self.app = create_app(
            self.service, access, generative.tokenizer if generative and options.log_prompts else None
        )
        self.app.router.lifespan_context = self._lifespan

    def stop_warm_up(self, timeout_s: float | None = None) -> bool:
        """Returns whether the background compilation has ended in that time."""
        have_ended = [background.stop(timeout_s) for background in self._warm_ups]
        return all(have_ended)

    @contextlib.asynccontextmanager
    async def _lifespan(self, _: FastAPI) -> AsyncIterator[None]:
        try:
            yield
        finally:
            self.service.fail_open_requests()
            await asyncio.to_thread(self.stop_warm_up)
            await asyncio.to_thread(self.service.stop)


def sampling_defaults(llm: LLM, options: ServerOptions) -> dict[str, Any]:
    """The settings of a request that gives none."""
    overrides = {} if options.temperature is None else {"temperature": options.temperature}
    if from_model := {key: value for key, value in llm.sampling_defaults.items() if key not in overrides}:
        logger.info("%s", describe_sampling_defaults(from_model))
    return from_model | overrides


def warm_up_to_serve(llm: LLM, defaults: Mapping[str, Any]) -> list[BackgroundWarmUp]:
    """Compiles until every replica can serve. Returns the warm-ups that go on in the background."""

    def report(what: str) -> None:
        logger.info("Compiling %s", what)

    started = time.perf_counter()
    default_params = replace(SamplingParams(temperature=1), **defaults)
    backgrounds = []
    for engine in llm.engines:
        # Hosts must all run the same programs, so no host may have a program ready before another host.
        if engine.placement.spans_hosts or llm.model.route.traits.is_interpreted:
            # Greedy, sampled, the server's defaults, and constrained.
            expected = [SamplingParams(), SamplingParams(temperature=1), default_params, SamplingParams(regex="")]
            warm_up(engine, engine.scheduler.max_batch, llm.context_length, expected, report=report)
        else:
            sys.setswitchinterval(_THREAD_SWITCH_S)
            backgrounds.append(BackgroundWarmUp(engine, default_params, report))
            backgrounds[-1].start()
    logger.info("Compiling took %.0f s", time.perf_counter() - started)
    return backgrounds


def _limits(llm: LLM, options: ServerOptions) -> ServerLimits:
    batch = 1
    of_engine = ""
    if llm.task == "generate":
        batch = sum(engine.scheduler.max_batch for engine in llm.engines)
        of_engine = f"{llm.context_length} tokens of context, {llm.cache_tokens} in the cache, {batch} running, "
    body_bytes = options.body_bytes(reads_pictures=llm.reads_pictures)
    logger.info("Limits: %s%d waiting, %g MB a request", of_engine, options.max_queue, body_bytes / 1e6)
    return ServerLimits(body_bytes, options.max_queue, batch, llm.context_length, int(options.max_stored_mb * 1e6))
