from scripts.soak import soak


def test_a_short_soak_loses_no_page_and_changes_no_reply():
    outcomes, preemptions, _ = soak(400, 40, 0.01, print, batch=2)
    assert len(outcomes) == 4 and outcomes["equal to its reply alone"] > 250
    assert preemptions > 0
