import numpy as np
from scipy.stats import chisquare


def fits(draws, probabilities):
    """Whether a chi-squared test accepts, at the 0.1% level, that the draws come from the distribution."""
    counts = np.bincount(draws, minlength=len(probabilities))
    expected = probabilities.astype(np.float64) / probabilities.sum(dtype=np.float64) * len(draws)
    if counts[expected == 0].any():
        return False
    common = expected >= 5
    rare = (expected > 0) & (expected < 5)
    counts, expected = ([*x[common], *([x[rare].sum()] if rare.any() else [])] for x in (counts, expected))
    return chisquare(counts, expected).pvalue > 1e-3
