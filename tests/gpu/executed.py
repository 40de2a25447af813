"""Runs JAX programs on the CPU, with each Mosaic kernel compiled for a card and its PTX executed."""

import contextlib
import functools
import gc
import math
import re
from concurrent.futures import ThreadPoolExecutor
from typing import NamedTuple
from unittest import mock

import jax
import numpy as np
from jax.experimental.pallas import mosaic_gpu as plgpu

from scripts.gpu.cross_compile import CARDS, Kernel, compile_with_kernels, lower_for
from tests.gpu import ptx
from tests.gpu.ptx.memory import UNWRITTEN

_REGISTERS = 2**16  # of a multiprocessor
_LARGEST_GRID = 2**31 - 1, 2**16 - 1, 2**16 - 1
_LARGEST_CLUSTER = 8

# XLA's threads flush subnormal numbers to zero, and pass that on to the threads that they start. A GPU keeps them.
_THREAD = ThreadPoolExecutor(1)
_THREAD.submit(int).result()

_COMPILED = {}  # by the hash of the kernel, which Mosaic compiles and dumps only once in a process


class Launched(NamedTuple):
    kernel: Kernel
    launch: ptx.Launch
    counts: ptx.Counts


def launch_problems(card, kernel, launch):
    """What would keep that card from starting the launch."""
    static_bytes = 16  # Mosaic declares one aligned byte
    registers = launch.threads * math.ceil(kernel.registers / 8) * 8  # they are allotted in eights
    limits = {
        "bytes of shared memory": (launch.shared_bytes + static_bytes, card.shared_bytes),
        "registers": (registers, _REGISTERS),
        "blocks in a cluster": (math.prod(launch.cluster), _LARGEST_CLUSTER if card.capability >= 90 else 1),
    }
    for axis, size, largest in zip("xyz", launch.grid, _LARGEST_GRID, strict=True):
        limits[f"blocks along {axis}"] = size, largest
    return [
        f"{kernel.name} needs {needed} {what}, and the {card.name} has {most}"
        for what, (needed, most) in limits.items()
        if needed > most
    ]


@contextlib.contextmanager
def executing(card, *, without=None):
    """Yields the list of the launches so far. It raises `ptx.Fault`, also for a launch that does not fit the card.

    `without` deletes the instructions that match it, to see that they are missed.
    """
    session = _Session(CARDS[card], without)
    with (
        mock.patch.object(plgpu, "kernel", functools.partial(session.kernel, plgpu.kernel)),
        mock.patch(
            "jaxinfer.backends.gpu.mosaic.call_lowered", lambda run, *arrays, **options: run(*arrays, **options)
        ),
    ):
        jax.clear_caches()
        try:
            yield session.launches
        finally:
            jax.clear_caches()
            if session.fault:  # XLA has wrapped it in an error of its own
                raise session.fault


class _Session:
    def __init__(self, card, without):
        self.card = card
        self.without = without
        self.launches = []
        self.fault = None

    def kernel(self, make_kernel, *settings, **options):
        """Stands in for `plgpu.kernel`."""
        return functools.partial(self._call, make_kernel(*settings, **options))

    def _call(self, kernel_function, *arguments):
        leaves, tree = jax.tree.flatten(arguments)
        refs = [index for index, leaf in enumerate(leaves) if isinstance(leaf, jax.Ref)]
        arrays = [leaf[...] if index in refs else leaf for index, leaf in enumerate(leaves)]

        def alone(*arrays):
            leaves = [jax.new_ref(array) if index in refs else array for index, array in enumerate(arrays)]
            results = kernel_function(*jax.tree.unflatten(tree, leaves))
            return results, [jax.freeze(leaves[index]) for index in refs]

        shapes = [_shape_of(array) for array in arrays]
        lowered = lower_for(self.card, jax.jit(alone, keep_unused=True), *shapes)
        result_shapes, result_tree = jax.tree.flatten(jax.tree.map(_shape_of, lowered.out_info[0]))
        run = self._prepare(lowered, len(arrays), len(result_shapes), refs)

        def callback(*arrays):
            inputs = [np.array(array) if index in refs else np.asarray(array) for index, array in enumerate(arrays)]
            results = [_unwritten(shape) for shape in result_shapes]
            run(inputs + results)
            return results, [inputs[index] for index in refs]

        results, changed = jax.pure_callback(callback, (result_shapes, [shapes[index] for index in refs]), *arrays)
        for index, array in zip(refs, changed, strict=True):
            leaves[index][...] = array
        return jax.tree.unflatten(result_tree, results)

    def _prepare(self, lowered, inputs, results, refs):
        """Returns a function of the buffers: the inputs, and then the results."""
        [(operands, key)] = re.findall(r'@mosaic_gpu_v2\((.*?)\).*kernel_hash = "(.*?)"', lowered.as_text())
        if (self.card, key) not in _COMPILED:
            [_COMPILED[self.card, key]] = compile_with_kernels(lowered)[1]
        kernel = _COMPILED[self.card, key]

        writable = [*range(inputs, inputs + results), *refs]
        operands = [int(operand.removeprefix("%arg")) for operand in operands.split(", ")]
        launch = ptx.read_launch(kernel.host_llvm, operands + writable)
        if problems := launch_problems(self.card, kernel, launch):
            raise ptx.Fault("; ".join(problems))
        code = ptx.parse(_deleted(self.without, kernel.ptx) if self.without else kernel.ptx)

        def run(buffers):
            try:
                counts = _THREAD.submit(ptx.execute, code, launch, buffers, writable).result()
            except ptx.Fault as fault:
                self.fault = self.fault or ptx.Fault(f"{kernel.name}: {fault}")
                raise
            self.launches.append(Launched(kernel, launch, counts))
            gc.collect(1)  # the executor's state is large and has cycles, and the tests collect rarely

        return run


def _deleted(pattern, text):
    """Takes the matches out of PTX, each with its guard and to the end of its line."""
    return re.sub(rf"(@\S+\s+)?(?:{pattern}).*", "", text)


def _shape_of(array):
    return jax.ShapeDtypeStruct(array.shape, array.dtype)


def _unwritten(shape):
    return np.full(shape.size * shape.dtype.itemsize, UNWRITTEN, np.uint8).view(shape.dtype).reshape(shape.shape)
