"""Puts SGLang's official wheel and its router into this Python's environment, to run on a CPU."""

import sys

from tests.packages import install

# Their own requirements are mostly for GPUs.
WHEELS = (
    "sglang-router==0.3.2 mooncake-transfer-engine-non-cuda==0.3.13.post1 "
    "xgrammar==0.2.9 apache-tvm-ffi==0.1.11"
)
FOR_SERVING = (
    "transformers==5.19.0 openai==2.8.0 aiohttp blake3 dill einops fastapi jsonschema "
    "meteorjson msgspec orjson partial_json_parser pybase64 python-multipart requests setproctitle uvicorn "
    "uvloop"
)

if __name__ == "__main__":
    install("--no-deps", "sglang" if sys.argv[1:] == ["newest"] else "sglang==1.0.1", *WHEELS.split())
    install(*FOR_SERVING.split())
