"""Finds how a pod gets its traffic, takes it out that way, and puts it back."""

import json
from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from typing import NamedTuple

from kubernetes import client

from kvguard.quarantine.pods import TIMEOUT, Labels, Pod, Pods, Quarantined, now
from kvguard.quarantine.routers import Entry, Router, routers_among, worth_keeping

_POOL_APIS = ("inference.networking.k8s.io", "v1"), ("inference.networking.x-k8s.io", "v1alpha2")
# Dynamo watches the Services that have these labels or, in its container mode, the pods.
_DYNAMO = {"nvidia.com/dynamo-discovery-enabled": "true"}
_ROUTER_ERRORS = OSError, ValueError, LookupError


class Selector(NamedTuple):
    owner: str
    labels: Labels


class Routes(NamedTuple):
    """These send one pod its requests."""

    selectors: list[Selector]
    lists: dict[str, list[Entry]]  # by router
    problems: list[str]

    @property
    def names(self) -> list[str]:
        return list(dict.fromkeys([*(each.owner for each in self.selectors), *map(_router_name, self.lists)]))


class Rotation:
    """It holds the namespace as it was when this was made."""

    def __init__(self, pods: Pods, listed: Mapping[str, Pod], more_routers: Sequence[str]) -> None:
        self._pods = pods
        routers = [*routers_among(listed.values()), *(Router(each, each, []) for each in more_routers)]
        self._routers = {each.name: each for each in routers}
        self.selectors = [
            *_services(pods),
            *_inference_pools(pods.namespace),
            *(Selector(_router_name(each.name), own) for each in routers for own in each.selectors),
        ]
        if any(pod.matches(_DYNAMO) for pod in listed.values()):
            self.selectors.append(Selector("Dynamo", _DYNAMO))

    def routes(self, pod: Pod) -> Routes:
        found = Routes([each for each in self.selectors if pod.matches(each.labels)], {}, [])
        for name, router in self._routers.items():
            try:
                if entries := router.entries(pod):
                    found.lists[name] = entries
            except _ROUTER_ERRORS as error:
                found.problems.append(f"{_router_name(name)} cannot be asked ({error})")
        return found

    def take_out(self, pod: Pod, routes: Routes, reason: str, preferred_label: str) -> list[str]:
        """Returns what has gone wrong."""
        labels = {key: pod.labels[key] for key in _fewest_keys(routes.selectors, preferred_label)}
        return self.keep_out(pod, routes, Quarantined(reason=reason, time=now(), labels=labels))

    def keep_out(self, pod: Pod, routes: Routes, record: Quarantined) -> list[str]:
        """A router that has restarted may list the pod again. Returns what has gone wrong."""
        lists = {name: list(map(worth_keeping, entries)) for name, entries in routes.lists.items()}
        if (record := record.model_copy(update={"routers": record.routers | lists})) != pod.record:
            self._pods.keep_out(pod, record)
        problems = list(routes.problems)
        for name, entries in routes.lists.items():
            try:
                if not self._pods.dry_run:
                    self._routers[name].remove(pod, entries)
            except _ROUTER_ERRORS as error:
                problems.append(f"{_router_name(name)} has not dropped it ({error})")
        return problems

    def put_back(self, pod: Pod) -> None:
        """If this fails, the pod keeps its record, so that it can be tried again."""
        assert pod.record
        # A router that is a pod may have gone. One that was given by its address has not been asked.
        if left := [name for name in pod.record.routers if "://" in name and name not in self._routers]:
            raise ValueError(f"{pod.name} was taken from other routers too: give --router {','.join(left)}")
        self._pods.restore_labels(pod)
        for name, entries in pod.record.routers.items():
            if (router := self._routers.get(name)) and not self._pods.dry_run:
                self._list_again(router, pod, entries)
        self._pods.forget(pod)
        self._pods.note(pod, "Normal", "KVGuardReleased", "It is back in rotation.")

    def _list_again(self, router: Router, pod: Pod, entries: list[Entry]) -> None:
        if router.entries(pod) or router.add(pod, entries):
            return
        for selector in filter(pod.matches, router.selectors):  # it never discovers one pod twice
            with self._pods.stand_in(pod, selector):
                if router.soon_lists(pod):
                    return
        raise OSError(f"{_router_name(router.name)} does not take {pod.name} back: restart that router")


def _router_name(name: str) -> str:
    return f"the router {name}"


def _services(pods: Pods) -> Iterator[Selector]:
    """One that has pods before they are ready gives the ranks of an engine their names, and no traffic."""
    answer = pods.api.list_namespaced_service(pods.namespace, _preload_content=False, **TIMEOUT)
    for each in json.loads(answer.data)["items"]:
        if not each["spec"].get("publishNotReadyAddresses"):
            yield Selector(f"the Service {each['metadata']['name']}", each["spec"].get("selector", {}))


def _inference_pools(namespace: str) -> Iterator[Selector]:
    for group, version in _POOL_APIS:
        try:
            pools = client.CustomObjectsApi().list_namespaced_custom_object(
                group, version, namespace, "inferencepools", **TIMEOUT
            )
        except client.ApiException as error:
            if error.status != 404:  # which says that the cluster has no such kind
                raise
            continue
        for each in pools["items"]:
            selector = each["spec"]["selector"]
            yield Selector(
                f"the InferencePool {each['metadata']['name']}", selector.get("matchLabels", selector)
            )


def _fewest_keys(selectors: Sequence[Selector], preferred: str) -> Iterator[str]:
    """Yields labels, one of which each selector needs."""
    while selectors:
        counts = Counter(key for each in selectors for key in sorted(each.labels))
        yield (key := preferred if preferred in counts else counts.most_common(1)[0][0])
        selectors = [each for each in selectors if key not in each.labels]
