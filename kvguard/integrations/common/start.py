"""Makes the guard that a rank's cache and settings call for, and says what it covers."""

from collections.abc import Sequence

from kvguard import server_status
from kvguard.agents.reporter import log
from kvguard.check_types import Reason
from kvguard.events.metrics import UNGUARDED
from kvguard.integrations.common.error_boundary import ErrorBoundary
from kvguard.integrations.common.guard import CacheGuard, NullGuard, WorkerGuard
from kvguard.integrations.common.pools import WorkerPools
from kvguard.integrations.common.settings import GuardSettings
from kvguard.integrations.common.sidecar_guard import SidecarGuard
from kvguard.integrations.common.stores import StorePlan


def create_guard(
    cache: WorkerPools,
    settings: GuardSettings,
    boundary: ErrorBoundary,
    stores: StorePlan = StorePlan(),  # noqa: B008
    notes: Sequence[str] = (),
) -> WorkerGuard:
    """`notes` are the engine's own part of the line that says what is covered."""
    if not cache.pools:
        boundary.report_unguarded(f"there are only {cache.not_covered or 'layers with no KV cache'}")
        return NullGuard(boundary, settings, Reason.NOT_COVERED)
    failures = () if settings.sidecar else (pool.self_test_failure for pool in cache.pools)
    if failure := next(filter(None, failures), None):
        boundary.report_unguarded(failure)
        return NullGuard(boundary, settings, Reason.SELF_TEST_FAILED)
    guard = (SidecarGuard if settings.sidecar else CacheGuard)(cache, stores, settings, boundary)
    coverage = [*cache.summary(), guard.scans.summary(), *stores.summary(), *notes]
    log.info(
        "kvguard: %s; collector: %s; %s", settings.controls, settings.collector or "none", "; ".join(coverage)
    )
    boundary.reporter.set(UNGUARDED, (), 0)
    left_out = [f"not covered: {cache.not_covered}"] if cache.not_covered else []
    server_status.update(coverage=coverage, cache_gaps=settings.gaps + left_out + cache.gaps)
    return guard
