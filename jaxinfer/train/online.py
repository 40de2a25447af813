"""The process that trains a drafter for one round of `--learn`. `jaxinfer.learning.job` starts it."""

import ctypes
import math
import os
import pickle
import signal
import sys
import threading

import jax

from jaxinfer.host import cache_folder
from jaxinfer.learning.job import Job, Result
from jaxinfer.train.online_objectives import objective_for
from jaxinfer.train.options import Training
from jaxinfer.train.trainer import train

LEARNING_RATE = 3e-4

_PR_SET_PDEATHSIG = 1


def run_job(job: Job) -> Result:
    objective = objective_for(job)
    samples = [objective.prepare(sample) for sample in job.samples]
    held_out = [objective.prepare(sample) for sample in job.held_out]
    options = Training(steps=job.steps, learning_rate=LEARNING_RATE, batch=1, seed=job.seed)
    params, record = train(objective, samples, held_out, options, math.inf, None, lambda done, total: None)
    return Result(jax.device_get(objective.adapter(params, objective.fixed)), record)


def _exit_with_the_server() -> None:
    def exit_at_end_of_input() -> None:
        os.read(sys.stdin.fileno(), 1)  # the server writes nothing, so this returns when the pipe closes
        os._exit(1)

    threading.Thread(target=exit_at_end_of_input, daemon=True).start()
    if sys.platform == "linux":  # this also works while the process is suspended
        ctypes.CDLL(None).prctl(_PR_SET_PDEATHSIG, signal.SIGKILL)


def main(job_descriptor: int, result_descriptor: int) -> None:
    _exit_with_the_server()
    jax.config.update("jax_traceback_filtering", "off")  # so that the log ends with the error itself
    if jax.config.jax_compilation_cache_dir is None:  # type: ignore[attr-defined]
        jax.config.update("jax_compilation_cache_dir", str(cache_folder() / "xla"))  # each round has the same programs
    with open(job_descriptor, "rb") as job_file:
        job = pickle.load(job_file)
    with open(result_descriptor, "wb") as result_file:
        pickle.dump(run_job(job), result_file)


if __name__ == "__main__":
    main(*map(int, sys.argv[1:]))
