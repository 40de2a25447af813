"""LoRA's factors, as routes take them."""

from typing import Any, NamedTuple


class Factors(NamedTuple):
    """The two low-rank matrices whose product is added to a weight. Several adapters stack on an extra first axis."""

    a: Any  # [rank, inputs]
    b: Any  # [outputs, rank]


class PackedFactors(NamedTuple):
    """Several adapters' factors for a stacked matrix, laid out for a kernel that skips their padding.

    A segment is the outputs of one of the stacked matrices. Each segment uses only a span of the width (the rank axis),
    and b is zero outside that span.
    """

    a: Any  # [adapters, width, inputs]
    b: Any  # [adapters, width, outputs]
    spans: Any  # int32 [adapters, segments, 2]: where each span begins and ends
    segment_ends: Any  # int32 [segments]: the index one past each segment's last output
