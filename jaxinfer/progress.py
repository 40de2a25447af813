"""The callbacks by which long jobs report their progress."""

import functools
from collections.abc import Callable, Iterable, Iterator
from typing import TypeVar

T = TypeVar("T")

Progress = Callable[[int, int], None]  # takes the work done so far, and its total
Stages = Callable[[str, int, int], None]  # takes the name of a stage, the work done in it, and its total


def stage(progress: Stages | None, name: str) -> Progress:
    return functools.partial(progress or (lambda *_: None), name)


def track(items: Iterable[T], total: int, progress: Progress | None) -> Iterator[T]:
    """Yields the items, and reports each as done when the next is asked for."""
    for done, item in enumerate(items, 1):
        yield item
        if progress:
            progress(done, total)
