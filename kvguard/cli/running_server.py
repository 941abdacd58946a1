"""Says whether a running server is protected, for `kvguard doctor URL`."""

from collections.abc import Iterable, Iterator, Sequence

from kvguard.client.server import Server, ServerError
from kvguard.server_status import ProcessStatus, sum_prompt_tokens

Row = tuple[str, str, str]  # a subject, its state and a detail
_NO_KVGUARD = (
    "kvguard does not answer here. Either this is a router, so ask its workers, or the server lacks "
    "KVGUARD_ATTACH=true, has an earlier kvguard, or could not be hooked: `grep kvguard` in its log"
)
_TIMEOUT_SECONDS = 30


def diagnose_server(url: str, key: str) -> list[Row]:
    server = Server(url, _TIMEOUT_SECONDS, key=key)
    try:
        processes = server.status()
    except ServerError as error:
        if error.status in (0, 401, 403):
            raise OSError(f"{server.url}: {error}") from None
        return [("protected", "no", _NO_KVGUARD)]
    rows = list(dict.fromkeys(_rows(processes)))
    if failed := [detail for _, state, detail in rows if state in ("failed", "not covered")]:
        return [*rows, ("protected", "no", failed[0])]
    ranks = sum(bool(process.coverage) for process in processes)
    return [*rows, ("protected", "yes", f"it stops garbage. Ranks that run on its machine: {ranks}")]


def _rows(processes: Sequence[ProcessStatus]) -> Iterator[Row]:
    for process in processes:
        if process.unguarded:
            yield "kvguard", "failed", f"this server is not guarded: {process.unguarded}"
        if process.hook_errors:
            yield "hooks", "warning", f"kvguard has failed {process.hook_errors} times in a hook: see the log"
    if not (any(each.coverage for each in processes) and any(each.controls for each in processes)):
        yield (
            "kvguard",
            "failed",
            "no guarded scheduler and rank have reported on the machine that serves HTTP",
        )
    for process in processes:
        if process.controls:
            yield from _of_scheduler(process)
        yield from (("gap", "not covered", gap) for gap in process.cache_gaps)
        if process.coverage and not process.guards_logits:
            yield "gap", "not covered", "the logits guard is off, so NaN would become text: the log says why"
        yield from (("checks", "", line) for line in process.coverage)
    yield from _served(processes)


def _of_scheduler(process: ProcessStatus) -> Iterator[Row]:
    yield from (("settings", "failed", gap) for gap in process.control_gaps)
    if not process.control_gaps:
        yield "settings", "ok", process.controls
    if process.control_problem:
        yield "control file", "warning", f"{process.control_file} is refused: {process.control_problem}"
    if process.collector:
        yield "collector", "", f"events go to {process.collector}"
    else:
        yield "collector", "absent", "findings go only to the log"


def _served(processes: Iterable[ProcessStatus]) -> Iterator[Row]:
    for source, counts in sum_prompt_tokens(processes).items():
        if total := counts.total():
            state = "ok" if counts["ok"] == total else "warning"
            yield (
                "served",
                state,
                f"{source}: {counts['ok']:,} of {total:,} prompt tokens were checked and intact",
            )
