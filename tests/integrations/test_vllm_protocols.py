"""Which protocol a connector is taken for."""

from types import SimpleNamespace

import pytest

from kvguard.integrations.vllm.protocols import Protocols, Unknown


def connector(name, module="vllm.connectors", **attributes):
    return type(name, (), {"__module__": module, **attributes})()


@pytest.mark.parametrize(
    "other",
    [
        connector("MooncakeConnector", "vllm_ascend.distributed.mooncake_connector"),
        connector("MooncakeConnector", _layerwise=True),
    ],
)
def test_a_connector_with_a_known_name_and_another_protocol_is_only_scanned(other):
    protocols = Protocols(other)
    assert (protocols.peer, "only scanned" in protocols.summary()[0]) == (None, True)
    assert Protocols(connector("MooncakeConnector")).peer


def test_a_load_is_of_the_connector_that_a_multi_connectors_plan_names():
    children = [connector("SimpleCPUOffloadConnector"), connector("NixlPullConnector")]
    plans = {
        name: SimpleNamespace(connector_indices=own) for name, own in {"one": (1,), "both": (0, 1)}.items()
    }
    outer = connector("MultiConnector", _connectors=children, _requests_to_connector={}, _load_plans=plans)
    protocols = Protocols(outer)
    assert protocols.loading("one") is protocols.peer
    assert isinstance(protocols.loading("both"), Unknown)


def test_a_pushed_transfer_has_the_routers_name_if_it_gives_one():
    peer = Protocols(connector("NixlPushConnector")).peer
    assert peer.transfer_id("cmpl-a-0123abcd", {"transfer_id": "t"}) == "t"
    assert peer.transfer_id("cmpl-a-0123abcd", {}) == "cmpl-a"
