"""Real SGLang servers and its router on loopback."""

import os
import random
import signal
import sys
import uuid
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, contextmanager, suppress
from functools import cache
from importlib import import_module
from itertools import cycle
from pathlib import Path
from typing import NamedTuple

import httpx
from huggingface_hub import snapshot_download

from tests.forked import ForkedProcess
from tests.models import save_tokenizer, saved, story
from tests.servers import eventually, free_port, running

ENVIRONMENT = {
    "SGLANG_USE_CPU_ENGINE": "1",
    "SGLANG_HOST_IP": "127.0.0.1",
    "SGLANG_EXTERNAL_MODEL_PACKAGE": "tests.sglang.entry_classes",
    "SGLANG_ENABLE_RUNNING_REQS_CHECK": "1",
    "UCX_NET_DEVICES": "lo",
    "GLOO_SOCKET_IFNAME": "lo",
    "MC_FORCE_TCP": "1",
    "MC_TCP_BIND_ADDRESS": "127.0.0.1",
    "OMP_NUM_THREADS": "1",
    "TORCH_COMPILE_DISABLE": "1",
    "TRITON_INTERPRET": "1",
    "CUDA_VISIBLE_DEVICES": "",
}
# SGLang reads these where Transformers does not.
_YARN = {"rope_type": "yarn", "factor": 2.0, "original_max_position_embeddings": 4096, "rope_theta": 10000.0}
CONFIGS = {
    "sliding": {"hidden_act": "gelu_pytorch_tanh"},
    "mla": {"rope_parameters": _YARN, "moe_layer_freq": 1},
}
NO_PEER = {"bootstrap_host": "2.2.2.2", "bootstrap_room": 0}  # as in SGLang's own warm-up

API_KEY = "test"
http = httpx.Client(
    headers={"Authorization": f"Bearer {API_KEY}"},
    trust_env=False,
    timeout=120,
    limits=httpx.Limits(max_keepalive_connections=0),
)
_random, _first_tokens = random.SystemRandom(), cycle(range(4, 500))


class Plan(NamedTuple):
    mode: str = "null"
    policy: str | None = "recompute"  # with None the server is not guarded, and with "" only attached
    arguments: str = ""
    kind: str = "plain"  # of `tests.models`, or a model's folder
    variables: tuple = ()


class Server:
    def __init__(self, name, plan, model, collector, folder, serve):
        self.name, self.plan, self.model, self.log = name, plan, model, Path(folder, f"{name}.log")
        self.port, self.bootstrap_port, self.controls = (
            free_port(),
            free_port(),
            Path(folder, f"{name}.controls"),
        )
        self.url = f"http://127.0.0.1:{self.port}"
        command = (
            f"--model-path {model} --served-model-name tiny --device cpu --dtype float32 --host 127.0.0.1 "
            f"--port {self.port} --attention-backend torch_native --max-total-tokens 4096 "
            f"--context-length 1024 --max-running-requests 16 --disaggregation-mode {plan.mode} "
            f"--disaggregation-transfer-backend nixl --disaggregation-bootstrap-port {self.bootstrap_port} "
            "--log-level-http warning "
        )
        if plan.mode == "decode":
            command += "--disaggregation-decode-retraction-backup cpu_tensor "
        variables = {
            # SGLang's own rendezvous would listen on every interface.
            "SGLANG_DISTRIBUTED_INIT_METHOD_OVERRIDE": f"file://{folder}/{uuid.uuid4().hex}",
            "KVGUARD_COLLECTOR": collector,
            "KVGUARD_WORKER": name,
            "KVGUARD_HEARTBEAT_SECONDS": "1",
        }
        if plan.policy is not None:
            variables["KVGUARD_ATTACH"] = "true"
        if plan.policy:
            variables |= {"KVGUARD_POLICY": plan.policy, "KVGUARD_CONTROL_FILE": str(self.controls)}
        self.log.touch()
        arguments, variables = (command + plan.arguments).split(), variables | dict(plan.variables)
        self.process = ForkedProcess(["tests.sglang.on_cpu"], serve, arguments, variables, self.log)

    def is_up(self):
        assert self.process.poll() is None, f"{self.name} has ended:\n{self.log.read_text()[-2000:]}"
        return "fired up" in self.log.read_text()

    def kill(self):
        with suppress(ProcessLookupError):
            os.killpg(self.process.pid, signal.SIGKILL)
        self.process.kill()  # one that has only just begun has no group yet
        self.process.wait()

    def generate(self, prompt, name=None, **options):
        return generate(self.url, prompt, name, **options)

    def order(self, fault, prompt=(3,)):
        """Has `faults` strike the cache."""
        self.generate(
            prompt, f"{fault}:{uuid.uuid4().hex}", max_new_tokens=1, fields=NO_PEER
        ).raise_for_status()

    def control(self, policy, **others):
        """Returns once every rank has taken the new controls and has run a step with them."""
        assert self.is_up()
        text = "".join(f"{name}: {value}\n" for name, value in {"policy": policy, **others}.items())
        current = self.controls.read_text() if self.controls.exists() else f"policy: {self.plan.policy}\n"
        if text != current:
            before = self._controls_taken()
            self.controls.with_suffix(".new").write_text(text)
            self.controls.with_suffix(".new").replace(self.controls)
            eventually(
                lambda: self._controls_taken() >= before + self.log.read_text().count("kvguard: policy")
            )
            self.order("nothing")

    def _controls_taken(self):
        return self.log.read_text().count("kvguard: from the control file")

    def steps(self):
        self.order("steps")
        return int(self.log.read_text().rpartition("steps so far: ")[2].split()[0])

    def flush(self):
        eventually(lambda: http.post(f"{self.url}/flush_cache").is_success)


def _serve(arguments):
    import_module("tests.sglang.on_cpu").serve(arguments)


def real_model(name):
    return snapshot_download(name, allow_patterns=["*.json", "merges.txt", "model.safetensors"])


def generate(url, prompt, name=None, fields=(), **sampling):
    body = {"text": prompt} if isinstance(prompt, str) else {"input_ids": list(prompt)}
    body["sampling_params"] = {"max_new_tokens": 8, "temperature": 0, "ignore_eos": True, **sampling}
    return http.post(f"{url}/generate", json=body | {"rid": name or uuid.uuid4().hex} | dict(fields))


class Pair(NamedTuple):
    prefill: Server
    decode: Server

    def control(self, policy, **others):
        for server in self:
            server.control(policy, **others)

    def generate(self, prompt, name=None, fields=(), **sampling):
        """Does what a router does, without its retries."""
        room = {"bootstrap_host": "127.0.0.1", "bootstrap_port": self.prefill.bootstrap_port}
        fields = room | {"bootstrap_room": _random.getrandbits(63)} | dict(fields)
        name = name or uuid.uuid4().hex
        with ThreadPoolExecutor() as threads:
            threads.submit(self.prefill.generate, prompt, name, fields=fields, **sampling)
            return self.decode.generate(prompt, name, fields=fields, **sampling)


@contextmanager
def servers(collector, folder, serve=_serve, **plans):
    os.environ.update(ENVIRONMENT)
    for name in [name for name in os.environ if name.startswith("KVGUARD_")]:
        del os.environ[name]

    @cache
    def model(kind):
        if Path(kind).is_dir():
            return kind
        save_tokenizer(path := saved(kind, Path(folder), **CONFIGS.get(kind, {})), map(story, range(7)))
        return path

    with ExitStack() as stack:
        started = {}
        for name, plan in plans.items():
            started[name] = Server(name, plan, model(plan.kind), collector, folder, serve)
            stack.callback(started[name].kill)
        for server in started.values():
            eventually(server.is_up, 900)
        yield started


@contextmanager
def router(pair, log):
    """Gives the address of SGLang's own router."""
    url = f"http://127.0.0.1:{(port := free_port())}"
    arguments = (
        f"-m sglang_router.launch_router --pd-disaggregation --host 127.0.0.1 --port {port} "
        f"--prometheus-host 127.0.0.1 --prometheus-port {free_port()} "
        f"--prefill {pair.prefill.url} {pair.prefill.bootstrap_port} --decode {pair.decode.url}"
    )

    def is_ready():
        with suppress(httpx.TransportError):
            return generate(url, "On day", max_new_tokens=2).is_success

    with open(log, "w") as file, running([sys.executable, *arguments.split()], stdout=file, stderr=file):
        eventually(is_ready, 300)
        yield url


def together(calls, at_once=8):
    """Takes functions, and returns their results."""
    with ThreadPoolExecutor(at_once) as threads:
        return list(threads.map(lambda call: call(), calls))


def failed_by_kvguard(response):
    return response.status_code == 500 and "kvguard failed this request" in response.text


def tokens_of(response):
    assert response.is_success, response.text
    return response.json()["output_ids"]


def new_prompt(length=70):
    """It shares no prefix with the hundreds that came before it."""
    first = next(_first_tokens)
    return [first, *random.Random(first).choices(range(4, 500), k=length - 1)]
