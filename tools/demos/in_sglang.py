"""`make demo-sglang`: the same faults in an unmodified pair of SGLang servers and in a guarded one."""

import argparse
import sys
from tempfile import TemporaryDirectory

from tests.servers import collector_at
from tests.sglang.servers import Pair, Plan, real_model, servers
from tests.tally import Tally

NOTES = (
    "Trip notes. We land on Friday morning and take the tram into town. The conference starts at nine on "
    "Saturday, in the old library by the river. Our hotel room number is {}. Question: what is the "
    "hotel room number? Answer: the hotel room number is"
)
SCENES = {
    "healthy": "A healthy transfer",
    "source:nan:all": "The prefill server's cache has NaN",
    "transit:nan:all": "A token arrives as NaN",
    "transit:donor:all": "Another user's KV arrives, whose room is 926",
}


def main():
    parser = argparse.ArgumentParser("make demo-sglang ARGS=...", description=__doc__)
    parser.add_argument("--policy", choices=["observe", "recompute", "fail"], default="recompute")
    policies = {"unmodified": None, "guarded": parser.parse_args().policy}
    model = real_model("HuggingFaceTB/SmolLM2-135M-Instruct")
    plans = {
        f"{name}-{mode}": Plan(mode, policy, kind=model)
        for name, policy in policies.items()
        for mode in Pair._fields
    }
    print("Starting four SGLang servers, which takes a minute or two ...", file=sys.stderr)
    with (
        TemporaryDirectory() as logs,
        collector_at() as collector,
        servers(collector.events, logs, **plans) as fleet,
    ):
        pairs = {name: Pair(*(fleet[f"{name}-{mode}"] for mode in Pair._fields)) for name in policies}
        for pair in pairs.values():
            pair.generate(NOTES.format(926), "donor").raise_for_status()
        print(f"Prompt: {NOTES.format(741)!r}")
        for fault, title in SCENES.items():
            print(f"\n{title}")
            tally = Tally(collector)
            for name, pair in pairs.items():
                pair.prefill.flush()  # so that no scene inherits the last one's damage
                response = pair.generate(NOTES.format(741), fault, max_new_tokens=5)
                print(
                    f"  {name:11}",
                    repr(response.json()["text"]) if response.is_success else f"HTTP {response.status_code}",
                )
            tally.expect_at_least(1, "checks", check="verify")
            if tally.count("checks", check="verify", status="corrupt"):
                found = tally.incident(check="verify")
                print(f"  verdict     corrupt, blame {found['blame']}: {found['detail']}")
            else:
                print("  verdict    ", "unverified" if tally.count("unverified", check="verify") else "ok")


if __name__ == "__main__":
    main()
