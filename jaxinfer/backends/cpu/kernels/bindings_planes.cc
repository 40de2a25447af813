// The quantized matmul again, as a library of its own for the layouts in planes. Only GGUF files need that library.

#include "exports.h"

namespace jaxinfer {

EXPORT(planes_linear, QuantizedLinear, quantized_matmul_binding());

}  // namespace jaxinfer
