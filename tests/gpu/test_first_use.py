"""What happens on a card's first use. The interpreter stands in for the card, in real processes."""

import os
import sys
import threading
from pathlib import Path
from types import SimpleNamespace

import jax
import numpy as np
import pytest
from click.testing import CliRunner

from jaxinfer import LLM, ModelError
from jaxinfer.backends.gpu import autotune, trial_memory, trials
from jaxinfer.backends.gpu.autotune import choose_kernels
from jaxinfer.backends.gpu.kernels import XLA, Card, Kernel, candidates
from jaxinfer.backends.gpu.operations import EXAMPLES, Attention, Delta, Lookup, Matmul, Norm, Rope
from jaxinfer.backends.gpu.results import TrialResult, TrialResults
from jaxinfer.backends.gpu.route import PallasRoute
from jaxinfer.backends.route import Route
from jaxinfer.bench import tuning
from jaxinfer.bench.kernel_cases import cases_for
from jaxinfer.bench.synthetic import SHAPES, random_model
from jaxinfer.bench.tuning import TILINGS, best_of, try_one_graph, try_tilings
from jaxinfer.cli import info
from jaxinfer.cli.main import main
from jaxinfer.defaults import MEMORY_FRACTION_VARIABLES
from jaxinfer.loading import model as loading
from jaxinfer.loading.checkpoint import CheckpointStorage
from jaxinfer.quant.formats import FORMATS
from jaxinfer.spec.lookup import LookupDrafter

pytestmark = pytest.mark.usefixtures("unused_card")
CARD = Card(120, interpret=True)
ROPE = Rope(1, 1, 32, 16, "float32")
MOSAIC = Kernel("mosaic")
TINY = Path(__file__).parents[2] / "checkpoints" / "tiny-v1"


def with_fault(monkeypatch, fault):
    monkeypatch.setattr(trials, "COMMAND", [sys.executable, "-m", "tests.gpu.faulty_trial", fault])


def forbid_trials(monkeypatch):
    monkeypatch.setattr(trials, "COMMAND", ["/no/such/program"])


def remember(*results):
    saved = TrialResults.load(CARD)
    for operation, result in results:
        saved.add(operation, result)
    saved.save()


def pass_every_trial(monkeypatch, before=lambda: None):
    """Returns the list of the trials so far, each with whether it had the whole card."""
    made = []

    def run_trials(wanted, card, has_whole_card):
        before()
        made.extend((trial, has_whole_card) for trial in wanted)
        return [(trial, TrialResult(trial.kernel, 1.0, True)) for trial in wanted]

    monkeypatch.setattr(autotune, "run_trials", run_trials)
    return made


def route_for(operation):
    run, arguments = cases_for(operation, [1])[0]
    return PallasRoute(CARD).for_program(lambda route: jax.eval_shape(lambda: run(route, *arguments)))


def test_a_sound_kernel_is_checked_once(monkeypatch, caplog):
    route = route_for(ROPE)
    assert (route.kernels, route.is_batch_invariant, caplog.text) == (("mosaic",), True, "")
    forbid_trials(monkeypatch)
    assert route_for(ROPE) == route


def test_an_operation_that_the_first_trace_missed_gets_a_trial_and_a_slow_kernel_is_named(monkeypatch, caplog):
    made = pass_every_trial(monkeypatch)
    route = route_for(ROPE)
    assert route.kernel_for(Norm(96)) == MOSAIC
    assert (made[-1][0], caplog.text) == ((Norm(96), MOSAIC), "")

    remember((Norm(160), TrialResult(MOSAIC, fault="it crashed")), (Norm(160), TrialResult(XLA, 1.0)))
    assert route.kernel_for(Norm(160)) == XLA
    assert "norm 160 wide runs on xla, so its results can depend on the batch" in caplog.text


@pytest.mark.parametrize(
    ("fault", "message"),
    [
        ("wrong", "it is wrong by 1.0e-01"),
        ("crash", "it crashed (Aborted)"),
        pytest.param("nan", "it is wrong by nan", marks=pytest.mark.slow),
        pytest.param("abort", "it crashed (Aborted)", marks=pytest.mark.slow),
        pytest.param("refuse", "too large", marks=pytest.mark.slow),
    ],
)
def test_a_kernel_that_fails_is_named_once_and_another_takes_over(monkeypatch, caplog, fault, message):
    with_fault(monkeypatch, fault)
    route = route_for(ROPE)
    assert route.kernel_for(ROPE) in candidates(ROPE, CARD)[1:]
    assert not route.is_batch_invariant
    run, arguments = cases_for(ROPE, [16])[0]
    np.testing.assert_allclose(run(route, *arguments), run(Route(), *arguments), atol=1e-5)

    forbid_trials(monkeypatch)
    assert route_for(ROPE) == route
    assert len(caplog.messages) == 1
    assert caplog.messages[0].startswith(f"Not using mosaic for {ROPE}: {message}")


def test_a_kernel_whose_bits_follow_the_batch_is_noticed(monkeypatch, caplog):
    with_fault(monkeypatch, "other bits")
    assert not route_for(ROPE).is_batch_invariant
    assert "gives a row other bits in a batch" in caplog.text


def test_a_trial_that_cannot_start_blames_no_kernel(monkeypatch, caplog):
    monkeypatch.setattr(trials, "COMMAND", [sys.executable, "-c", "raise SystemExit('the card is busy')"])
    assert route_for(ROPE).kernels == ("xla",)
    assert "the card is busy" in caplog.text
    assert not TrialResults.load(CARD).of


@pytest.mark.parametrize(
    ("fault", "message"),
    [
        ("hang", "it did not run within 3 s"),
        ("killed", "perhaps for lack of memory"),
        pytest.param("no memory", "out of memory", marks=pytest.mark.slow),
        pytest.param("card is full", "CUDA_ERROR_OUT_OF_MEMORY", marks=pytest.mark.slow),
    ],
)
def test_a_time_out_or_a_lack_of_memory_is_not_kept_as_a_fault(monkeypatch, caplog, fault, message):
    with_fault(monkeypatch, fault)
    monkeypatch.setitem(trials.LIMITS_S, "run", 3)
    monkeypatch.setattr(autotune, "_timed_out", set())
    assert route_for(ROPE).kernel_for(ROPE) != MOSAIC
    assert message in caplog.text

    monkeypatch.setattr(autotune, "_timed_out", set())  # as in the next process
    pass_every_trial(monkeypatch)
    assert route_for(ROPE).kernel_for(ROPE) == MOSAIC


def test_first_use_tries_one_kernel_and_no_timing_changes_it(monkeypatch):
    hopper = Card(90, interpret=True)
    operation = Matmul("bfloat16", "bfloat16", 64, 128)
    made = pass_every_trial(monkeypatch)
    assert choose_kernels([operation], hopper)[0].kernel == Kernel("mosaic-wgmma")
    assert len(made) == 1

    results = TrialResults.load(hopper)
    results.add(operation, TrialResult(MOSAIC, 0.001, True, slowest_seconds=0.001))
    results.save()
    assert choose_kernels([operation], hopper)[0].kernel == Kernel("mosaic-wgmma")


def test_the_next_kernel_is_tried_if_the_first_changes_a_rows_bits(monkeypatch):
    hopper = Card(90, interpret=True)
    operation = Matmul("bfloat16", "bfloat16", 64, 128)
    results = TrialResults.load(hopper)
    results.add(operation, TrialResult(Kernel("mosaic-wgmma"), 1.0, same_bits=False))
    results.save()
    pass_every_trial(monkeypatch)
    assert choose_kernels([operation], hopper)[0].kernel == MOSAIC


def test_tuning_puts_the_same_bits_before_speed_and_ignores_noise():
    first = TrialResult(MOSAIC, 1.0, True, slowest_seconds=1.2)
    wgmma = Kernel("mosaic-wgmma")
    others = [
        TrialResult(XLA, 0.1, slowest_seconds=0.1),
        TrialResult(wgmma, 0.99, True, slowest_seconds=0.99),
        TrialResult(wgmma, 0.8, True, slowest_seconds=1.1),  # one lucky round
        TrialResult(wgmma, 0.9, True, slowest_seconds=0.95),
    ]
    assert [best_of([first, other]).kernel for other in others] == [MOSAIC, MOSAIC, MOSAIC, wgmma]


def with_card_memory(monkeypatch, gigabytes):
    """As a command sees a card on which JAX has allocated nothing."""
    monkeypatch.setenv(MEMORY_FRACTION_VARIABLES[0], "0.9")
    monkeypatch.setattr(trial_memory, "_memory_stats", lambda: {"bytes_limit": 0.9 * gigabytes * 2**30})


@pytest.mark.parametrize(("gigabytes", "has_whole_card"), [(80, False), (24, True)])
def test_trials_run_from_shapes_while_the_weights_are_fetched(monkeypatch, gigabytes, has_whole_card):
    fetching = threading.Event()
    placed = []
    open_weights = CheckpointStorage.open
    to_device = loading.to_device
    monkeypatch.setattr(CheckpointStorage, "open", lambda storage: fetching.set() or open_weights(storage))
    monkeypatch.setattr(
        loading, "to_device", lambda *args, **more: placed.append(len(made)) or to_device(*args, **more)
    )
    monkeypatch.setattr(loading, "choose_route", lambda name: PallasRoute(CARD))
    with_card_memory(monkeypatch, gigabytes)
    threads = set()

    def before():
        assert fetching.wait(60)
        threads.add(threading.current_thread())

    made = pass_every_trial(monkeypatch, before)
    llm = LLM(TINY, dtype="float32", draft=TINY, cache_tokens=64)
    needed = {operation for model in (llm.model, llm.drafter.model) for operation, *_ in model.route.chosen}
    assert {trial.operation for trial, _ in made} == needed
    assert Lookup() in needed
    assert threading.main_thread() not in threads
    assert {whole for _, whole in made} == {has_whole_card}
    assert not has_whole_card or placed[0] == len(made)  # where room is short, the weights wait for the trials


def test_trials_share_what_jax_leaves_of_the_card(monkeypatch):
    with_card_memory(monkeypatch, 80)
    assert [trial_memory.processes_that_fit(has_whole_card=whole) for whole in (False, True)] == [6, 78]


@pytest.mark.parametrize("given", [None, *MEMORY_FRACTION_VARIABLES])
def test_a_command_gives_jax_the_cards_memory_unless_told_otherwise(monkeypatch, given):
    monkeypatch.setattr(os, "environ", {given: "0.5"} if given else {})
    assert CliRunner().invoke(main, ["generate", "--help"]).exit_code == 0
    assert os.environ == ({given: "0.5"} if given else {"XLA_CLIENT_MEM_FRACTION": "0.9"})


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
        return [kernel.name for kernel in candidates(operation, Card(capability), **options) if kernel.name != "triton"]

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
    remember(*((example, TrialResult(candidates(example, CARD)[0], 2e-5, True)) for example in EXAMPLES))
    facts = dict(info._kernels(PallasRoute(CARD)))
    assert facts["same tokens"].startswith("yes")
    assert facts["attention"] == "32/8 heads of 128 bfloat16: mosaic, 20 us"

    remember(
        *((ROPE, TrialResult(kernel, fault="it hung")) for kernel in candidates(ROPE, CARD)[:-1]),
        (ROPE, TrialResult(XLA, 1e-5)),
    )
    facts = list(info._kernels(PallasRoute(CARD)))
    assert ("same tokens", "no: a batch or a draft may change the bits of rope") in facts
    assert ("", "not mosaic: it hung") in facts


def test_tuning_keeps_a_faster_tiling_for_later_loads(monkeypatch):
    operation = Matmul("bfloat16", "bfloat16", 64, 128)
    faster = Kernel("mosaic", TILINGS[1])

    def result_of(kernel):
        seconds = 0.5 if kernel == faster else 1.0
        return TrialResult(kernel, seconds, True, slowest_seconds=seconds)

    pass_every_trial(monkeypatch)
    monkeypatch.setattr(
        tuning, "run_trials", lambda wanted, card: [(trial, result_of(trial.kernel)) for trial in wanted]
    )
    route = route_for(operation)
    assert route.kernel_for(operation) == MOSAIC
    assert try_tilings(SimpleNamespace(route=route)) == [(operation, result_of(faster))]
    assert route_for(operation).kernel_for(operation) == faster


@pytest.mark.first_case_in_ci
@pytest.mark.parametrize("tiles", TILINGS)
def test_each_tiling_is_right(tiles):
    operation = Matmul(FORMATS["int4"].layout, "bfloat16", 128, 1024)
    kernel = Kernel("mosaic", tiles)
    [(_, result)] = trials.run_trials([trials.Trial(operation, kernel)], CARD)
    assert (result.fault, result.same_bits) == (None, True)


def test_one_graph_is_refused_if_it_changes_a_token(monkeypatch):
    model = jax.eval_shape(lambda: random_model(SHAPES["tiny"], PallasRoute(CARD), "float32", None))
    for tokens, fault in ([1, 2], None), ([1, 3], "it changes the tokens"):
        runs = {False: (2.0, [1, 2]), True: (1.0, tokens)}
        monkeypatch.setattr(tuning, "try_loop", lambda model, _, runs=runs: runs[bool(model.route.graphed)])
        trial = try_one_graph(model, LookupDrafter())
        assert (trial.fault, trial.is_faster) == (fault, fault is None)
