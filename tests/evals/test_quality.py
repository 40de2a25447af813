import numpy as np
import pytest
import torch

import jaxinfer
from jaxinfer.evals.quality import divergence


def test_kl_equals_that_of_torch(tiny, model):
    tokens, quantized = np.random.default_rng(0).integers(0, 258, 64), jaxinfer.load(tiny, "int8")
    result = divergence(model, quantized, tokens.tolist(), windows=2, width=32)
    scores = (np.array(jaxinfer.logits(one, tokens.reshape(2, 32)))[:, 16:] for one in (model, quantized))
    expected = torch.distributions.kl_divergence(
        *(torch.distributions.Categorical(logits=torch.tensor(x)) for x in scores)
    )
    assert 0 < result.kl == pytest.approx(expected.mean().item(), rel=1e-2)
    assert result.kl < 0.01
