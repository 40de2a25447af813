"""The length of two sequences' common prefix."""

import itertools
import operator
from collections.abc import Iterable


def common_prefix_length(first: Iterable[object], second: Iterable[object]) -> int:
    return sum(itertools.takewhile(bool, map(operator.eq, first, second)))
