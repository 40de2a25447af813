"""What the tests of `LLM` share."""

from dataclasses import replace

import pytest

from jaxinfer.backends.cpu.route import NativeRoute
from jaxinfer.engine import model_runner


def answers(completions):
    return [(one.token_ids, one.logprobs, one.text, one.finish_reason) for one in completions]


def interrupt_a_run(llm):
    """As Ctrl-C would, after the run has taken over the state on the device."""
    run_decode = model_runner.run_decode

    def interrupted(*arguments):
        run_decode(*arguments)
        raise KeyboardInterrupt

    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(model_runner, "run_decode", interrupted)
        with pytest.raises(KeyboardInterrupt):
            llm.generate("x")


def set_traits(monkeypatch, **traits):
    """Gives the CPU kernels those traits of a GPU. They keep a row's bits, so results can be compared exactly."""
    usual = NativeRoute.traits.fget
    monkeypatch.setattr(NativeRoute, "traits", property(lambda route: replace(usual(route), **traits)))
