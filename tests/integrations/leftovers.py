"""Finds what a guard still remembers of requests, wherever in its objects that is."""

import gc
from collections import deque

from kvguard.agents.execution import Check
from kvguard.events import Publisher
from kvguard.integrations.common.ownership import BlockContents


def leftovers(*guards, request_ids):
    """Returns the request ids and the checks that the guards reach through kvguard's objects.

    It passes over the names of the blocks' latest writers, whose number is fixed.
    """
    found, seen, waiting, request_ids = [], set(), list(guards), set(request_ids)
    while waiting:
        if id(each := waiting.pop()) in seen or isinstance(each, Publisher | BlockContents):
            continue
        seen.add(id(each))
        if (isinstance(each, str) and each in request_ids) or isinstance(each, Check):
            found.append(each)
        elif isinstance(each, dict):
            waiting += *each.keys(), *each.values()
        elif isinstance(each, list | tuple | set | deque) or type(each).__module__.startswith("kvguard"):
            waiting += gc.get_referents(each)
    return found
