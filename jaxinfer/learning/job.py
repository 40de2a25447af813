"""One round of training, as a process of its own. XLA cannot interrupt a step, but a process can be suspended."""

import contextlib
import os
import pickle
import signal
import subprocess
import sys
import tempfile
from collections.abc import Callable
from dataclasses import dataclass, replace
from pathlib import Path
from types import SimpleNamespace
from typing import Any, NamedTuple, Self, TypeVar

import jax

from jaxinfer.backends.route import Route
from jaxinfer.errors import ModelError
from jaxinfer.learning.adapter import Adapter, Learnable, network_of, with_network
from jaxinfer.learning.samples import Sample
from jaxinfer.models.model import Model
from jaxinfer.models.weights import Params
from jaxinfer.quant.arrays import Quantized
from jaxinfer.spec.hidden_state import HiddenStateDrafter

Tree = TypeVar("Tree")

NICENESS = 19  # the lowest priority
_FIRST_TO_BE_KILLED = "1000"


@dataclass(frozen=True)
class Job:
    """Everything that a round needs, with its arrays on the host."""

    drafter: Learnable  # from `portable_drafter`
    adapter: Adapter | None  # that earlier rounds have learned
    samples: list[Sample]
    held_out: list[Sample]
    steps: int
    seed: int


class Result(NamedTuple):
    adapter: Adapter
    record: dict[str, Any]  # the trainer's


def portable_drafter(drafter: Learnable, target: Model, before_each_weight: Callable[[], None]) -> Learnable:
    """The drafter on the host and on the `xla` route, with whatever it borrows from the target."""
    route = network_of(drafter).route
    drafter = _unpacked(with_network(drafter, _on_xla(network_of(drafter))), route, before_each_weight)
    if not isinstance(drafter, HiddenStateDrafter):
        return drafter
    tables = Params(target.params.embedding, (), target.params.final_norm, target.params.head)
    return drafter.borrowing(_unpacked(_on_xla(replace(target, params=tables)), target.route, before_each_weight))


def _on_xla(model: Model) -> Model:
    return replace(model, route=Route(), kv_dtype=None, files=None)


def _unpacked(weights: Tree, route: Route, before_each_weight: Callable[[], None]) -> Tree:
    def unpack(weight: Any) -> Any:
        before_each_weight()
        weight = jax.device_get(weight)
        return route.unpack(weight) if isinstance(weight, Quantized) else weight

    return jax.tree.map(unpack, weights, is_leaf=lambda node: isinstance(node, Quantized))


class TrainingProcess:
    """Runs a job in `jaxinfer.train.online`. The process starts suspended, and is killed when the block ends."""

    def __init__(self, job: Job, folder: Path, before_each_write: Callable[[], None]) -> None:
        """The job holds users' text, so its files are in the private `folder`, and have no names there."""
        with contextlib.ExitStack() as on_error:
            job_file, self._result_file, self._log_file = (
                on_error.enter_context(tempfile.TemporaryFile(dir=folder)) for _ in range(3)
            )

            def write(data: bytes) -> int:
                before_each_write()
                return job_file.write(data)

            pickle.dump(job, SimpleNamespace(write=write), pickle.HIGHEST_PROTOCOL)
            job_file.seek(0)
            descriptors = job_file.fileno(), self._result_file.fileno()
            self._process = subprocess.Popen(
                [sys.executable, "-P", "-m", "jaxinfer.train.online", *map(str, descriptors)],
                stdin=subprocess.PIPE,  # the process ends when this pipe closes, as it does if we are killed
                stdout=self._log_file,
                stderr=subprocess.STDOUT,
                pass_fds=descriptors,
                env=os.environ | {"PYTHONPATH": os.pathsep.join(sys.path), "XLA_PYTHON_CLIENT_PREALLOCATE": "false"},
                process_group=0,  # out of Ctrl-C's reach. The system also ends a suspended group whose parent is gone
            )
            self._open = on_error.pop_all()
        self._open.enter_context(self._process)
        self.suspend()
        with contextlib.suppress(OSError):  # only Linux lets us say who is killed if memory runs out
            os.setpriority(os.PRIO_PROCESS, self._process.pid, NICENESS)
            Path(f"/proc/{self._process.pid}/oom_score_adj").write_text(_FIRST_TO_BE_KILLED)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        with self._open:
            self._process.kill()

    def suspend(self) -> None:
        self._process.send_signal(signal.SIGSTOP)

    def resume(self) -> None:
        self._process.send_signal(signal.SIGCONT)

    @property
    def has_ended(self) -> bool:
        return self._process.poll() is not None

    def result(self) -> Result:
        """The result of a process that has ended. Raises `ModelError` if the training failed."""
        if (status := self._process.returncode) < 0:
            raise ModelError(f"signal {-status} ended the training process; memory may have run out")
        if status:
            self._log_file.seek(0)
            lines = self._log_file.read().decode(errors="replace").splitlines()
            raise ModelError(f"the training process failed: {''.join(lines[-1:]):.300}")
        self._result_file.seek(0)
        return pickle.load(self._result_file)
