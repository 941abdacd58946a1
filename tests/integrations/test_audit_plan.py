import pytest

from kvguard.integrations.common.audit_plan import MAX_TOKENS, AuditPlanner, Origin
from kvguard.integrations.common.cache_spec import CacheGroup
from kvguard.integrations.common.settings import GuardSettings

PLAIN, WINDOW, STATE = CacheGroup(16), CacheGroup(16, window=40), CacheGroup(16, holds="state")


def planner(groups=(PLAIN,), **settings):
    own = AuditPlanner(groups, 16, GuardSettings(**settings), extra_steps=1)
    while not own.step(64):
        pass
    return own


def cached(start, _):
    return start


@pytest.mark.parametrize("hit_for", [cached, lambda *_: 0], ids=["with a prefix cache", "without"])
@pytest.mark.parametrize("budget", [0.005, 0.05])
def test_audits_take_their_share_of_the_work_and_no_more(budget, hit_for):
    own, spent, steps = planner(audit_budget=budget), 0, 200_000
    for _ in range(steps):
        if own.step(64) and (plan := own.plan(Origin("transfer", 0, 1000), hit_for)):
            spent += plan.stop - plan.hit + 64
    assert spent / (64 * steps) == pytest.approx(budget, rel=0.03)


def test_every_block_of_a_transfer_is_drawn_and_none_of_its_prefix_hit():
    own = planner()
    plans = [own.plan(Origin("transfer", 32, 100), cached) for _ in range(50)]
    assert {(*each.starts, each.stop) for each in plans} == {(32, 48), (48, 64), (64, 80), (80, 96)}


def test_a_share_is_sampled():
    own = planner(audit_share=0.25)
    assert 200 < sum(bool(own.plan(Origin("cache", 0, 64), cached)) for _ in range(1000)) < 300


def test_a_long_prefix_that_is_not_cached_is_never_computed():
    own = planner()
    assert max(own.plan(Origin("cache", 0, 100_000), lambda *_: 0).stop for _ in range(200)) <= MAX_TOKENS


def test_a_workers_own_block_is_audited_only_over_the_prefix_that_it_was_computed_over():
    assert (own := planner()).plan(Origin("own", 48, 100), lambda *_: 32) is None
    assert (own.is_due, own.wants_own) == (True, False)  # so a transfer takes its turn


def test_a_state_is_compared_only_where_it_still_is_and_a_window_only_within_it():
    own, last = planner((PLAIN, WINDOW, STATE)), Origin("transfer", 0, 100, has_state=True)
    assert own.plan(last, cached) == (96, [96, 96, 96], 100)
    plans = {
        (*plan.starts, plan.stop) for _ in range(99) if (plan := own.plan(Origin("cache", 0, 100), cached))
    }
    assert {(0, 16, 16, 16), (48, 61, 64, 64), (80, 80, 96, 96)} <= plans


def test_its_own_blocks_come_first_and_then_take_every_fourth_turn():
    own, turns = planner(), []
    for _ in range(16):
        turns.append(own.wants_own)
        own.plan(Origin("own" if turns[-1] else "transfer", 0, 64), cached)
    assert turns == [True] * 9 + [False, False, False, True] + [False] * 3


@pytest.mark.parametrize("source", ["own", "cache", "transfer"])
def test_a_hybrid_is_audited_however_large_its_blocks_are(source):
    size = 2 * MAX_TOKENS + 16
    own = AuditPlanner([CacheGroup(size), CacheGroup(size, holds="state")], size, GuardSettings(), 1)
    assert own.plan(Origin(source, 0, 3 * size + 5), lambda *_: 0).stop == size
