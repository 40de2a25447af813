import pytest

from jaxinfer.kv_cache.allocator import PageAllocator, extend_keys


def keys_of(tokens):
    extend_keys(keys := [], tokens)
    return keys


def test_a_key_stands_for_a_full_page_and_all_before_it():
    first = keys_of([1] * 16 + [2] * 31)
    other = keys_of([3] * 16 + [2] * 16)
    assert len({*first, *other}) == len(first + other) == 4
    assert keys_of([1] * 16 + [3] * 16)[0] == first[0]


def test_free_pages_go_first_and_then_the_end_of_the_least_recent_sequence():
    allocator = PageAllocator(5)
    old = allocator.take(2)
    new = allocator.take(2)
    for page in old + new:
        allocator.publish(page, bytes([page]))
    allocator.release(new)
    allocator.release(old)
    allocator.release([allocator.acquire(bytes([page])) for page in new])
    assert allocator.take(4) == [4, *old[::-1], new[1]]
    assert [allocator.acquire(bytes([page])) for page in old + new] == [None, None, new[0], None]


def test_pages_cannot_be_released_twice_or_taken_from_their_holders():
    allocator = PageAllocator(4)
    pages = allocator.take(2)
    with pytest.raises(ValueError, match="2 are available"):
        allocator.take(3)
    allocator.release(pages)
    with pytest.raises(ValueError, match="held"):
        allocator.release(pages)
