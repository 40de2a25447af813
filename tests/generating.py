"""What the tests of `LLM` share."""

import functools
from dataclasses import replace

import pytest

from jaxinfer.backends.cpu.route import NativeRoute
from jaxinfer.engine.model_runner import ModelRunner


def answers(completions):
    return [
        (completion.token_ids, completion.logprobs, completion.text, completion.finish_reason)
        for completion in completions
    ]


def wrap_runs(monkeypatch, kind, wrapper):
    """Calls `wrapper(run, *inputs)` in place of each program of that kind. `run()` runs the program."""
    usual = ModelRunner._run

    def wrapped(runner, key, state, *inputs):
        run = functools.partial(usual, runner, key, state, *inputs)
        return wrapper(run, *inputs) if key.kind == kind else run()

    monkeypatch.setattr(ModelRunner, "_run", wrapped)


def record_runs(monkeypatch, kind, note=lambda *inputs: inputs):
    """Returns a list that gains `note(*inputs)` with each run of a program of that kind."""
    seen = []
    wrap_runs(monkeypatch, kind, lambda run, *inputs: seen.append(note(*inputs)) or run())
    return seen


def interrupt_a_run(llm):
    """As Ctrl-C would, after the run has taken over the state on the device."""

    def interrupted(run, *_):
        run()
        raise KeyboardInterrupt

    with pytest.MonkeyPatch.context() as patch:
        wrap_runs(patch, "decode", interrupted)
        with pytest.raises(KeyboardInterrupt):
            llm.generate("x")


def set_traits(monkeypatch, **traits):
    """Gives the CPU kernels those traits of a GPU. They keep a row's bits, so results can be compared exactly."""
    usual = NativeRoute.traits.fget
    monkeypatch.setattr(NativeRoute, "traits", property(lambda route: replace(usual(route), **traits)))
