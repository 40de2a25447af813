"""Checks one kernel against the reference, and times it. As a program, it is the process that `run_trials` starts."""

import contextlib
import functools
import json
import os
import sys
import threading
from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple

import jax
import numpy as np

from jaxinfer.backends.gpu.kernels import Card, Kernel
from jaxinfer.backends.gpu.operations import Lookup, Operation, from_json
from jaxinfer.backends.gpu.trials import REPLY_MARK, NotTriedError
from jaxinfer.backends.route import Route
from jaxinfer.bench import lookup_cases  # noqa: F401 (importing it registers its cases)
from jaxinfer.bench.kernel_cases import TREE, cases_for
from jaxinfer.bench.steps import seconds_of_rounds
from jaxinfer.errors import first_line

# Each row count compiles to its own kernel. The engine's batches, trees and chunks are powers of two, and so are
# their products.
ROW_COUNTS = (1, 2, 4, 8, 16, 32, 64, 128, 256, 512)
INTERPRETED_ROW_COUNTS = (1, 16, 40)

# The limit of max |error| / max |value|, by kernel name or dtype. Any other gets `_ROUNDED_TOLERANCE`.
_TOLERANCES = {"float32": 1e-4, "scaled-dot": 0.3}
_ROUNDED_TOLERANCE = 2e-2
_BEYOND_THE_CACHE = 2**27  # bytes of timed inputs, enough to overflow a GPU's L2 cache
_MOST_COPIES = 8


class TrialOutcome(NamedTuple):
    """A kernel's error against the reference, whether it was batch invariant, and its time."""

    error: float
    same_bits: bool
    seconds: float
    slowest_seconds: float


def tolerance_for(operation: Operation, kernel: Kernel) -> float:
    return _TOLERANCES.get(kernel.name) or _TOLERANCES.get(getattr(operation, "dtype", "float32"), _ROUNDED_TOLERANCE)


def compile_trial(
    operation: Operation, route: Route, counts: Sequence[int], *, is_timed: bool = False
) -> Callable[[], TrialOutcome]:
    """Compiles the route's kernel and the reference for each row count. Returns a function that runs the trial.

    Unless `is_timed`, each case runs only once.
    """
    cases = cases_for(operation, counts)
    # The tree's case is timed, on several copies of its inputs, so that neither the GPU's cache nor the cost of one
    # launch decides the result.
    timed_case = cases[0 if isinstance(operation, Lookup) or TREE not in counts else counts.index(TREE)]
    input_bytes = sum(leaf.nbytes for leaf in jax.tree.leaves(timed_case.arguments))
    timed_copies = int(np.clip(_BEYOND_THE_CACHE // input_bytes, 1, _MOST_COPIES)) if is_timed else 1
    copies = [timed_copies if case is timed_case else 1 for case in cases]

    def compile_case(route: Route, case: Any, count: int) -> Any:
        def program(argument_sets: list[tuple[Any, ...]]) -> list[jax.Array]:
            return [case.run(route, *arguments) for arguments in argument_sets]

        return jax.jit(program).lower([case.arguments] * count).compile()

    programs = [compile_case(route, case, count) for case, count in zip(cases, copies, strict=True)]
    with _failures_as_not_tried():
        references = [compile_case(Route(), case, 1) for case in cases]

    def run() -> TrialOutcome:
        errors = []
        shared_token_outputs = []
        round_seconds = [0.0]
        for case, count, program, reference in zip(cases, copies, programs, references, strict=True):
            with _failures_as_not_tried():
                arguments = [jax.device_put(case.arguments, may_alias=False) for _ in range(count)]
                expected = np.asarray(reference(arguments[:1])[0], np.float32)
            actual = np.asarray(program(arguments)[0], np.float32)
            errors.append(np.abs(actual - expected).max() / np.abs(expected).max())
            shared_token_outputs.append(actual[-1])
            if case is timed_case and is_timed:
                round_seconds = [
                    seconds / count for seconds in seconds_of_rounds(functools.partial(program, arguments), 10)
                ]
        same_bits = all(np.array_equal(shared_token_outputs[0], other) for other in shared_token_outputs)
        return TrialOutcome(float(np.max(errors)), same_bits, min(round_seconds), max(round_seconds))

    return run


@contextlib.contextmanager
def _failures_as_not_tried() -> Iterator[None]:
    """Turns a failure of the reference into `NotTriedError`, so that the kernel is not blamed.

    Any `RuntimeError` counts, as XLA and cuBLAS have many ways to say that GPU memory is full.
    """
    try:
        yield
    except RuntimeError as error:
        raise NotTriedError(f"the reference failed: {first_line(error)}") from error


def _follow_parent(may_run: threading.Event) -> None:
    """Sets `may_run` when the parent writes to stdin. Exits at once if the parent is gone, to free the GPU."""
    while os.read(sys.stdin.fileno(), 1):
        may_run.set()
    os._exit(1)


def main() -> None:
    def reply(**fields: Any) -> None:
        print(f"\n{REPLY_MARK}{json.dumps(fields)}", flush=True)

    may_run = threading.Event()
    threading.Thread(target=_follow_parent, args=[may_run], daemon=True).start()
    job = json.loads(sys.argv[1])
    operation = from_json(job["operation"])
    card = Card(*job["card"])
    kernel = Kernel.from_json(job["kernel"])
    try:
        jax.config.update("jax_cuda_visible_devices", str(job["device"]))
        if not card.interpret and jax.default_backend() != "gpu":
            raise RuntimeError("JAX cannot open the card; is it in exclusive mode?")
        jax.block_until_ready(jax.device_put(np.zeros(1)))
        reply()
        counts = INTERPRETED_ROW_COUNTS if card.interpret else ROW_COUNTS
        run = compile_trial(operation, kernel.route(card), counts, is_timed=not card.interpret)
        reply()
        may_run.wait()
        outcome = run()
    except NotTriedError as error:
        reply(not_tried=str(error))
        return
    except Exception as error:  # Pallas, XLA and the driver raise many kinds
        reply(fault="out of memory" if isinstance(error, MemoryError) else first_line(error))
        return
    if outcome.error <= tolerance_for(operation, kernel):
        reply(**outcome._asdict())
    else:
        reply(fault=f"it is wrong by {outcome.error:.1e}")


if __name__ == "__main__":
    main()
