"""What happens on a card's first use. The interpreter stands in for the card, in real processes."""

import sys
from types import SimpleNamespace

import jax
import numpy as np
import pytest

from jaxinfer import ModelError
from jaxinfer.backends.gpu import autotune, trials
from jaxinfer.backends.gpu.autotune import best_of, choose_kernels
from jaxinfer.backends.gpu.kernels import XLA, Card, Kernel, candidates
from jaxinfer.backends.gpu.operations import EXAMPLES, Attention, Delta, Matmul, Rope
from jaxinfer.backends.gpu.results import TrialResult, TrialResults
from jaxinfer.backends.gpu.route import PallasRoute
from jaxinfer.backends.route import Route
from jaxinfer.bench import tuning
from jaxinfer.bench.kernel_cases import cases_for
from jaxinfer.bench.synthetic import SHAPES, random_model
from jaxinfer.bench.tuning import TILINGS, try_one_graph, try_tilings
from jaxinfer.cli import info
from jaxinfer.quant.formats import FORMATS
from jaxinfer.spec.lookup import LookupDrafter

pytestmark = pytest.mark.usefixtures("unused_card")
CARD, ROPE, MOSAIC = Card(120, interpret=True), Rope(1, 1, 32, 16, "float32"), Kernel("mosaic")


def with_fault(monkeypatch, fault):
    monkeypatch.setattr(trials, "COMMAND", [sys.executable, "-m", "tests.gpu.faulty_trial", fault])


def forbid_trials(monkeypatch):
    monkeypatch.setattr(trials, "COMMAND", ["/no/such/program"])


def remember(*results):
    saved = TrialResults.load(CARD)
    for operation, result in results:
        saved.add(operation, result)
    saved.save()


def route_for(operation):
    run, arguments = cases_for(operation, 20)[0]
    return PallasRoute(CARD).for_program(lambda route: jax.eval_shape(lambda: run(route, *arguments)))


def test_a_sound_kernel_is_checked_once(monkeypatch, caplog):
    route = route_for(ROPE)
    assert (route.kernels, route.is_batch_invariant, caplog.text) == (("mosaic",), True, "")
    forbid_trials(monkeypatch)
    assert route_for(ROPE) == route


@pytest.mark.parametrize(
    ("fault", "message"),
    [
        ("wrong", "it is wrong by 1.0e-01"),
        ("crash", "it crashed (Aborted)"),
        ("hang", "it did not run within 3 s"),
        pytest.param("nan", "it is wrong by nan", marks=pytest.mark.slow),
        pytest.param("abort", "it crashed (Aborted)", marks=pytest.mark.slow),
        pytest.param("refuse", "too large", marks=pytest.mark.slow),
    ],
)
def test_a_kernel_that_fails_is_named_once_and_another_takes_over(monkeypatch, caplog, fault, message):
    with_fault(monkeypatch, fault)
    if fault == "hang":
        monkeypatch.setitem(trials.LIMITS_S, "run", 3)
    route = route_for(ROPE)
    assert route.kernel_for(ROPE) in candidates(ROPE, CARD)[1:]
    assert not route.is_batch_invariant
    run, arguments = cases_for(ROPE, 20)[1]
    np.testing.assert_allclose(run(route, *arguments), run(Route(), *arguments), atol=1e-5)

    forbid_trials(monkeypatch)
    assert route_for(ROPE) == route
    assert len(caplog.messages) == 1
    assert caplog.messages[0].startswith(f"Not using mosaic for {ROPE}: {message}")


@pytest.mark.slow
def test_a_kernel_whose_bits_follow_the_batch_is_noticed(monkeypatch, caplog):
    with_fault(monkeypatch, "other bits")
    assert not route_for(ROPE).is_batch_invariant
    assert "gives a row other bits in a batch" in caplog.text


def test_a_trial_that_cannot_start_blames_no_kernel(monkeypatch, caplog):
    monkeypatch.setattr(trials, "COMMAND", [sys.executable, "-c", "raise SystemExit('the card is busy')"])
    assert route_for(ROPE).kernels == ("xla",)
    assert "the card is busy" in caplog.text
    assert not TrialResults.load(CARD).of


def test_the_same_bits_come_before_speed_and_noise_changes_nothing():
    first, wgmma = TrialResult(MOSAIC, 1.0, True), Kernel("mosaic-wgmma")
    others = TrialResult(XLA, 0.1), TrialResult(wgmma, 0.99, True), TrialResult(wgmma, 0.9, True)
    assert [best_of([first, other]).kernel for other in others] == [MOSAIC, MOSAIC, wgmma]


def test_a_kernel_can_be_asked_for(monkeypatch):
    forbid_trials(monkeypatch)
    remember((ROPE, TrialResult(MOSAIC, 1.0, True)), (ROPE, TrialResult(XLA, 2.0)))
    monkeypatch.setenv("JAXINFER_KERNELS", "rope=xla")
    assert choose_kernels([ROPE], CARD)[0].kernel == XLA
    monkeypatch.setenv("JAXINFER_KERNELS", "rope=cuda")
    with pytest.raises(ModelError, match="OPERATION=KERNEL"):
        choose_kernels([ROPE], CARD)


def test_a_damaged_file_is_not_trusted(caplog):
    remember((ROPE, TrialResult(MOSAIC, 1.0, True)))
    TrialResults.load(CARD).path.write_text('{"results": [[1]]}')
    assert not TrialResults.load(CARD).of
    assert "is damaged, so it is made again" in caplog.text


def test_each_card_is_offered_what_it_has():
    def names(operation, capability, **options):
        return [one.name for one in candidates(operation, Card(capability), **options) if one.name != "triton"]

    fp8, fp4 = (Matmul(FORMATS[name].layout, "bfloat16", 64, 128) for name in ("fp8", "nvfp4"))
    assert [names(fp8, card)[0] for card in (80, 89, 90, 120)] == [
        "mosaic",
        "mosaic-fp8",
        "mosaic-wgmma-fp8",
        "mosaic-fp8",
    ]
    assert names(fp4, 100) == names(fp4, 89, on_request=True) == ["mosaic", "xla"]
    assert "scaled-dot" in names(fp4, 100, on_request=True)
    assert names(Attention(4, 2, 80, "bfloat16"), 90) == names(Delta(1, 1, 10, 70), 90) == ["xla"]


def test_info_says_what_runs_each_operation_and_whether_the_tokens_are_the_same(monkeypatch):
    forbid_trials(monkeypatch)
    remember(*((one, TrialResult(candidates(one, CARD)[0], 2e-5, True)) for one in EXAMPLES))
    facts = dict(info._kernels(PallasRoute(CARD)))
    assert facts["same tokens"].startswith("yes")
    assert facts["attention"] == "32/8 heads of 128 bfloat16: mosaic, 20 us"

    remember(
        *((ROPE, TrialResult(one, fault="it hung")) for one in candidates(ROPE, CARD)[:-1]),
        (ROPE, TrialResult(XLA, 1e-5)),
    )
    facts = list(info._kernels(PallasRoute(CARD)))
    assert ("same tokens", "no: a batch or a draft may change the bits of rope") in facts
    assert ("", "not mosaic: it hung") in facts


def test_tuning_keeps_a_faster_tiling_for_later_loads(monkeypatch):
    operation, faster = Matmul("bfloat16", "bfloat16", 64, 128), Kernel("mosaic", TILINGS[1])

    def timed(trials, card):
        return [(trial, TrialResult(trial.kernel, 0.5 if trial.kernel == faster else 1.0, True)) for trial in trials]

    monkeypatch.setattr(autotune, "run_trials", timed)
    route = route_for(operation)
    assert route.kernel_for(operation) == MOSAIC
    assert try_tilings(SimpleNamespace(route=route)) == [(operation, TrialResult(faster, 0.5, True))]
    assert route_for(operation).kernel_for(operation) == faster


@pytest.mark.slow
@pytest.mark.parametrize("tiles", TILINGS)
def test_each_tiling_is_right(tiles):
    operation, kernel = Matmul(FORMATS["int4"].layout, "bfloat16", 128, 1024), Kernel("mosaic", tiles)
    [(_, result)] = trials.run_trials([trials.Trial(operation, kernel)], CARD)
    assert (result.fault, result.same_bits) == (None, True)


def test_one_graph_is_refused_if_it_changes_a_token(monkeypatch):
    model = jax.eval_shape(lambda: random_model(SHAPES["tiny"], PallasRoute(CARD), "float32", None))
    for tokens, fault in ([1, 2], None), ([1, 3], "it changes the tokens"):
        runs = {False: (2.0, [1, 2]), True: (1.0, tokens)}
        monkeypatch.setattr(tuning, "try_loop", lambda model, _, runs=runs: runs[bool(model.route.graphed)])
        trial = try_one_graph(model, LookupDrafter())
        assert (trial.fault, trial.is_faster) == (fault, fault is None)
