"""Who is named, from the audits that agents' heartbeats count."""

import random

import pytest

from kvguard.collector.audits import PERIOD_SECONDS, PERIODS, Audits, outliers
from tests.collector.messages import ClockedState, page_of


def fleet(prefills, decodes, wrong, rate=1.0, audits=40, noise=0.0, seed=0):
    """Each decode worker audits each prefill worker. A pair disagrees at `rate` if one of it is wrong."""
    source, pairs = random.Random(seed), {}
    for pair in ((f"d{d}", f"p{p}") for d in range(decodes) for p in range(prefills)):
        chance, total = rate if set(pair) & set(wrong) else noise, source.randint(audits // 4, audits)
        pairs[pair] = Audits(total, sum(source.random() < chance for _ in range(total)))
    return pairs


@pytest.mark.parametrize(
    ("prefills", "decodes", "wrong"),
    [
        (2, 1, {"p1"}),
        (1, 2, {"d0"}),
        (2, 2, {"d1"}),
        (8, 4, {"p3"}),
        (8, 4, {"p3", "d2"}),
        (30, 50, {"p1", "p7"}),
    ],
)
def test_the_workers_that_disagree_with_everyone_are_named(prefills, decodes, wrong):
    assert outliers(fleet(prefills, decodes, wrong)) == wrong


def test_a_fault_that_shows_in_few_audits_is_named_too():
    assert [outliers(fleet(4, 4, {"p2"}, 0.05, 400, seed=seed)) for seed in range(20)] == [{"p2"}] * 20


def test_two_workers_alone_or_a_fleet_that_all_disagrees_name_nobody():
    assert outliers(fleet(1, 1, {"p0"})) == set()
    assert outliers(fleet(3, 3, {"p0", "p1", "p2"})) == set()


def test_even_noise_names_nobody():
    for seed in range(300):
        assert outliers(fleet(1 + seed % 5, 1 + seed % 7, (), audits=400, noise=0.02, seed=seed)) == set(), (
            seed
        )


def test_a_worker_that_disagrees_with_itself_needs_no_third():
    assert outliers({("w", "(self)"): Audits(5, 3), ("v", "(unknown)"): Audits(9, 9)}) == {"w"}


def test_a_worker_is_named_in_the_metrics_and_on_the_page_until_its_audits_are_old():
    clocked = ClockedState()

    def beat(sequence, findings):
        counts = [[["good", "ok", "0.01"], 10 * sequence], [["<bad>", "corrupt", "1.0"], findings]]
        clocked.beat(sequence, worker="d", series={"kvguard_audit_difference": counts})
        clocked.beat(sequence, worker="<bad>", boot="b")

    beat(1, 50)  # of which the collector cannot tell the age
    assert clocked.values("kvguard_audit_outlier") == []
    beat(2, 60)
    assert (
        clocked.values("kvguard_audit_outlier")
        == clocked.values("kvguard_audit_outlier", worker="<bad>")
        == [1]
    )
    assert clocked.values("kvguard_audit_difference_bucket", peer="<bad>", le="1.0") == [60]
    assert "&lt;bad&gt; computes other KV" in page_of(clocked.state, "")
    clocked.now = PERIODS * PERIOD_SECONDS
    beat(3, 60)
    assert clocked.values("kvguard_audit_outlier") == []
