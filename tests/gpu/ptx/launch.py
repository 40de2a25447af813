"""Finds how a kernel is launched, by evaluating the straight-line LLVM that Mosaic generates for the host."""

import itertools
import math
import re
from typing import NamedTuple

from tests.gpu.ptx.faults import Fault, require
from tests.gpu.ptx.memory import buffer_address

_ELEMENT_BYTES = {1: 1, 2: 2, 3: 4, 4: 8, 5: 2, 6: 4, 7: 2, 9: 4, 10: 8}  # by Mosaic's code for a tensor map's type


class TensorMap(NamedTuple):
    """What the TMA unit knows of an array. The slowest axis comes first, and strides count elements."""

    base: int
    element_bytes: int
    sizes: tuple[int, ...]
    strides: tuple[int, ...]
    box: tuple[int, ...]
    swizzle: int  # bytes; 16 is none

    def check(self):
        """The rules of cuTensorMapEncodeTiled."""
        row_bytes = self.box[-1] * self.element_bytes
        require(len(self.box) <= 5 and max(self.box) <= 256, f"a tensor map cannot have the box {self.box}")
        require(row_bytes % 16 == 0, "a tensor map's box must have rows of a multiple of 16 bytes")
        require(self.swizzle in (16, row_bytes), "a swizzled box must have rows as wide as the swizzle")
        aligned = [self.base, *(stride * self.element_bytes for stride in self.strides[:-1])]
        require(all(value % 16 == 0 for value in aligned), "a tensor map's base and strides must be multiples of 16")


class Launch(NamedTuple):
    grid: tuple[int, int, int]  # in blocks
    cluster: tuple[int, int, int]
    threads: int  # of a block
    shared_bytes: int
    parameters: list[int]  # the address of each in `host_memory`
    host_memory: dict  # by address: an integer, or a tensor map

    @property
    def blocks(self):
        return math.prod(self.grid)


def read_launch(llvm, buffers):
    """`buffers` has the index of the global buffer that each of the call's operands, and then results, is in."""
    signature, *lines = llvm.split("\ndefine ")[1].splitlines()
    host = _Host(re.findall(r"%\d+", signature), buffers)
    for line in lines:
        if launch := host.evaluate(line):
            return launch
    raise Fault("the host's code launches nothing")


class _Host:
    def __init__(self, arguments, buffers):
        self.values = dict.fromkeys(arguments) | {arguments[-1]: 0}  # the last points to the buffers' addresses
        self.memory = {8 * place: buffer_address(index) for place, index in enumerate(buffers)}
        self.allocations = itertools.count(1 << 20, 1 << 16)

    def value(self, typed):
        word = typed.split()[-1]
        if word in ("undef", "poison"):
            return {}
        return self.values[word] if word.startswith("%") else int(word)

    def evaluate(self, line):
        line = re.sub(r", (align|!dbg) .*", "", line)
        line = re.sub(r"\{[^}]*\}", "struct", line)
        result, operation, rest = re.match(r"\s*(?:(%\w+) = )?(\w+)(.*)", line).groups()
        arguments = rest.split(",")
        match operation:
            case "alloca":
                self.values[result] = next(self.allocations)
            case "load" if size := re.match(r" \[(\d+) x i8\]", rest):  # all of the tensor maps at once
                start = self.value(arguments[1])
                self.values[result] = [self.memory.get(start + offset) for offset in range(int(size[1]))]
            case "store" if rest.startswith(" ["):
                self.memory |= enumerate(self.value(arguments[0]), self.value(arguments[1]))
            case "load":
                self.values[result] = self.memory[self.value(arguments[1])]
            case "store":
                self.memory[self.value(arguments[1])] = self.value(arguments[0])
            case "getelementptr":  # of a struct, only the pointers at its start are addressed
                stride = {"i8": 1, "i32": 4, "i64": 8, "ptr": 8, "struct": 8}[arguments[0].split()[-1]]
                self.values[result] = self.value(arguments[1]) + stride * self.value(arguments[-1])
            case "insertvalue":
                self.values[result] = self.value(arguments[0]) | {tuple(arguments[2:]): self.value(arguments[1])}
            case "extractvalue":
                self.values[result] = self.value(arguments[0])[tuple(arguments[1:])]
            case "add":
                self.values[result] = self.value(arguments[0]) + self.value(arguments[1])
            case "mul":
                self.values[result] = self.value(arguments[0]) * self.value(arguments[1])
            case "ptrtoint" | "inttoptr":
                self.values[result] = self.value(rest.split(" to ")[0])
            case "call":
                function, arguments = re.search(r"@(\w+)\((.*)\)", rest).groups()
                functions = {
                    "mosaic_gpu_init_tma_desc": self.make_tensor_map,
                    "mosaic_gpu_build_kernel_spec": self.launch,
                    "mosaic_gpu_launch_kernel": self.launch,  # before JAX 0.12
                }
                return functions[function](*map(self.value, arguments.split(",")))
            case _:
                raise Fault(f"unknown instruction of the host: {line}")
        return None

    def array(self, address, count):
        return tuple(self.memory[address + 8 * index] for index in range(count))

    def make_tensor_map(self, address, base, element_type, rank, sizes, strides, swizzle, box):
        arrays = (self.array(pointer, rank) for pointer in (sizes, strides, box))
        self.memory[address] = TensorMap(base, _ELEMENT_BYTES[element_type], *arrays, swizzle)
        self.memory[address].check()

    def launch(self, _, *arguments):
        grid = arguments[0:3]
        cluster = arguments[3:6]
        block = arguments[6:9]
        shared_bytes, overlaps_last_launch, _, parameters = arguments[9:13]
        require(not overlaps_last_launch, "programmatic dependent launch is not supported")
        addresses = itertools.takewhile(bool, map(self.memory.get, itertools.count(parameters, 8)))
        require(block[1:] == (1, 1) and block[0] % 128 == 0, "a block must be a row of whole warpgroups")
        cluster = tuple(max(size, 1) for size in cluster)
        return Launch(grid, cluster, block[0], shared_bytes, list(addresses), self.memory)
