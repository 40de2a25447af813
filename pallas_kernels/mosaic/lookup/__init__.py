"""Drafting by n-gram lookup. One kernel grows a tree, and two kernels update the tables.

In XLA, the same work takes hundreds of tiny launches.
"""

from pallas_kernels.mosaic.lookup.learn import Verified, learn_successors
from pallas_kernels.mosaic.lookup.tables import Contexts, Settings, Table
from pallas_kernels.mosaic.lookup.tree import DraftTree, Limits, grow_tree, new_tree

__all__ = [
    "Contexts",
    "DraftTree",
    "Limits",
    "Settings",
    "Table",
    "Verified",
    "grow_tree",
    "learn_successors",
    "new_tree",
]
