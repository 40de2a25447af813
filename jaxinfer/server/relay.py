"""A model on several hosts. Clients reach the first, and the others repeat all that it does to its scheduler."""

from collections.abc import Sequence
from dataclasses import asdict
from typing import Any, Literal

from jaxinfer.engine.llm import LLM, parts_of
from jaxinfer.engine.params import SamplingParams
from jaxinfer.engine.request import Request
from jaxinfer.engine.scheduler import Scheduler

HEARTBEAT_S = 5.0  # the others wait inside a collective, which must not time out


def tell_cancelled(scheduler: Scheduler, requests: Sequence[Request]) -> None:
    if requests and scheduler.placement.spans_hosts:
        _tell(scheduler, "cancel", [place for place, one in enumerate(_in_order(scheduler)) if one in requests])


def tell_turn(scheduler: Scheduler, arrived: Sequence[Request], *, goes_on: bool) -> None:
    if scheduler.placement.spans_hosts:
        new = [(one.tokens, asdict(one.params), one.continues) for one in arrived]
        _tell(scheduler, "advance" if goes_on else "stop", new)


def follow(llm: LLM) -> None:
    """Returns when the first host stops."""
    _, scheduler = parts_of(llm)
    while True:
        order: Any = scheduler.placement.agree(None)
        match order:
            case "cancel", places:
                for request in [_in_order(scheduler)[place] for place in places]:
                    scheduler.cancel(request)
            case "advance", new:
                for tokens, stated, continues in new:
                    bias = stated["logit_bias"] and {int(key): value for key, value in stated["logit_bias"].items()}
                    params = SamplingParams(**stated | {"logit_bias": bias})
                    scheduler.submit(Request(tokens, params, llm.context_length, llm.tokenizer, continues=continues))
                scheduler.advance()
            case _:
                return


def _tell(scheduler: Scheduler, verb: Literal["cancel", "advance", "stop"], details: list[Any]) -> None:
    scheduler.placement.agree([verb, details])


def _in_order(scheduler: Scheduler) -> list[Request]:
    return [*scheduler.running, *scheduler.waiting]
