"""Chooses which cases of a test run in CI."""

import pytest


def slow(*values):
    return pytest.param(*values, marks=pytest.mark.slow)


def slow_unless(is_in_ci):
    return [] if is_in_ci else [pytest.mark.slow]
