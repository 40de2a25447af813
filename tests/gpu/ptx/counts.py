"""What a launch did, in the terms that decide its speed."""

import re
from dataclasses import dataclass, field
from typing import NamedTuple

_KINDS = {
    "instructions": r"",
    "barriers": r"bar\.sync|barrier\.cluster\.wait|mbarrier\.try_wait",
    "full_waits": r"(wgmma|cp\.async)\.wait_group\S* 0$",
    "global_loads": r"ld\.(?!shared|param)",
}


class Executed(NamedTuple):
    """Instructions of several kinds, each counted once for a warpgroup that runs it."""

    instructions: int
    barriers: int  # where a warpgroup may wait for another warp or for a copy
    full_waits: int  # for all of its `wgmma`s, or all of its `cp.async` copies
    global_loads: int  # into registers, and so outside the pipeline


@dataclass
class Counts:
    read_bytes: int = 0  # from global memory, by all blocks; the L2 cache may serve the repeats
    distinct_bytes: int = 0  # the same with no repeats, in sectors of 32 bytes
    written_bytes: int = 0
    tensor_operations: int = 0  # two for each multiply-add
    executed: Executed | None = None  # by all warpgroups
    step: Executed | None = None  # the most in a warpgroup's turn of the innermost loop around the tensor cores
    executions: list[int] = field(default_factory=list, repr=False)  # of each instruction

    def summarize(self, code):
        self.executed = _by_kind(code, dict(enumerate(self.executions)))
        loops = [loop for loop in _loops(code) if any("mma" in code.instructions[index].name for index in loop)]
        if loops:
            self.step = _by_kind(code, {index: 1 for index in min(loops, key=len) if self.executions[index]})


def _by_kind(code, executions):
    texts = {index: re.sub(r"^@\S+ ", "", code.instructions[index].text) for index in executions}

    def count(pattern):
        return sum(times for index, times in executions.items() if re.match(pattern, texts[index]))

    return Executed(**{kind: count(pattern) for kind, pattern in _KINDS.items()})


def _loops(code):
    """The places of each loop's instructions. The compiler may lay out its blocks in any order."""
    successors = [_successors(code, index) for index in range(len(code.instructions))]
    predecessors = [[] for _ in successors]
    for index, following in enumerate(successors):
        for place in following:
            predecessors[place].append(index)

    bodies = {}
    for last, head in _back_edges(successors):
        body = bodies.setdefault(head, {head})
        waiting = [last]
        while waiting:
            index = waiting.pop()
            if index not in body:
                body.add(index)
                waiting += predecessors[index]
    return list(bodies.values())


def _successors(code, index):
    instruction = code.instructions[index]
    places = [code.labels[instruction.operands[0]]] if instruction.name == "bra" else []
    if instruction.guard or instruction.name not in ("bra", "ret"):
        places.append(index + 1)
    return places


def _back_edges(successors):
    """By a depth-first search: the jumps to an instruction that is still on the search's path."""
    seen = {0}
    path = {0: iter(successors[0])}
    while path:
        index = next(reversed(path))
        place = next(path[index], None)
        if place is None:
            del path[index]
        elif place in path:
            yield index, place
        elif place not in seen:
            seen.add(place)
            path[place] = iter(successors[place])
