// What both libraries export, and how they declare a kernel.
#pragma once

#include "bind_matmul.h"

namespace jaxinfer {

template <class... Weight>
auto matmul_taking() {
  auto arguments = taking<Floats, Floats, Floats, Any, Floats, Weight...>();
  auto sized = std::move(arguments).template Attr<float>("epsilon").template Attr<int64_t>("experts");
  return std::move(sized).template Attr<bool>("in_encoder");
}

inline auto quantized_matmul_binding() {
  return matmul_taking<Bytes, Any, Bytes, Any, Any, Any, Bytes, Floats>().Attr<std::string_view>("layout").Ret<Floats>();
}

// The library is compiled with hidden symbols.
#if defined(_WIN32)
#define EXPORTED extern "C" __declspec(dllexport)
#else
#define EXPORTED extern "C" __attribute__((visibility("default")))
#endif

#define EXPORT(name, function, ...)                            \
  EXPORTED XLA_FFI_Error* jaxinfer_##name(XLA_FFI_CallFrame*); \
  XLA_FFI_DEFINE_HANDLER_SYMBOL(jaxinfer_##name, function, (__VA_ARGS__))

EXPORTED void jaxinfer_limit_threads(int count) { most_threads = count; }
// The libraries share their helpers, as a helper that waits for one library's next loop holds a thread of XLA's pool.
EXPORTED void* jaxinfer_helpers() { return helpers; }
EXPORTED void jaxinfer_use_helpers(void* others) { helpers = static_cast<Helpers*>(others); }

}  // namespace jaxinfer
