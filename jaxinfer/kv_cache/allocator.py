"""Reference counts and the prefix index for the pages of a pool. The same allocator serves slots too."""

import hashlib
import heapq
from collections import Counter, OrderedDict
from collections.abc import Sequence

import numpy as np

from jaxinfer.kv_cache.paged import PAGE_SIZE

Key = bytes  # names a full page by its scope and all the tokens up to its end


def scope_of(salt: str | None, adapter: bytes = b"") -> bytes:
    """The prefix cache's scope for a cache salt and a LoRA adapter. Requests share no pages across scopes.

    With no salt and no adapter, the scope is empty.
    """
    scope = hashlib.sha256(b"cache_salt:" + salt.encode(errors="surrogatepass")).digest() if salt else b""
    return hashlib.sha256(b"lora:" + hashlib.sha256(adapter).digest() + scope).digest() if adapter else scope


def extend_keys(
    keys: list[Key], tokens: Sequence[int], scope: bytes = b"", changes: Sequence[tuple[int, bytes]] = ()
) -> None:
    """Appends to `keys` the prefix hash of each full page of `tokens` that has no key yet.

    The hash is SHA-256, so that no prompt can be crafted to collide with another.

    `changes` has the first position and the digest of each picture and intervention, which the tokens do not show.
    """
    for start in range(len(keys) * PAGE_SIZE, len(tokens) - PAGE_SIZE + 1, PAGE_SIZE):
        page = np.array(tokens[start : start + PAGE_SIZE], "<u4")
        starting = [b"%02d" % (first - start) + digest for first, digest in changes if 0 <= first - start < PAGE_SIZE]
        keys.append(hashlib.sha256((keys[-1] if keys else scope) + page.tobytes() + b"".join(starting)).digest())


class PageAllocator:
    """Hands out pages, counts their holders, and finds published pages by their prefix hash.

    Every page is free, held or idle. A published page is never written, and is idle, and may be evicted, once nobody
    holds it.
    """

    def __init__(self, pages: int) -> None:
        self.total = pages
        self._free = list(range(pages))  # a heap, so that a sequence's pages tend to adjoin
        self._holders: Counter[int] = Counter()
        self._idle: OrderedDict[int, None] = OrderedDict()  # the least recently used first
        self._pages: dict[Key, int] = {}
        self._keys: dict[int, Key] = {}

    @property
    def held(self) -> int:
        return len(self._holders)

    @property
    def idle(self) -> int:
        return len(self._idle)

    @property
    def available(self) -> int:
        return len(self._free) + len(self._idle)

    def take(self, count: int) -> list[int]:
        """Allocates `count` pages to write to. Idle pages are evicted when no page is free."""
        if count > self.available:
            raise ValueError(f"{count} pages were asked for, and {self.available} are available")
        pages = [heapq.heappop(self._free) if self._free else self._evict() for _ in range(count)]
        self._holders.update(pages)
        return pages

    def release(self, pages: Sequence[int]) -> None:
        """Drops one reference to each of a sequence's pages, which must be given in order.

        The last page will be evicted first, as a page is of no use without the pages before it.
        """
        if len(self._holders.keys() & pages) != len(pages):
            raise ValueError(f"not all of the pages {list(pages)} are held")
        for page in reversed(pages):
            self._holders[page] -= 1
            if not self._holders[page]:
                del self._holders[page]
                if page in self._keys:
                    self._idle[page] = None
                else:
                    heapq.heappush(self._free, page)

    def publish(self, page: int, key: Key) -> None:
        """Adds a held page to the prefix index. If another page has the key already, this page stays private."""
        if key not in self._pages:
            self._pages[key] = page
            self._keys[page] = key

    def acquire(self, key: Key) -> int | None:
        """Holds the page that was published under the key, if there is one."""
        page = self._pages.get(key)
        if page is not None:
            self._holders[page] += 1
            self._idle.pop(page, None)
        return page

    def evict_first(self, key: Key) -> None:
        """Makes the page with this key the next to be evicted, if that page is idle."""
        if (page := self._idle_page(key)) is not None:
            self._idle.move_to_end(page, last=False)

    def evict_last(self, key: Key) -> None:
        """Makes the page with this key the last to be evicted, if that page is idle."""
        if (page := self._idle_page(key)) is not None:
            self._idle.move_to_end(page)

    def discard(self, key: Key) -> None:
        """Frees the page with this key now, if that page is idle."""
        if self._idle_page(key) is not None:
            self.evict_first(key)
            heapq.heappush(self._free, self._evict())

    def has(self, key: Key) -> bool:
        return key in self._pages

    def is_held(self, key: Key) -> bool:
        return self._pages.get(key) in self._holders

    def _idle_page(self, key: Key) -> int | None:
        page = self._pages.get(key)
        return page if page in self._idle else None

    def _evict(self) -> int:
        page, _ = self._idle.popitem(last=False)
        del self._pages[self._keys.pop(page)]
        return page
