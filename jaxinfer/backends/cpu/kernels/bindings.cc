// The kernels as XLA custom calls. Shapes, types and indices are checked in the bind_ headers, and only there.

#include "bind_attention.h"
#include "bind_delta.h"
#include "bind_encoder.h"
#include "bind_lora.h"
#include "bind_memory.h"
#include "bind_tokens.h"
#include "exports.h"

namespace jaxinfer {

EXPORT(prepare, Prepare, taking<Floats, Floats, Floats, Bools>().Attr<float>("epsilon").Ret<Floats>());
EXPORT(linear, Linear, matmul_taking<Any>().Ret<Floats>());
EXPORT(quantized_linear, QuantizedLinear, quantized_matmul_binding());
EXPORT(add_lora, AddLora,
       taking<Floats, Floats, Floats, Floats, Ints, Any, Any, Ints, Ints>().Attr<float>("epsilon").Ret<Floats>());
EXPORT(pick_experts, PickExperts, taking<Floats, Bools>().Attr<bool>("normalized").Ret<Ints>().Ret<Floats>());
EXPORT(mix_experts, MixExperts, taking<Floats, Ints, Floats, Floats>().Ret<Floats>());

EXPORT(split_heads, SplitHeads,
       taking<Floats, Bools, Ints, Floats, Floats, Floats>()
           .Attr<float>("magnitude").Attr<float>("epsilon").Ret<Floats>().Ret<Any>().Ret<Any>());
EXPORT(attention, PagedAttention,
       taking<Floats, Bools, Any, Floats, Any, Floats, Any, Floats, Ints, Ints, Ints, Floats>()
           .Attr<float>("scale").Attr<int64_t>("window").Ret<Floats>());
EXPORT(sparse_attention, SparseAttention,
       taking<Floats, Any, Floats, Any, Floats, Any, Floats, Ints, Ints, Ints>().Attr<float>("scale").Ret<Floats>());
EXPORT(zeros, Zeros, ffi::Ffi::Bind().Ret<Any>());
EXPORT(write_pages, WritePages, taking<Any, Any, Ints>().Ret<Any>());

EXPORT(convolve, Convolve, taking<Floats, Ints, Bools, Floats>().Ret<Floats>());
EXPORT(delta_rule, Delta,
       taking<Floats, Floats, Floats, Floats, Bools, Floats, Floats, Floats, Floats, Ints, Ints, Ints>()
           .Attr<bool>("mamba").Ret<Floats>().Ret<Floats>().Ret<Floats>().Ret<Floats>());
EXPORT(advance_states, AdvanceStates, taking<Floats, Ints, Ints, Floats, Floats, Floats, Bools>().Ret<Floats>());

EXPORT(layer_norm, LayerNorm, taking<Floats, Floats, Floats, Floats, Bools>().Attr<float>("epsilon").Ret<Floats>());
EXPORT(activate, Activate, taking<Floats, Floats, Bools>().Attr<std::string_view>("activation").Ret<Floats>());
EXPORT(sequence_attention, AttendOverSequences,
       taking<Floats, Floats, Floats, Ints, Floats>()
           .Attr<float>("scale").Attr<int64_t>("window").Attr<bool>("causal").Ret<Floats>());
EXPORT(segment_sum, SegmentSum, taking<Floats, Ints>().Ret<Floats>());

EXPORT(take_rows, TakeRows, taking<Any, Ints>().Ret<Any>());
EXPORT(sample, Sample,
       taking<Floats, Bools, Ints, Floats, Ints, Floats, Floats, ffi::Buffer<ffi::U32>, ffi::Buffer<ffi::U32>>()
           .Ret<Ints>());
EXPORT(summarize, Summarize, taking<Floats, Bools>().Ret<Floats>().Ret<Ints>());

}  // namespace jaxinfer
