"""`make demo-vllm`: the same faults in a stock pair of vLLM servers and in a guarded one."""

import argparse
import sys
from tempfile import TemporaryDirectory

from tests.servers import collector_at
from tests.tally import Tally
from tests.vllm.install import USUAL
from tests.vllm.servers import Plan, guarded, route, servers, stock, story

MODEL = "distilbert/distilgpt2"
SCENES = {
    "healthy": "A healthy transfer",
    "nan-at-source": "The prefill worker's cache has NaN",
    "nan-on-the-way": "A block arrives as NaN",
    "finite-on-the-way": "A block arrives with other, finite values",
}


def shown(response):
    return (
        repr(response.json()["choices"][0]["text"]) if response.is_success else f"HTTP {response.status_code}"
    )


def main():
    parser = argparse.ArgumentParser("make demo-vllm ARGS=...", description=__doc__)
    parser.add_argument("--vllm", default=USUAL)
    parser.add_argument("--policy", choices=["observe", "recompute", "fail"], default="recompute")
    asked = parser.parse_args()
    plans = {
        f"{connector.__name__}-{side}": Plan(connector(role, asked.policy), model=MODEL)
        for connector in (stock, guarded)
        for side, role in (("prefill", "kv_producer"), ("decode", "kv_consumer"))
    }
    print(f"Starting four vLLM {asked.vllm} servers, which takes a minute or two ...", file=sys.stderr)
    with (
        TemporaryDirectory() as logs,
        collector_at() as collector,
        servers(asked.vllm, collector.events, logs, **plans) as fleet,
    ):
        print(f"Prompt: {story(1)!r}")
        for fault, title in SCENES.items():
            print(f"\n{title}")
            tally = Tally(collector)
            for pair in ("stock", "guarded"):
                response = route(fleet[f"{pair}-prefill"], fleet[f"{pair}-decode"], story(1), fault)
                print(f"  {pair:8} {shown(response)}")
            tally.expect(1, "checks", check="verify")
            if tally.count("checks", check="verify", status="corrupt"):
                found = tally.incident(check="verify")
                print(f"  verdict  corrupt, blame {found['blame']}: {found['detail']}")
            else:
                print("  verdict ", "unverified" if tally.count("unverified", check="verify") else "ok")
            for server in fleet.values():  # so that no scene inherits the last one's damage
                server.empty_prefix_cache()
                server.spoil("zero")


if __name__ == "__main__":
    main()
