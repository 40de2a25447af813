"""Checks one kernel against the reference, and times it. As a program, it is the process that `run_trials` starts."""

import functools
import json
import sys
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import numpy as np

from jaxinfer.backends.gpu.kernels import Card, Kernel
from jaxinfer.backends.gpu.operations import Operation, from_json
from jaxinfer.backends.gpu.trials import REPLY_MARK
from jaxinfer.backends.route import Route
from jaxinfer.bench.kernel_cases import cases_for
from jaxinfer.bench.steps import best_seconds
from jaxinfer.errors import first_line
from pallas_kernels import Tiles

CHUNK, INTERPRETED_CHUNK = 512, 40

_TOLERANCES = {"float32": 1e-4, "scaled-dot": 0.3}  # of the largest error, against the largest value; otherwise:
_ROUNDED_TOLERANCE = 2e-2
_BEYOND_THE_CACHE = 2**27  # bytes
_MOST_COPIES = 8


class TrialOutcome(NamedTuple):
    """A kernel's error against the reference, whether it was batch invariant, and its time."""

    error: float
    same_bits: bool
    seconds: float


def tolerance_for(operation: Operation, kernel: Kernel) -> float:
    return _TOLERANCES.get(kernel.name) or _TOLERANCES.get(getattr(operation, "dtype", "float32"), _ROUNDED_TOLERANCE)


def compile_trial(operation: Operation, route: Route, *, interpreted: bool) -> Callable[[], TrialOutcome]:
    """Returns the function that runs it."""
    cases = cases_for(operation, INTERPRETED_CHUNK if interpreted else CHUNK)
    # The tree is timed, on copies of its inputs, so that neither the card's cache nor one launch decides.
    size = sum(leaf.nbytes for leaf in jax.tree.leaves(cases[1].arguments))
    copies = [1, 1 if interpreted else int(np.clip(_BEYOND_THE_CACHE // size, 1, _MOST_COPIES)), 1]

    def compiled(route: Route, case: Any, count: int) -> Any:
        def program(each: list[tuple[Any, ...]]) -> list[jax.Array]:
            return [case.run(route, *arguments) for arguments in each]

        return jax.jit(program).lower([case.arguments] * count).compile()

    programs = [compiled(route, case, count) for case, count in zip(cases, copies, strict=True)]
    references = [compiled(Route(), case, 1) for case in cases]

    def run() -> TrialOutcome:
        errors, shared, seconds = [], [], 0.0
        for case, count, program, reference in zip(cases, copies, programs, references, strict=True):
            arguments = [jax.device_put(case.arguments, may_alias=False) for _ in range(count)]
            actual, expected = (np.asarray(y[0], np.float32) for y in (program(arguments), reference(arguments[:1])))
            errors.append(np.abs(actual - expected).max() / np.abs(expected).max())
            shared.append(actual[-1])
            if case is cases[1]:
                seconds = best_seconds(functools.partial(program, arguments), 1 if interpreted else 10) / count
        return TrialOutcome(float(np.max(errors)), all(np.array_equal(shared[0], other) for other in shared), seconds)

    return run


def main() -> None:
    def reply(**fields: Any) -> None:
        print(f"\n{REPLY_MARK}{json.dumps(fields)}", flush=True)

    job = json.loads(sys.argv[1])
    operation, card = from_json(job["operation"]), Card(*job["card"])
    kernel = Kernel(job["kernel"][0], Tiles(*job["kernel"][1]))
    try:
        jax.config.update("jax_cuda_visible_devices", str(job["device"]))
        if not card.interpret and jax.default_backend() != "gpu":
            raise RuntimeError("JAX cannot open the card; is it in exclusive mode?")
        jax.block_until_ready(jax.device_put(np.zeros(1)))
        reply()
        run = compile_trial(operation, kernel.route(card), interpreted=card.interpret)
        reply()
        if not sys.stdin.readline():  # the parent is gone
            return
        outcome = run()
    except Exception as error:  # Pallas, XLA and the driver raise many kinds
        reply(fault=first_line(error))
        return
    if outcome.error <= tolerance_for(operation, kernel):
        reply(**outcome._asdict())
    else:
        reply(fault=f"it is wrong by {outcome.error:.1e}")


if __name__ == "__main__":
    main()
