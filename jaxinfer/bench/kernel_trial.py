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
from jaxinfer.bench import lookup_cases  # noqa: F401 (it registers them)
from jaxinfer.bench.kernel_cases import TREE, cases_for
from jaxinfer.bench.steps import seconds_of_rounds
from jaxinfer.errors import first_line

# Each is a kernel of its own. The engine's batches, trees and chunks are powers of two, and so are their products.
ROW_COUNTS = (1, 2, 4, 8, 16, 32, 64, 128, 256, 512)
INTERPRETED_ROW_COUNTS = (1, 16, 40)

_TOLERANCES = {"float32": 1e-4, "scaled-dot": 0.3}  # of the largest error, against the largest value; otherwise:
_ROUNDED_TOLERANCE = 2e-2
_BEYOND_THE_CACHE = 2**27  # bytes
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
    """Returns the function that runs it, for those numbers of rows. Unless it is timed, it runs each only once."""
    cases = cases_for(operation, counts)
    # The tree is timed, on copies of its inputs, so that neither the card's cache nor one launch decides.
    timed = cases[0 if isinstance(operation, Lookup) or TREE not in counts else counts.index(TREE)]
    size = sum(leaf.nbytes for leaf in jax.tree.leaves(timed.arguments))
    timed_copies = int(np.clip(_BEYOND_THE_CACHE // size, 1, _MOST_COPIES)) if is_timed else 1
    copies = [timed_copies if case is timed else 1 for case in cases]

    def compiled(route: Route, case: Any, count: int) -> Any:
        def program(argument_sets: list[tuple[Any, ...]]) -> list[jax.Array]:
            return [case.run(route, *arguments) for arguments in argument_sets]

        return jax.jit(program).lower([case.arguments] * count).compile()

    programs = [compiled(route, case, count) for case, count in zip(cases, copies, strict=True)]
    with _blaming_no_kernel():
        references = [compiled(Route(), case, 1) for case in cases]

    def run() -> TrialOutcome:
        errors = []
        shared = []
        rounds = [0.0]
        for case, count, program, reference in zip(cases, copies, programs, references, strict=True):
            with _blaming_no_kernel():
                arguments = [jax.device_put(case.arguments, may_alias=False) for _ in range(count)]
                expected = np.asarray(reference(arguments[:1])[0], np.float32)
            actual = np.asarray(program(arguments)[0], np.float32)
            errors.append(np.abs(actual - expected).max() / np.abs(expected).max())
            shared.append(actual[-1])
            if case is timed and is_timed:
                rounds = [seconds / count for seconds in seconds_of_rounds(functools.partial(program, arguments), 10)]
        same_bits = all(np.array_equal(shared[0], other) for other in shared)
        return TrialOutcome(float(np.max(errors)), same_bits, min(rounds), max(rounds))

    return run


@contextlib.contextmanager
def _blaming_no_kernel() -> Iterator[None]:
    """XLA and cuBLAS have many ways to say that the card is full."""
    try:
        yield
    except RuntimeError as error:
        raise NotTriedError(f"the reference failed: {first_line(error)}") from error


def _follow_parent(may_run: threading.Event) -> None:
    """A line from the parent gives this process its turn. If the parent is gone, the card must be free at once."""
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
