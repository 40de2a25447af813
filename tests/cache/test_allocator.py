import pytest
from hypothesis import given
from hypothesis import strategies as st

from jaxinfer.cache.allocator import PageAllocator


@given(st.lists(st.integers(-5, 9)))
def test_every_page_is_free_or_held_once(moves):
    allocator, holdings = PageAllocator(20), []
    for move in moves:
        if move > allocator.free:
            with pytest.raises(ValueError, match="free"):
                allocator.take(move)
        elif move >= 0:
            holdings.append(allocator.take(move))
        elif holdings:
            allocator.release(holdings.pop(move % len(holdings)))
    assert sorted(sum(holdings, allocator.take(allocator.free))) == list(range(20))


def test_a_page_cannot_be_released_twice():
    allocator = PageAllocator(4)
    pages = allocator.take(2)
    allocator.release(pages)
    with pytest.raises(ValueError, match="held"):
        allocator.release(pages)
