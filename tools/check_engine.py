"""`make check-engines`: says whether kvguard attaches to the engine in this environment."""

import subprocess
import sys
from importlib import import_module

from kvguard.integrations.common.hook_table import UnhookableError

# In a real server, these tests find a bad block and get the right text.
TESTS = {
    "vllm": "tests/vllm/test_one_server.py --vllm newest -k a_bad_cached_block",
    "sglang": "tests/sglang/test_one_server.py -k a_bad_prefix_hit",
}


def main(engine):
    if engine == "vllm":
        import_module("tests.vllm.servers").use_in_this_process("newest")
        import_module("vllm.v1.worker.cpu_worker")
    else:
        import_module("tests.sglang.conftest")
    table = import_module(f"kvguard.integrations.{engine}.hook_table").TABLE
    try:
        table.check()
    except UnhookableError as error:
        sys.exit(f"NO: {error}")
    name = f"{table.engine} {table.version}"
    if subprocess.run(
        [sys.executable, "-m", "pytest", "-q", "--tb=short", *TESTS[engine].split()]
    ).returncode:
        sys.exit(f"NO: {name} matches the hook table, but a guarded server on the CPU failed the tests above")
    print(f"YES: kvguard attaches to {name}, and catches a fault in it")


if __name__ == "__main__":
    main(sys.argv[1])
