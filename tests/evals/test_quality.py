import numpy as np
import pytest
import torch

import jaxinfer
from jaxinfer.evals.quality import divergence, predict

WINDOWS = np.random.default_rng(0).integers(0, 258, (2, 32))


@pytest.mark.parametrize("options", [{"quant": "int8"}, {"kv_dtype": "int8"}], ids=str)
def test_kl_equals_that_of_torch(tiny, model, options):
    models = model, jaxinfer.load(tiny, **options)
    result = divergence(*(predict(model, WINDOWS) for model in models))
    scores = (np.array(jaxinfer.logits(model, WINDOWS))[:, 16:] for model in models)
    expected = torch.distributions.kl_divergence(
        *(torch.distributions.Categorical(logits=torch.tensor(x)) for x in scores)
    )
    assert 0 < result.kl == pytest.approx(expected.mean().item(), rel=1e-2)
    assert result.kl < 0.01


def test_perplexity_equals_that_of_transformers(model, oracle):
    labels = np.where(np.arange(32) > 16, WINDOWS, -100)
    loss = oracle(torch.tensor(WINDOWS), labels=torch.tensor(labels)).loss
    assert predict(model, WINDOWS).perplexity == pytest.approx(loss.exp().item(), rel=1e-4)
