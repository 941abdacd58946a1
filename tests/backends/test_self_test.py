import pytest

from kvguard.check_types import CheckSkipped
from kvguard.kernels import dispatch
from kvguard.kernels.reference import ReferenceBackend
from tests.caches import Paged, request


def spoilt_first_pass(**fields):
    first_pass = ReferenceBackend._first_pass
    return "_first_pass", lambda backend, job: first_pass(backend, job)._replace(**fields)


@pytest.fixture
def afresh(monkeypatch):
    monkeypatch.setenv("KVGUARD_BACKEND", "reference")
    dispatch.self_test_failure.cache_clear()
    yield
    dispatch.self_test_failure.cache_clear()


@pytest.mark.parametrize(
    ("method", "broken", "problem"),
    [
        (*spoilt_first_pass(suspects=[]), "missed a NaN"),
        (*spoilt_first_pass(suspects=[0]), "found NaN in clean bytes"),
        (*spoilt_first_pass(by_range=bytes(16)), "digest of known bytes is wrong"),
        ("locate", lambda *_: [], "placed or counted"),
        ("zero", lambda *_: None, "did not scrub"),
        ("start", lambda *_: 1 / 0, "ZeroDivisionError"),
    ],
)
def test_a_backend_that_fails_is_not_used(afresh, monkeypatch, caplog, method, broken, problem):
    monkeypatch.setattr(ReferenceBackend, method, broken)
    caches = [Paged(request(), [0, 1, 2]) for _ in range(2)]
    assert len(caplog.records) == 1, "it runs, and is logged, once"
    for cache in caches:
        with pytest.raises(CheckSkipped, match=f"reference backend failed its self-test.*{problem}"):
            cache.scan()
