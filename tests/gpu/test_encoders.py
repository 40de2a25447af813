"""An embedding model, with the PTX of its Mosaic kernels executed."""

from unittest import mock

import numpy as np
import pytest

from jaxinfer import LLM
from jaxinfer.backends.gpu.kernels import NAMES, Card
from jaxinfer.backends.gpu.route import PallasRoute
from scripts.gpu.cross_compile import CARDS
from tests.encoders import MINILM
from tests.gpu.cuda_process import in_cuda_process, needs_cuda_plugin
from tests.gpu.executed import executing

TEXTS = ["The cat sat.", "A dog ran away today."]


def embed_on_both_routes(card):
    """The cosine between each text's two vectors, and the names of the kernels that ran."""
    options = {"quant": "int8", "dtype": "bfloat16"}
    expected = LLM(MINILM, **options, route="xla").embed(TEXTS)
    with mock.patch(
        "jaxinfer.backends.select._pallas_route", return_value=PallasRoute(Card(CARDS[card].capability), NAMES)
    ):
        on_card = LLM(MINILM, **options, route="pallas")
    with executing(card) as launches:
        actual = on_card.embed(TEXTS)
    return np.sum(actual * expected, axis=1), {launch.kernel.name for launch in launches}


@pytest.mark.slow
@needs_cuda_plugin
def test_an_embedding_model_gives_the_vectors_of_the_xla_route():
    cosines, kernels = in_cuda_process(embed_on_both_routes, "sm_90")
    assert "int8_matmul" in kernels
    assert cosines.min() > 0.9999
