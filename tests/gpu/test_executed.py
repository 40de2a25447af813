"""Every Mosaic kernel, compiled for each card and executed: its error, a row's bits, and that each launch fits.

CI runs a seeded sample of each table, and the slow tests run the rest.
"""

import jax
import jax.numpy as jnp
import numpy as np
import pytest

from jaxinfer.backends.gpu.kernels import NAMES, Card
from jaxinfer.backends.gpu.operations import Attention, Delta, Index, Matmul, Norm, Rope, Uncached
from jaxinfer.backends.gpu.route import PallasRoute
from jaxinfer.backends.reference.layers import MatmulInput
from jaxinfer.backends.reference.lora import Factors
from jaxinfer.bench.kernel_trial import ROW_COUNTS
from jaxinfer.bench.tuning import TILINGS
from jaxinfer.quant.formats import FORMATS, LAYOUTS
from pallas_kernels import Tiles
from scripts.gpu.cross_compile import CARDS
from tests.gpu.cuda_process import in_cuda_process, needs_cuda_plugin
from tests.gpu.executed import executing
from tests.gpu.executed_trials import MOST_SPILLED_BYTES, SMALL_CARD, execute_trial, on_every_card
from tests.marks import slow

pytestmark = needs_cuda_plugin

INT4, FP8, MXFP4 = (FORMATS[name].layout for name in ("int4", "fp8", "mxfp4"))
MATMUL_ROWS = 1, 16, 256  # the splits run side by side for the first two, and in turn in large tiles for the last
ATTENTION_TOKENS = 1, 16, 136  # likewise

# Query heads for each KV head, by head size, in the published models of the supported families.
GROUPS = {
    64: [1, 2, 3, 4, 7, 8],  # SmolLM2, Granite, Llama 3.2 1B, Qwen2.5 0.5B, gpt-oss
    96: [1],  # Phi-3 mini
    128: [1, 2, 3, 4, 5, 6, 7, 8, 12, 16],  # Llama, Mistral, Mixtral, Qwen 2 and 3, OLMo, Phi-4, SmolLM3, Gemma 27B
    256: [2, 4, 6, 8, 16],  # Gemma 3 and 4, Qwen3.5
    512: [4, 8, 16],  # Gemma 4's layers of full attention
}


def check(card, operation, counts, **options):
    trial = in_cuda_process(execute_trial, card, operation, counts, **options)
    assert trial.kernel.startswith("mosaic")
    assert trial.launched
    assert trial.error <= trial.tolerance
    assert trial.same_bits
    assert not trial.serialized
    assert max(trial.spills.values(), default=0) <= MOST_SPILLED_BYTES


def formats():
    """Each in turn has a norm, a residual, or a norm and a gate."""
    for index, stored in enumerate((*LAYOUTS, "bfloat16", "float16", "float32")):
        dtype = "bfloat16" if stored in LAYOUTS else stored
        yield Matmul(stored, dtype, 512, 1024, normed=index % 3 != 0, gated=index % 3 == 1)


@pytest.mark.parametrize(("card", "operation"), on_every_card(list(formats()), in_ci=1))
def test_the_executed_matmul_is_right_in_every_format(card, operation):
    check(card, operation, MATMUL_ROWS)


ODD_MATMULS = [
    Matmul(INT4, "bfloat16", 1001, 576, normed=True),  # a vocabulary that no copy can take
    Matmul(INT4, "float32", 1920, 960, normed=True, gated=True),
    Matmul("bfloat16", "bfloat16", 72, 96),
    Matmul("bfloat16", "bfloat16", 1001, 1024, normed=True),  # the loaded registers are the operands
    Matmul(FP8, "bfloat16", 64, 1088, normed=True),  # a prime number of pieces
    Matmul("float32", "float32", 8, 2048, normed=True),  # a router
    Matmul(MXFP4, "bfloat16", 320, 2880, experts=2),
    Matmul(INT4, "bfloat16", 512, 1024, normed=True, experts=2),
    Matmul(FP8, "bfloat16", 512, 1024, experts=2),
    Matmul("bfloat16", "bfloat16", 512, 512, normed=True, experts=2),
]


@pytest.mark.parametrize(("card", "operation"), on_every_card(ODD_MATMULS, in_ci=1))
def test_experts_and_odd_shapes(card, operation):
    check(card, operation, (3, 150))


BY_ROW_COUNT = [Matmul(INT4, "bfloat16", 256, 1024, normed=True), Attention(8, 2, 128, "bfloat16")]


@pytest.mark.parametrize("counts", [ROW_COUNTS[:4], slow(ROW_COUNTS)], ids=["the first four", "all"])
@pytest.mark.parametrize(
    ("card", "operation"), [*on_every_card(BY_ROW_COUNT[:1], in_ci=1), *on_every_card(BY_ROW_COUNT[1:], in_ci=0)]
)
def test_each_row_count_that_the_engine_builds(card, operation, counts):
    check(card, operation, counts)


@pytest.mark.parametrize(
    ("card", "kernel", "operation"),
    [
        ("sm_90", "mosaic", Matmul(INT4, "bfloat16", 512, 1024, normed=True)),
        slow("sm_90", "mosaic", Attention(8, 2, 128, "bfloat16")),
        slow("sm_90", "mosaic-wgmma", Matmul(FP8, "bfloat16", 512, 1024)),
        *(slow(card, "mosaic", Matmul(FP8, "bfloat16", 512, 1024)) for card in ("sm_89", "sm_100", "sm_120")),
    ],
    ids=str,
)
def test_the_kernels_that_take_over_from_the_first(card, kernel, operation):
    check(card, operation, MATMUL_ROWS if isinstance(operation, Matmul) else ATTENTION_TOKENS, kernel=kernel)


@pytest.mark.parametrize("card", ["sm_89", *map(slow, ["sm_80", "sm_90", "sm_100", "sm_120"])])
def test_a_large_matmul_fits_the_card(card):
    """At the card's real number of programs. The executor refuses a launch that needs more than the card has."""
    check(card, Matmul("bfloat16", "bfloat16", 6144, 256), (1, 512), tiles=Tiles())


@pytest.mark.first_case_in_ci
@pytest.mark.parametrize("card", ["sm_89", "sm_90"])
@pytest.mark.parametrize("tiles", TILINGS, ids=str)
def test_each_tiling_that_tuning_tries(card, tiles):
    on_small_card = tiles._replace(programs=tiles.programs * SMALL_CARD.programs // Tiles().programs)
    check(card, Matmul(INT4, "bfloat16", 512, 2048), (16, 256), tiles=on_small_card)


HEAD_SHAPES = [Attention(2 * group, 2, size, "bfloat16") for size, groups in GROUPS.items() for group in groups]


@pytest.mark.parametrize(("card", "operation"), on_every_card(HEAD_SHAPES, in_ci=1))
def test_every_published_shape_of_heads(card, operation):
    check(card, operation, ATTENTION_TOKENS)


@pytest.mark.parametrize("card", ["sm_90", slow("sm_80")])
def test_the_heads_of_llama_8b(card):
    check(card, Attention(32, 8, 128, "bfloat16"), (1, 16, 32), tiles=Tiles())


CACHES = [
    Attention(8, 2, 128, "int8"),
    Attention(16, 2, 64, "fp8", windowed=True, sinks=True),
    Attention(4, 2, 256, "bfloat16", windowed=True),
    Attention(8, 1, 512, "fp8"),
    Attention(2, 2, 96, "float16", sinks=True),
    Attention(6, 2, 64, "float32", windowed=True),
    Attention(4, 2, 256, "float32"),
]


@pytest.mark.parametrize(("card", "operation"), on_every_card(CACHES, in_ci=1))
def test_windows_sinks_and_every_type_of_cache(card, operation):
    check(card, operation, ATTENTION_TOKENS)


def test_heads_that_a_card_has_no_room_for_are_refused():
    with pytest.raises(ValueError, match="use a cache of 16 or 8 bits"):
        in_cuda_process(execute_trial, "sm_89", Attention(8, 1, 512, "float32"), [1])


OTHERS = [
    Rope(32, 8, 128, 64, "bfloat16", normed=True),
    Rope(9, 3, 64, 32, "float16"),
    Rope(24, 4, 256, 32, "bfloat16", normed=True),
    Rope(4, 1, 256, 128, "bfloat16", normed=True),
    Rope(7, 1, 80, 20, "float32"),
    Norm(128),
    Norm(5376),
    Delta(2, 6, 128, 128),
    Delta(1, 1, 16, 32),
]
LATENT_AND_MAMBA = [
    Delta(1, 4, 128, 64, mamba=True),  # Nemotron and Granite 4
    Attention(20, 1, 576, "bfloat16", latent=True),  # GLM-4.7-Flash
    Attention(16, 1, 576, "fp8", latent=True),  # DeepSeek-V3 on one of eight cards
    Attention(64, 1, 576, "float16", latent=True),  # Kimi K2
    Attention(128, 1, 64, "bfloat16", latent=True),  # as many heads as DeepSeek-V3 has
    Rope(20, 1, 64, 32, "float32"),
    Matmul("bfloat16", "bfloat16", 512, 192, experts=2),  # a head's matrix for keys
]


@pytest.mark.parametrize(
    ("card", "operation"), [*on_every_card(OTHERS, in_ci=1), *on_every_card(LATENT_AND_MAMBA, in_ci=0)]
)
def test_rope_norms_latents_and_recurrent_states(card, operation):
    check(card, operation, (1, 16, 32))


INDEXERS = [Index(4, 128, "bfloat16"), Index(16, 256, "bfloat16"), Index(4, 128, "float32"), Index(4, 256, "float16")]


@pytest.mark.parametrize(("card", "operation"), on_every_card(INDEXERS, in_ci=0))
def test_index_products(card, operation):
    check(card, operation, (1, 16, 42))


ENCODERS = [
    Uncached(2, 2, 32, "bfloat16"),  # MiniLM
    Uncached(2, 2, 64, "float32"),  # BERT
    Uncached(2, 2, 72, "float16"),  # SigLIP
    Uncached(2, 2, 72, "float32"),
    Uncached(4, 2, 128, "bfloat16", causal=True),  # Qwen3-Embedding
    Uncached(2, 1, 128, "float32", causal=True),
    Uncached(4, 1, 64, "bfloat16", causal=True, windowed=True, sinks=True),
    Norm(384, centred=True),
    Norm(1152, centred=True),
    Norm(6912, centred=True),
]


@pytest.mark.parametrize(("card", "operation"), on_every_card(ENCODERS, in_ci=1))
def test_layer_norm_and_attention_with_no_cache(card, operation):
    check(card, operation, (1, 100))


def execute_adapters(card, rank):
    """Returns the error against NumPy, and whether a row has the same bits alone as among other adapters' rows."""
    rng = np.random.default_rng(0)
    x, y = (rng.normal(size=(20, width)).astype(np.float32) for width in (256, 192))
    a, b = (jnp.asarray(rng.normal(size=shape) / 8, jnp.bfloat16) for shape in ((3, rank, 256), (3, 192, rank)))
    indices = np.arange(20, dtype=np.int32) % 4 - 1
    route = PallasRoute(Card(CARDS[card].capability), NAMES)

    def add(x, y, indices):
        return route.add_lora(y, MatmulInput(x, jnp.ones(len(x), bool)), Factors(a, b), indices)

    with executing(card) as launches:
        together, alone = (
            np.asarray(jax.jit(add)(x[rows], y[rows], indices[rows])) for rows in (slice(20), slice(19, 20))
        )
    assert launches
    added = np.einsum("ri,rki,rok->ro", x, *(np.asarray(factor, np.float64)[indices] for factor in (a, b)))
    expected = y + added * (indices >= 0)[:, None]
    return float(np.abs(together - expected).max() / np.abs(expected).max()), np.array_equal(together[-1:], alone)


@pytest.mark.parametrize(("card", "rank"), on_every_card([8, 64], in_ci=1))
def test_the_executed_kernels_apply_lora_adapters(card, rank):
    error, same_bits = in_cuda_process(execute_adapters, card, rank)
    assert error < 5e-3
    assert same_bits
