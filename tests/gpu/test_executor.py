"""The PTX executor itself: on short listings, on kernels that JAX ships, and with an instruction deleted."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest

from jaxinfer.backends.gpu.operations import Attention, Matmul
from jaxinfer.quant.formats import INT4
from tests.gpu import ptx
from tests.gpu.cuda_process import in_cuda_process, needs_cuda_plugin
from tests.gpu.executed import executing
from tests.gpu.executed_trials import execute_trial
from tests.gpu.ptx.memory import buffer_address
from tests.marks import slow

# Each thread gets its number in %r0, the address of its word of the output in %rd0, and that of shared memory in %r1.
LISTING = """
.entry test(.param .u64 test_param_0) {{
    .shared .align 16 .b8 shared;
    mov.u32 %r0, %tid.x;
    mov.u32 %r9, %ctaid.x;
    mad.lo.s32 %r8, %r9, 128, %r0;
    ld.param.b64 %rd0, [test_param_0];
    mad.wide.u32 %rd0, %r8, 4, %rd0;
    mov.u32 %r1, shared;
    mad.lo.s32 %r1, %r0, 4, %r1;
    {}
    ret;
}}"""


def run_listing(text, blocks=1):
    """Returns the output, [blocks, 128], and the counts."""
    output = np.zeros((blocks, 128), np.uint32)
    launch = ptx.Launch((blocks, 1, 1), (1, 1, 1), 128, 1024, [0], {0: buffer_address(0)})
    return output, ptx.execute(ptx.parse(LISTING.format(text)), launch, [output], writable=[0])


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        ("shr.s32 %r2, -8, 40;", 0xFFFFFFFF),
        ("shl.b32 %r2, 1, 32;", 0),
        ("div.s32 %r2, -7, 2;", 0xFFFFFFFD),
        ("rem.s32 %r2, -7, 2;", 0xFFFFFFFF),
        ("mul.hi.u32 %r2, -1, -1;", 0xFFFFFFFE),
        ("bfe.s32 %r2, 0xF80, 4, 4;", 0xFFFFFFF8),
        ("bfi.b32 %r2, 0xAB, 0x11111111, 8, 4;", 0x11111B11),
        ("prmt.b32 %r2, 0x33221180, 0x77665544, 0x8741;", 0xFF774411),
        ("lop3.b32 %r2, 0xF0, 0xCC, 0xAA, 0x1A;", 0x1A),
        ("shf.l.wrap.b32 %r2, 0x80000001, 0x80000001, 33;", 3),
        ("cvt.rn.bf16x2.f32 %r2, 0f3F808000, 0f3F818000;", 0x3F803F82),  # both are ties, which go to the even
        ("cvt.rn.satfinite.e4m3x2.f32 %rs0, 0f447A0000, 0fBF800000; cvt.u32.u16 %r2, %rs0;", 0x7EB8),
        ("cvt.rzi.s32.f32 %r2, 0f7F800000;", 0x7FFFFFFF),
        ("mul.bf16x2 %r2, 0x00400001, 0x40004000;", 0x00800002),  # subnormal numbers are kept
        ("fma.rn.f32 %r2, 0f3F800001, 0f3F800001, 0fBF800002;", 0x28800000),  # 2**-46, with one rounding
        ("max.f32 %r2, 0f7FC00000, 0f3F800000;", 0x3F800000),
        ("setp.ne.f32 %p0, 0f7FC00000, 0f3F800000; selp.b32 %r2, 1, 2, %p0;", 2),
    ],
)
def test_arithmetic_follows_the_isa(text, expected):
    output, _ = run_listing(f"{text} st.global.b32 [%rd0], %r2;")
    assert (output == expected).all()


def test_threads_and_blocks_may_take_different_paths():
    output, counts = run_listing(
        """mov.b32 %r2, 0; and.b32 %r3, %r0, 3; add.s32 %r3, %r3, %r9;
        AGAIN: setp.eq.s32 %p0, %r3, 0; @%p0 bra END; add.s32 %r2, %r2, 5; sub.s32 %r3, %r3, 1; bra AGAIN;
        END: bar.sync 0; st.global.b32 [%rd0], %r2;""",
        blocks=3,
    )
    np.testing.assert_array_equal(output, 5 * (np.arange(128) % 4 + np.arange(3)[:, None]))
    assert (counts.written_bytes, counts.executed.barriers) == (output.nbytes, 3)


def test_repeated_reads_count_once_among_the_distinct_bytes():
    _, counts = run_listing("ld.global.b32 %r2, [%rd0]; ld.global.b32 %r3, [%rd0];", blocks=2)
    assert (counts.read_bytes, counts.distinct_bytes, counts.executed.global_loads) == (2048, 1024, 4)


EXCHANGE = "st.shared.b32 [%r1], %r0; {} xor.b32 %r1, %r1, 128; ld.shared.b32 %r2, [%r1]; st.global.b32 [%rd0], %r2;"


def test_a_barrier_lets_warps_exchange_values():
    output, _ = run_listing(EXCHANGE.format("bar.sync 0;"))
    np.testing.assert_array_equal(output[0], np.arange(128) ^ 32)


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("bra END; tanh.approx.f32 %r2, %r2; END:", "unknown instruction tanh"),
        ("add.rz.f32 %r2, %r2, %r2;", "unknown instruction add.rz.f32"),
        ("mov.u32 %r2, %clock;", "unknown name %clock"),
        ("ld.global.b32 %r2, [%rd0+4];", "outside every buffer"),
        ("ld.global.b32 %r2, [%rd0+-4];", "outside every buffer"),
        ("ld.global.b32 %r2, [%rd0+2];", "misaligned"),
        ("ld.shared.b32 %r2, [%r1+1024];", "outside shared memory"),
        (EXCHANGE.format(""), "data race: it reads shared"),
        ("ld.shared.b32 %r2, [%r1]; xor.b32 %r1, %r1, 128; st.shared.b32 [%r1], %r0;", "data race: it overwrites"),
        (
            "st.global.b32 [%rd0], %r0; xor.b64 %rd0, %rd0, 128; ld.global.b32 %r2, [%rd0];",
            "data race: it reads global",
        ),
        ("and.b64 %rd0, %rd0, -256; st.global.b32 [%rd0], %r0;", "two values for one place"),
        ("setp.lt.u32 %p0, %r0, 64; @%p0 bar.sync 0;", "skip an instruction that all must execute"),
        ("bar.sync 1, 256;", "a deadlock"),
    ],
)
def test_a_fault_is_named(text, message):
    with pytest.raises(ptx.Fault, match=message):
        run_listing(text)


def _normal(*shape):
    return np.random.default_rng(shape).normal(size=shape).astype(np.float16)


def _error(actual, expected):
    return float(np.abs(np.asarray(actual, np.float64) - expected).max() / np.abs(expected).max())


def error_of_jax_matmul(card):
    """Three warpgroups, of which one only copies; both operands come from shared memory, and TMA stores the result."""
    from jax.experimental.pallas.ops.gpu import hopper_matmul_mgpu

    a = _normal(256, 320)
    b = _normal(320, 384)
    config = hopper_matmul_mgpu.TuningConfig(tile_m=64, tile_n=64, tile_k=64, max_concurrent_steps=2)
    with executing(card), pytest.MonkeyPatch.context() as patch:
        patch.setattr(hopper_matmul_mgpu, "get_num_sms", lambda: 5)
        product = jax.jit(lambda a, b: hopper_matmul_mgpu.matmul(a, b, None, config))(a, b)
        return _error(product, a.astype(np.float64) @ b)


def error_of_jax_attention(card):
    from jax.experimental.pallas.ops.gpu import attention_mgpu

    queries = _normal(1, 256, 4, 64) / 4
    keys = _normal(1, 256, 2, 64)
    values = _normal(1, 256, 2, 64)[:, ::-1]
    config = attention_mgpu.TuningConfig(block_q=64, block_kv=64, max_concurrent_steps=2)
    with executing(card):
        actual = np.asarray(attention_mgpu.attention(*map(jnp.asarray, (queries, keys, values)), config))
    weights = np.exp(np.einsum("bqhd,bkhd->bhqk", queries.astype(np.float64), keys.repeat(2, axis=2)))
    expected = np.einsum("bhqk,bkhd->bqhd", weights / weights.sum(axis=-1, keepdims=True), values.repeat(2, axis=2))
    return _error(actual, expected)


@needs_cuda_plugin
@pytest.mark.parametrize("error_of", [error_of_jax_matmul, error_of_jax_attention])
def test_kernels_that_run_on_real_cards_give_numpys_result(error_of):
    assert in_cuda_process(error_of, "sm_90") < 2e-3


FLOATS = Matmul("bfloat16", "bfloat16", 128, 1024)
CODES = Matmul(INT4.layout, "bfloat16", 512, 1024)
WIDENED = Attention(2, 1, 64, "int8")


@needs_cuda_plugin
@pytest.mark.parametrize(
    ("card", "operation", "rows", "deleted", "message"),
    [
        ("sm_80", FLOATS, 16, r"bar\.sync", "data race"),
        ("sm_80", FLOATS, 16, r"cp\.async\.wait_group", "data race: it reads shared"),
        ("sm_90", FLOATS, 16, r"wgmma\.wait_group", "data race|before the wgmma"),
        ("sm_90", FLOATS, 16, r"fence\.acq_rel\.cluster", "data race: it reads global"),
        slow("sm_90", FLOATS, 16, r"mbarrier\.arrive\.expect_tx", "a deadlock"),
        slow("sm_90", FLOATS, 16, r"bar\.sync", "data race"),
        slow("sm_90", CODES, 16, r"wgmma\.fence", "no wgmma.fence"),
        slow("sm_90", CODES, 256, r"LAB_WAIT:[^}]*DONE:", "data race"),
        slow("sm_90", WIDENED, 16, r"fence\.proxy\.async", "no proxy fence"),
    ],
    ids=str,
)
def test_a_deleted_barrier_fence_or_wait_is_missed(card, operation, rows, deleted, message):
    with pytest.raises(ptx.Fault, match=message):
        in_cuda_process(execute_trial, card, operation, [rows], without=deleted)
