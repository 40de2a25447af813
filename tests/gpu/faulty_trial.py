"""A trial's process, in which the Mosaic RoPE kernel has the fault that the first argument names."""

import os
import signal
import sys
import time

import jax

from jaxinfer.bench import kernel_trial
from pallas_kernels import mosaic

fault = sys.argv.pop(1)
sound = mosaic.split_heads


def faulty(qkv, *arguments, **options):
    if fault == "refuse":
        raise NotImplementedError("too large\nfor shared memory")
    if fault in ("no memory", "card is full"):
        raise MemoryError if fault == "no memory" else RuntimeError("INTERNAL: CUDA_ERROR_OUT_OF_MEMORY")
    if fault == "killed":  # as Linux does when memory runs out
        os.kill(os.getpid(), signal.SIGKILL)
    if fault == "abort":  # the compiler
        os.abort()
    if fault in ("crash", "hang"):  # the kernel, once it runs
        jax.debug.callback(os.abort if fault == "crash" else lambda: time.sleep(600))
    factor = {"wrong": 1.1, "nan": float("nan"), "other bits": 1 + len(qkv) * 2**-22}.get(fault, 1)
    return sound(qkv * factor, *arguments, **options)


mosaic.split_heads = faulty
kernel_trial.main()
