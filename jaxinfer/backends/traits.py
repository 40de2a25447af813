"""What a route tells the scheduler and the decoding loop about its device."""

from dataclasses import dataclass


@dataclass(frozen=True, kw_only=True)
class RouteTraits:
    """The facts about a route that decide how work is scheduled. No trait changes the tokens that are generated."""

    # About how many rows a matmul takes before it is bound by arithmetic, and not by reading weights.
    free_rows: int = 32
    # Whether rows of padding cost nothing.
    skips_dead_rows: bool = False
    # Whether the device stands idle at each branch or loop that depends on data.
    branches_wait_for_host: bool = False
    # The sizes that a chunk of a prompt is padded to, in rising order.
    prefill_chunks: tuple[int, ...] = (32, 128, 512)
    # The sizes that an encoder's pass is padded to, in tokens and in rising order. Only a longer text takes more.
    encoder_passes: tuple[int, ...] = (128, 512, 2048)
    # Whether prompts and decoding requests share passes, as a small pass costs nearly as much as a full pass.
    mixes_passes: bool = False
    # Whether the next run starts before the host has read the last run. On a CPU, they would compete for cores.
    runs_ahead: bool = False
    default_batch: int = 8
    # The number of nodes that each row's draft tree can still have in a large batch.
    fewest_tree_nodes: int = 2
    # Whether kernels run in Pallas's interpreter. A pass then takes minutes, which says nothing of a device's speed.
    is_interpreted: bool = False


GPU_TRAITS = RouteTraits(
    branches_wait_for_host=True, mixes_passes=True, runs_ahead=True, default_batch=32, fewest_tree_nodes=4
)
