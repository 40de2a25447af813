from jaxinfer import Completion, Stats
from jaxinfer.bench.speed import Speed, by_category


def test_requests_add_up_by_their_time_and_their_offers():
    slow = Completion("", [0] * 11, [], "stop", [], Stats(1.0, 2.0, 10, 0, [10], [0], 0.1), [])
    fast = Completion("", [0] * 31, [], "stop", [], Stats(3.0, 6.0, 10, 0, [10, 8], [10, 6], 0.3), [])
    total = by_category([("a", Speed.of(slow)), ("b", Speed.of(fast))])["all"]
    assert (total.tokens_per_s, total.tokens_per_step, total.mean_ttft_s) == (4, 2, 2)
    assert (total.acceptance_by_depth, total.draft_share) == ([0.5, 0.75], 0.2)
