"""`make bench-audit`: the host's time for each form of audit. The engines' benchmarks use `throughput`."""

from statistics import NormalDist, fmean, median, stdev
from time import perf_counter

import torch

from kvguard import Auditor, KVPool

# Layers, and one rank's heads.
SHAPES = {"Llama 8B": (32, 8), "Llama 70B, TP 8": (80, 1)}
TOKENS, ROUNDS = 2048, 200
FORMS = {
    "off": {"KVGUARD_AUDIT": "false"},
    "last token only": {"KVGUARD_AUDIT_BUDGET": "0"},
    "defaults": {},
    "a budget of 10%": {"KVGUARD_AUDIT_BUDGET": "0.1"},
}


def throughput(forms, run, tally, rounds):
    """`run` sends one round to a form's servers. Audits are rare and large, so this compares means."""
    seconds = {form: [] for form in forms}
    for number in range(rounds):
        for form in forms[number % len(forms) :] + forms[: number % len(forms)]:
            began = perf_counter()
            run(form, number)
            seconds[form].append(perf_counter() - began)
    tally.none("findings")
    print(
        "\n| Audit | throughput / off | 95% interval | tokens audited | blocks audited |\n" + "|---" * 5 + "|"
    )
    for form in forms[1:]:
        extra = [ours - theirs for ours, theirs in zip(seconds[form], seconds["off"], strict=True)]
        away, base = NormalDist().inv_cdf(0.975) * stdev(extra) / rounds**0.5, fmean(seconds["off"])
        middle, low, high = (base / (base + fmean(extra) + each) for each in (0, away, -away))
        workers = f"{form}-prefill", f"{form}-decode"
        counts = (
            f"{sum(tally.count('checks', check=check, worker=each) for each in workers):.0f}"
            for check in ("audit_token", "audit")
        )
        print(f"| {form} | {middle:.3f} | {low:.3f} to {high:.3f} | {' | '.join(counts)} |", flush=True)


def host_times(layers, heads, start):
    """Returns the median seconds of a request's scan, of the engine's part of an audit, and of the rest."""
    blocks = list(range(TOKENS // 16))
    tensors = [torch.randn(len(blocks), 2, 16, heads, 128).bfloat16() for _ in range(layers)]
    auditor, times = (
        Auditor(pool := KVPool.from_tensors(tensors, "block kv token head dim"), collector=""),
        [],
    )
    for _ in range(ROUNDS):
        marks = [perf_counter()]
        pool.scan(blocks, TOKENS, digest=True)
        marks.append(perf_counter())
        pending = auditor.compare_async(auditor.save("r", blocks, TOKENS, start_token=start))
        marks.append(perf_counter())
        assert pending.result().status == "ok"
        times.append(torch.tensor([*marks, perf_counter()], dtype=torch.float64).diff().tolist())
    return map(median, zip(*times, strict=True))


if __name__ == "__main__":
    print("| Model | Form | engine's thread, µs | of a 10 ms step | our thread, µs | both / a scan |")
    print("|---" * 6 + "|")
    for name, shape in SHAPES.items():
        for form, start in (("last token", TOKENS - 1), ("block", TOKENS - 16)):
            scan, engine, rest = host_times(*shape, start)
            cells = (
                f"{1e6 * engine:.0f} | {engine / 0.01:.1%} | {1e6 * rest:.0f} | {(engine + rest) / scan:.2f}"
            )
            print(f"| {name} | {form} | {cells} |")
