"""Says whether each of vLLM's connectors is a peer, a store or unknown, by the names of its classes.

For a new peer, say which id both sides have for a transfer and where the sender listens, unless the prefill
response carries the envelope. For a new store, say whether others write to it, where its folder is, whether
it changes bytes, and whether a load overwrites the prefix hit.
"""

import os
import re
import sys
from collections.abc import Iterator, Mapping
from typing import Any, NamedTuple
from urllib.parse import urlsplit

from kvguard.events.settings import zmq_endpoint
from kvguard.integrations.common.request import SealAddress
from kvguard.integrations.common.stores import Store

Params = Mapping[str, Any]  # a request's `kv_transfer_params`, which a client can set

_RANDOM_SUFFIX = re.compile("-[0-9a-f]{8}$", re.IGNORECASE)  # which vLLM adds to each request id
_LATER_PROMPT = re.compile(r"(\d+_)?cmpl-.*-[1-9]\d*", re.DOTALL)
_PACKAGES = "vllm", "lmcache", "kvbm"  # that define the connectors which are named here
_LMCACHE_SHARED = (
    "remote_url remote_config_url enable_p2p enable_pd gds_path maru_path mp_host storage_plugins "
    "remote_storage_plugins extra_config"
)
_SHARED_STORES = (
    "LMCacheMPConnector",
    "LMCacheMPConnectorUpstream",
    "MooncakeStoreConnector",
    "FlexKVConnectorV1",
    "HF3FSKVConnector",
    "UMBPStoreConnector",
)


class Peer:
    """A pull's envelope travels in the prefill response. The other peers have a side channel."""

    def __init__(self, name: str, connector: Any) -> None:
        self.name, self._connector = name, connector

    def transfer_id(self, request_id: str, params: Params) -> str | None:
        """Returns the name that both sides have for a transfer, if its envelope takes the side channel."""
        return None

    def own_address(self) -> tuple[str, int] | None:
        """Returns the host and port at which this connector meets its peers. Ours lies a fixed way above."""
        return None

    def seal_address(self, request_id: str, params: Params, port_offset: int) -> SealAddress | None:
        try:
            host, port = self._remote_address(params)
            endpoint = side_channel_endpoint(host, port + port_offset)
        except (LookupError, TypeError, ValueError):
            return None
        transfer_id = self.transfer_id(request_id, params)
        return None if transfer_id is None else SealAddress(endpoint, transfer_id)

    def _remote_address(self, params: Params) -> tuple[str, int]:
        return params["remote_host"], int(params["remote_port"])


class _NixlPush(Peer):
    def transfer_id(self, request_id: str, params: Params) -> str | None:
        """From 0.36 the router names the transfer. Before that, both sides had one request id."""
        return str(params.get("transfer_id") or _RANDOM_SUFFIX.sub("", request_id))

    def own_address(self) -> tuple[str, int] | None:
        own = self._connector.connector_scheduler
        return own.side_channel_host, own.side_channel_port


class _Mooncake(Peer):
    """The ranks of data parallelism share one bootstrap server, and their engine ids end in their numbers."""

    def transfer_id(self, request_id: str, params: Params) -> str | None:
        return str(params["transfer_id"]) if params.get("transfer_id") else None

    def own_address(self) -> tuple[str, int] | None:
        config = self._connector._vllm_config
        given = config.kv_transfer_config.get_from_extra_config("bootstrap_server_address", None)
        port = urlsplit(f"//{given}").port if given else os.environ.get("VLLM_MOONCAKE_BOOTSTRAP_PORT")
        rank = _dp_rank(config.kv_transfer_config.engine_id)
        return os.environ.get("VLLM_HOST_IP") or "0.0.0.0", int(port or 8998) + rank

    def _remote_address(self, params: Params) -> tuple[str, int]:
        url = urlsplit(str(params["remote_bootstrap_addr"]))
        if not url.hostname or not url.port:
            raise ValueError("the bootstrap server's address is no URL")
        return url.hostname, url.port + _dp_rank(params["remote_engine_id"])


class Unknown(NamedTuple):
    name: str


Protocol = Peer | Store | Unknown
_PEERS = {
    "NixlPushConnector": _NixlPush,
    "NixlPullConnector": Peer,
    "MooncakeConnector": _Mooncake,
    "MooncakePullConnector": _Mooncake,
}


class Protocols:
    """Describes a connector and all those inside it."""

    def __init__(self, connector: Any) -> None:
        self._connector = connector
        self._by_id = {id(each): _protocol(each) for each in _leaves(connector)}
        self.peer = next((each for each in self._by_id.values() if isinstance(each, Peer)), None)
        self.stores = [each for each in self._by_id.values() if isinstance(each, Store)]

    @property
    def why_no_own_requests(self) -> str | None:
        """Some connectors fail on a request that did not come from their router."""
        unknown = (each.name for each in self._by_id.values() if isinstance(each, Unknown))
        return next((f"kvguard does not know {name}" for name in unknown), None)

    def loading(self, request_id: str) -> Protocol:
        """Returns the one that has just matched a request's tokens. `PdConnector` asks only its first."""
        connector = self._connector
        while children := _children(connector):
            plan = getattr(connector, "_load_plans", {}).get(request_id)
            chosen = (
                set(plan.connector_indices) if plan else {connector._requests_to_connector.get(request_id, 0)}
            )
            if len(chosen) > 1:
                return Unknown("several connectors")
            connector = children[chosen.pop()]
        return self._by_id[id(connector)]

    @property
    def unknown_names(self) -> list[str]:
        return [each.name for each in self._by_id.values() if isinstance(each, Unknown)]

    def summary(self) -> list[str]:
        lines = []
        for each in self._by_id.values():
            if isinstance(each, Peer):
                way = "the router" if type(each) is Peer else "a side channel"
                lines.append(f"transfers of {each.name}: sealed, through {way}")
            elif isinstance(each, Unknown):
                lines.append(
                    f"loads of {each.name}: only scanned for NaN (no_seal), because kvguard does not know it"
                )
        return lines or ([] if self._by_id else ["connector: none"])


def side_channel_endpoint(host: str, port: int) -> str:
    return zmq_endpoint(f"[{host}]:{port}" if ":" in host else f"{host}:{port}")


def has_several_prompts(*request_ids: object) -> bool:
    """vLLM numbers the prompts of a completion request from 0, at the end of their ids."""
    return any(_LATER_PROMPT.fullmatch(_RANDOM_SUFFIX.sub("", str(each))) for each in request_ids)


def _children(connector: Any) -> list[Any]:
    return list(connector._connectors) if "MultiConnector" in _lineage(connector) else []


def _leaves(connector: Any) -> Iterator[Any]:
    if children := _children(connector):
        for child in children:
            yield from _leaves(child)
    elif connector is not None:
        yield connector


def _lineage(connector: Any) -> list[str]:
    """Leaves out other packages' classes, since vllm-ascend's `MooncakeConnector` has another protocol."""
    return [each.__name__ for each in type(connector).__mro__ if each.__module__.split(".")[0] in _PACKAGES]


def _protocol(connector: Any) -> Protocol:
    name = type(connector).__name__
    if getattr(connector, "_layerwise", False):  # its blocks leave before a seal could
        return Unknown(f"{name} in layer-wise mode")
    for base in _lineage(connector):
        if base in _PEERS:
            return _PEERS[base](name, connector)
        if store := _store(base, name, connector):
            return store
    return Unknown(name)


def _store(base: str, name: str, connector: Any) -> Store | None:
    if base == "ExampleConnector":
        return Store(name, folder=connector._storage_path, chunk=sys.maxsize, overwrites_hits=True)
    if base == "OffloadingConnector":
        extra = _extra_config(connector)
        spec, tiers = extra.get("spec_name", "CPUOffloadingSpec"), extra.get("secondary_tiers") or []
        is_host_only = spec in ("CPUOffloadingSpec", "TieringOffloadingSpec") and not tiers
        # With an object store or a peer's tier beside the disk, not every writer sees that folder.
        folders = [each.get("root_dir", "") for each in tiers or [extra]]
        folder = folders[0] if len(folders) == 1 else ""
        return Store(
            name, is_shared=not is_host_only, folder=folder, size=int(extra.get("cpu_bytes_to_use") or 0)
        )
    if base == "SimpleCPUOffloadConnector":
        return Store(name, is_shared=False)
    if base in ("LMCacheConnectorV1", "LMCacheConnectorV1Dynamic"):
        return _lmcache(name, getattr(connector._lmcache_engine, "config", None), _extra_config(connector))
    if base == "DynamoConnector":  # KVBM
        return Store(name, can_fail_loads=False)
    return Store(name) if base in _SHARED_STORES else None


def _extra_config(connector: Any) -> Params:
    return dict(connector._kv_transfer_config.kv_connector_extra_config)


def _lmcache(name: str, config: Any, extra: Params) -> Store:
    """Describes LMCache inside the worker's process. A server of its own does not tell us its settings."""
    is_shared = config is None or any(getattr(config, each, None) for each in _LMCACHE_SHARED.split())
    codec = getattr(config, "remote_serde", None) if is_shared else None
    lossy = "" if codec in (None, "naive") else f"its codec is {codec}"
    if getattr(config, "enable_blending", False):
        lossy = "it blends"
    chunk = getattr(config, "chunk_size", sys.maxsize)
    overwrites_hits = bool(extra.get("use_native") or getattr(config, "use_layerwise", False))
    return Store(name, is_shared, lossy=lossy, chunk=chunk, overwrites_hits=overwrites_hits)


def _dp_rank(engine_id: object) -> int:
    match = re.search(r"_dp(\d{1,4})$", str(engine_id))
    return int(match[1]) if match else 0
