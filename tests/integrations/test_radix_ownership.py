"""The rules of ownership for a radix cache, with no engine."""

import numpy as np
import pytest

from kvguard.integrations.common.cache_spec import CacheGroup
from kvguard.integrations.common.error_boundary import ErrorBoundary
from kvguard.integrations.common.ownership import ownership_reporter
from kvguard.integrations.common.radix_cache import Prefix
from kvguard.integrations.common.radix_ownership import RadixOwnership
from kvguard.integrations.common.settings import GuardSettings

PAGE = 2
STATE, WINDOW = CacheGroup(1 << 30, holds="state"), CacheGroup(PAGE, window=3)


class Tree:
    def __init__(self, *others, sees_checkpoints=False):
        groups, settings = [CacheGroup(PAGE), *others], GuardSettings()
        reporter, boundary = ownership_reporter(settings), ErrorBoundary(settings, "worker")
        self.rules = RadixOwnership(groups, [64] * len(groups), sees_checkpoints, reporter, boundary)

    def fill(self, *tables, **fields):
        for group, pages in enumerate(tables):
            self.rules.allocated(group, np.array(pages))
        self.rules.cached(prefix("a", tables, **fields), 0, None)

    def hit(self, *tables, **fields):
        """Returns the tokens before the first wrong page, if there is one."""
        rejection = self.rules.hit(prefix("b", tables, **fields), "fail")
        return rejection and rejection.good_tokens


def prefix(name, tables, **fields):
    return Prefix(name, list(map(np.array, tables)), **{"token_ids": range(len(tables[0]) * PAGE), **fields})


@pytest.mark.parametrize(
    ("fields", "good_tokens"),
    [({"token_ids": [0, 1, 2, 9, 4, 5]}, 2), ({"namespace": "salt"}, 0), ({"adapter": "x"}, 0)],
)
def test_intact_pages_of_other_content_are_a_finding(counts, fields, good_tokens):
    (tree := Tree()).fill([4, 5, 6])
    assert tree.hit([4, 5, 6], **fields) == good_tokens
    assert tree.hit([4, 5, 6]) is None, "they are right for their own tokens"
    (found,) = counts.incidents()
    assert (found.kind, found.blame, found.request_id) == ("other_tokens", "engine", "b")
    assert "request 'a'" in found.detail


def test_a_page_that_the_tree_still_lists_after_it_was_allocated_again_is_a_finding(counts):
    (tree := Tree()).fill([4, 5, 6])
    tree.rules.allocated(0, np.array([5]))
    assert tree.hit([4, 5, 6]) == 2
    assert counts.by("findings") == {"ownership unwritten_block engine": 1}


def test_a_page_that_was_cached_before_its_last_token_was_computed_is_a_finding(counts):
    (tree := Tree()).fill([4, 5, 6], computed=5)
    assert [tree.hit([4, 5]), tree.hit([4, 5, 6])] == [None, 4]
    assert counts.by("findings") == {"ownership unwritten_block engine": 1}


def test_pages_that_reached_the_tree_unseen_are_unverified_once(counts):
    (tree := Tree()).rules.allocated(0, np.array([4, 5]))
    assert [tree.hit([4, 5]), tree.hit([4, 5])] == [None, None]
    assert counts.by("checks", "ownership") == {"unverified": 1, "ok": 1}


def test_the_pages_of_a_request_with_media_may_have_other_token_ids(counts):
    (tree := Tree()).fill([4, 5])
    assert tree.hit([4, 5], token_ids=[7] * 4, is_text=False) is None
    assert counts.by("checks", "ownership") == {"unverified": 1}


def test_a_running_request_that_is_given_another_prompts_pages_is_rejected(counts):
    (tree := Tree()).fill([4, 5])
    tree.rules.allocated(0, np.array([6]))
    tree.rules.cached(prefix("b", [[4, 5, 6]], token_ids=[0, 1, 9, 3, 4, 5]), 7, "recompute")
    ((step, rejection),) = tree.rules.wrong_pages
    assert (step, rejection.decision.action, rejection.good_tokens) == (7, "recompute", 2)


@pytest.mark.parametrize("group", [STATE, WINDOW])
def test_every_group_must_reach_the_end_of_the_hit_for_these_tokens(counts, group):
    (tree := Tree(group)).fill([4, 5], [0, 9])
    tree.rules.cached(prefix("a", [[4, 5, 6], [0, 0, 8]]), 0, None)
    assert [tree.hit([4, 5, 6], [0, 0, last]) for last in (8, 9, 0)] == [None, 4, 4]
    assert [each.kind for each in counts.incidents()] == ["other_tokens", "missing_block"]
    assert tree.hit([4, 5, 6], [0, 0, 0], needs_every_group=False) is None


def test_a_page_behind_the_window_may_be_anyones(counts):
    (tree := Tree(WINDOW)).fill([4, 5, 6], [7, 8, 9])
    assert tree.hit([4, 5, 6], [9, 7, 9]) is None


@pytest.mark.parametrize("is_saved", [True, False])
def test_a_cached_state_must_be_one_that_a_step_was_told_to_save(counts, is_saved):
    tree = Tree(STATE, sees_checkpoints=True)
    tree.rules.checkpointed(np.array([9]))  # for its last owner
    tree.rules.allocated(1, np.array([9]))
    tree.rules.checkpointed(np.array([9 if is_saved else 8]))
    tree.rules.cached(prefix("a", [[4, 5], [0, 9]]), 0, None)
    assert tree.hit([4, 5], [0, 9]) == (None if is_saved else 2)


def test_a_hit_is_not_ok_if_its_states_are_not_followed(counts):
    (tree := Tree()).fill([4, 5])
    tree.rules.has_every_group = False
    assert tree.hit([4, 5]) is None
    assert counts.by("unverified", "ownership") == {"not_covered": 1}
