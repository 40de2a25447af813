"""LoRA's factors, as routes take them."""

from typing import Any, NamedTuple


class Factors(NamedTuple):
    """The two thin matrices whose product is added to a weight. With several adapters, each has a first axis more."""

    a: Any  # [rank, inputs]
    b: Any  # [outputs, rank]


class PackedFactors(NamedTuple):
    """Several adapters' factors for a stacked matrix, laid out for a kernel that skips their padding.

    A segment is the outputs of one of the stacked matrices. It uses only a span of the width, and b is zero elsewhere.
    """

    a: Any  # [adapters, width, inputs]
    b: Any  # [adapters, width, outputs]
    spans: Any  # int32 [adapters, segments, 2]: where each begins and ends
    segment_ends: Any  # int32 [segments]: the output after each segment's last
