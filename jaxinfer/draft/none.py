"""Plain decoding: a tree of one node."""

from typing import NamedTuple, Self

from jaxinfer.decode.sequences import Sequences
from jaxinfer.decode.tree import Tree
from jaxinfer.decode.verify import Verdict


class NoDrafter(NamedTuple):
    def propose(self, sequences: Sequences) -> Tree:
        return Tree.root(sequences.last_tokens)

    def observe(self, sequences: Sequences, tree: Tree, verdict: Verdict) -> Self:
        return self
