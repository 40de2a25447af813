// Large arrays of zeros, as a custom call.
#pragma once

#if defined(__linux__) || defined(__APPLE__)
#include <sys/mman.h>
#include <unistd.h>
#endif

#include "bind.h"

namespace jaxinfer {

// Discards whole pages, which then read as zeros, and take memory only when they are written. False if it could not.
#if defined(__linux__)
inline size_t page_size() { return sysconf(_SC_PAGESIZE); }
inline bool discard_pages(void* start, size_t size) { return madvise(start, size, MADV_DONTNEED) == 0; }
#elif defined(__APPLE__)  // where that advice may leave the old contents
inline size_t page_size() { return sysconf(_SC_PAGESIZE); }
inline bool discard_pages(void* start, size_t size) {
  return mmap(start, size, PROT_READ | PROT_WRITE, MAP_FIXED | MAP_PRIVATE | MAP_ANON, -1, 0) == start;
}
#else
inline size_t page_size() { return 1; }
inline bool discard_pages(void*, size_t) { return false; }
#endif

// A cache made by this call costs time and memory as it fills, and not all at the start.
inline ffi::Error Zeros(Out<Any> zeros) {
  constexpr size_t kLarge = 32 << 20;  // malloc gives an array of this size fresh pages in any case
  char* start = data_as<char>(*zeros);
  size_t size = zeros->size_bytes();
  const size_t page = page_size();
  const size_t head = -reinterpret_cast<uintptr_t>(start) % page;
  const size_t whole = (size - head) / page * page;
  if (size >= kLarge && discard_pages(start + head, whole)) {
    std::fill_n(start, head, 0);
    start += head + whole;
    size -= head + whole;
  }
  std::fill_n(start, size, 0);
  return ffi::Error::Success();
}

}  // namespace jaxinfer
