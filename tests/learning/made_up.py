"""Samples and adapters with random values."""

import numpy as np

from jaxinfer.backends.reference.lora import Factors
from jaxinfer.learning.adapter import adapted_specs
from jaxinfer.learning.samples import Sample
from tests.checkpoints import BYTE_TOKENS


def made_up_sample(seed, prompt_tokens=5, reply_tokens=7, is_greedy=False):
    """Its prompt's hash is the seed. NumPy's legacy generator keeps its values fixed."""
    random = np.random.RandomState(seed)
    tokens = random.randint(0, BYTE_TOKENS, prompt_tokens + reply_tokens).astype(np.int32)
    top_tokens = np.array([random.permutation(BYTE_TOKENS)[:8] for _ in range(reply_tokens)], np.int32)
    top_logprobs = -np.sort(random.uniform(1, 6, top_tokens.shape)).astype(np.float32)
    return Sample(seed, is_greedy, tokens, top_tokens, top_logprobs)


def made_up_adapter(network, rank=2):
    random = np.random.RandomState(0)
    adapter = {}
    for key, spec in adapted_specs(network).items():
        outputs, inputs = network.params.get(spec).shape
        shapes = (rank, inputs), (outputs, rank)
        adapter[key] = Factors(*(random.normal(0, 0.1, shape).astype(np.float32) for shape in shapes))
    return adapter
