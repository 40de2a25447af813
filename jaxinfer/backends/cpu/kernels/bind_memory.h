// Large arrays of zeros, as a custom call.
#pragma once

#if defined(__linux__)
#include <sys/mman.h>
#include <unistd.h>
#endif

#include "bind.h"

namespace jaxinfer {

// Linux reads a discarded page as zeros, and finds memory for it only when it is written. So a cache costs time and
// memory as it fills, and not all at the start.
inline ffi::Error Zeros(Out<Any> zeros) {
  char* start = data_as<char>(*zeros);
  size_t size = zeros->size_bytes();
#if defined(__linux__)
  constexpr size_t kLarge = 32 << 20;  // malloc gives an array of this size fresh pages in any case
  const size_t page = sysconf(_SC_PAGESIZE), head = -reinterpret_cast<uintptr_t>(start) % page;
  const size_t whole = (size - head) / page * page;
  if (size >= kLarge && madvise(start + head, whole, MADV_DONTNEED) == 0) {
    std::fill_n(start, head, 0);
    start += head + whole, size -= head + whole;
  }
#endif
  std::fill_n(start, size, 0);
  return ffi::Error::Success();
}

}  // namespace jaxinfer
