"""Probes several servers with the same prompts, and says which of them are wrong."""

from collections.abc import Callable, Iterable, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, field
from random import Random
from statistics import median

from kvguard.client import paths
from kvguard.client.baseline import VERSION, Baseline
from kvguard.client.judge import Result, Sample, Status, compare
from kvguard.client.server import Server, ServerError

MAX_SERVERS = 128
_AT_ONCE = 16


@dataclass(eq=False)
class Probed:
    name: str
    server: Server
    results: list[Result] = field(default_factory=list)
    sample: Sample | None = None
    is_disputed: bool = False  # it differs from others, and nothing says who is right

    @property
    def status(self) -> Status:
        return _worst(result.status for result in self.results)

    def as_baseline(self) -> Baseline:
        assert self.sample
        answers = [own for _, own in self.sample.rows]
        return Baseline(VERSION, self.server.model, self.server.dialect.is_chat, self.sample.plan, answers)


def status_of(servers: Sequence[Probed]) -> Status:
    return _worst("wrong" if each.is_disputed else each.status for each in servers)


def probe(
    servers: Sequence[Probed], tokens: int, baseline: Baseline | None, answered: Callable[[], object]
) -> None:
    """Fills in each server's results. `tokens` is the most that one gets as prompts, without a baseline."""
    if len(servers) > MAX_SERVERS:
        raise ValueError(f"one probe takes at most {MAX_SERVERS} servers, and these are {len(servers)}")

    def connect(probed: Probed) -> int | None:
        try:
            return paths.connect(probed.server, paths.MIN_TOKENS if baseline else tokens)
        except ServerError as error:
            probed.results.append(Result("server", "inconclusive", str(error)))
            return None

    def ask(probed: Probed) -> None:
        try:
            probed.sample = Sample(plan, paths.ask(probed.server, plan, answered))
            probed.results += probed.sample.results()
        except ServerError as error:
            probed.results.append(Result("server", "inconclusive", str(error)))

    with ThreadPoolExecutor(_AT_ONCE) as threads:
        sentences = [count for count in threads.map(connect, servers) if count]
        plan = baseline.plan if baseline else paths.new_plan(Random(), min(sentences, default=0))
        list(threads.map(ask, [each for each in servers if not each.results]))
    samples = {each: each.sample for each in servers if each.sample}
    if baseline:
        kept = Sample(plan, baseline.answers)
        for each, sample in samples.items():
            is_alike = each.server.dialect.is_chat == baseline.is_chat
            each.results.append(
                compare("baseline", sample, kept, "the baseline") if is_alike else _other_api("baseline")
            )
    if len(samples) > 1:
        _compare_with_each_other(samples)


def _compare_with_each_other(samples: dict[Probed, Sample]) -> None:
    """A server is the odd one if most of all disagree with it. One that is wrong by itself has no vote."""
    voters = [each for each in samples if each.status != "wrong"]
    votes = {
        probed: {
            voter: compare("peers", sample, samples[voter], voter.name)
            for voter in voters
            if voter is not probed and voter.server.dialect.is_chat == probed.server.dialect.is_chat
        }
        for probed, sample in samples.items()
    }
    against = {
        probed: [each for each, vote in own.items() if vote.status == "wrong"]
        for probed, own in votes.items()
    }
    majority = {voter for voter in voters if 2 * (1 + len(votes[voter]) - len(against[voter])) > len(voters)}
    for probed, own in votes.items():
        if not own:
            if any(voter is not probed for voter in voters):
                probed.results.append(_other_api("peers"))
            continue
        ranked = sorted(own.values(), key=lambda vote: median(vote.differences) / vote.limit)
        result = ranked[(len(own) - 1) // 2 if probed in majority else len(own) // 2]
        # Two can both be in the majority, if the others are too noisy to tell them apart.
        rivals = [each for each in against[probed] if not majority or {each, probed} <= majority]
        if rivals:
            probed.is_disputed = True
            result = own[rivals[0]]
            result.status = "inconclusive"
            result.detail += ". One of them is wrong: add a server that you trust, or --against"
        probed.results.append(result)


def _other_api(path: str) -> Result:
    return Result(
        path, "inconclusive", "they cannot be compared, because only one of them takes plain prompts"
    )


def _worst(statuses: Iterable[Status]) -> Status:
    found = set(statuses)
    return "wrong" if "wrong" in found else "inconclusive" if "inconclusive" in found else "right"
