"""Real vLLM servers on loopback, and the two requests that a router makes."""

import json
import os
import signal
import subprocess
import sys
import uuid
from contextlib import ExitStack, contextmanager, suppress
from functools import cache, partial
from pathlib import Path
from typing import NamedTuple

import httpx

from tests.models import saved_with_tokenizer, story
from tests.servers import eventually, free_port, running, samples
from tests.vllm.forked import forked_server
from tests.vllm.install import folder_of

BLOCK, SEAL_PORT_OFFSET = 32, 1000

http = httpx.Client(trust_env=False, timeout=600, limits=httpx.Limits(max_keepalive_connections=0))
_salts = {}


def _import_path(version):
    """The second folder registers `gpu_defaults` as a plugin."""
    return folder_of(version), Path(__file__).with_name("plugin"), Path(__file__).parents[2]


def environment(version):
    own = {
        "PYTHONPATH": ":".join(map(str, _import_path(version))),
        "VLLM_TARGET_DEVICE": "cpu",
        "VLLM_NO_USAGE_STATS": "1",
        "VLLM_HOST_IP": "127.0.0.1",
        "VLLM_NIXL_SIDE_CHANNEL_HOST": "127.0.0.1",
        "UCX_NET_DEVICES": "lo",
        "GLOO_SOCKET_IFNAME": "lo",
        "VLLM_SERVER_DEV_MODE": "1",
        "VLLM_ENABLE_V1_MULTIPROCESSING": "0",  # one rank then needs no process of its own
        "VLLM_CPU_OMP_THREADS_BIND": "nobind",
        "OMP_NUM_THREADS": "1",
        "TORCH_COMPILE_DISABLE": "1",
        # vLLM runs the model runner that it has for GPUs, whose own kernels are Triton's.
        "TRITON_INTERPRET": "1",
        "CUDA_VISIBLE_DEVICES": "",
        "VLLM_RELOAD_MODE": "layerwise",  # the direct mode refuses a CPU's packed weights
        "DO_NOT_TRACK": "1",
        "KVGUARD_HEARTBEAT_SECONDS": "1",
        "MC_TCP_BIND_ADDRESS": "127.0.0.1",
    }
    return {**{name: value for name, value in os.environ.items() if "KVGUARD_" not in name}, **own}


def use_in_this_process(version):
    os.environ.update(environment(version))
    sys.path[:0] = [str(folder) for folder in _import_path(version) if str(folder) not in sys.path]


def stock(role, policy=None, **extra):
    return connector("NixlConnector", role, **extra)


def guarded(role, policy="observe", **extra):
    """A --kv-transfer-config with kvguard's settings. A plan that has one gets KVGUARD_ATTACH too."""
    failure = {"kv_load_failure_policy": policy} if policy != "observe" else {}
    extra["kvguard"] = {"policy": policy, **extra.get("kvguard", {})}
    return connector("NixlConnector", role, **extra) | failure


def connector(name, role="kv_both", **extra):
    return {"kv_connector": name, "kv_role": role, "kv_connector_extra_config": extra}


def attached(policy=None, **variables):
    """Returns a plan's variables. With them a server's arguments are those that it has with no guard."""
    chosen = {"KVGUARD_POLICY": policy} if policy else {}
    return tuple({"KVGUARD_ATTACH": "true", **chosen, **variables}.items())


class Plan(NamedTuple):
    transfer: dict | None
    arguments: str = ""
    model: str | None = None  # by default a tiny GPT-2 with random weights
    variables: tuple = ()
    compiled: bool = False


class Server:
    def __init__(self, version, name, plan, collector, folder):
        self.name, self.log = name, Path(folder, f"{version}-{name}.log")
        port = free_port()
        self.url = f"http://127.0.0.1:{port}"
        command = (
            f"serve {plan.model} --served-model-name tiny --host 127.0.0.1 "
            f"--port {port} --dtype float32 --block-size {BLOCK} --max-model-len 512 "
            f"{'--enforce-eager' * (not plan.compiled)} "
            "--max-num-batched-tokens 256 --max-num-seqs 32 --gpu-memory-utilization 0.05 "
            "--kv-cache-memory-bytes 250000000 --worker-extension-cls tests.vllm.faults.Faults "
            f"{plan.arguments} --chat-template {{{{messages[0].content}}}}"
        )
        own = {
            "KVGUARD_COLLECTOR": collector,
            "KVGUARD_WORKER": name,
            "VLLM_NIXL_SIDE_CHANNEL_PORT": str(peer_port := free_port(above=SEAL_PORT_OFFSET)),
            "VLLM_MOONCAKE_BOOTSTRAP_PORT": str(peer_port),
            "TORCH_COMPILE_DISABLE": str(int(not plan.compiled)),
        }
        if plan.transfer and "kvguard" in plan.transfer["kv_connector_extra_config"]:
            own["KVGUARD_ATTACH"] = "true"
        arguments = command.split()
        if plan.transfer:
            arguments += "--kv-transfer-config", json.dumps({**plan.transfer, "kv_buffer_device": "cpu"})
        self.peer_port, self.plan = peer_port, plan
        # On a CPU with AVX-512 BF16, an engine in this process has chosen a layout that NIXL refuses.
        os.environ.pop("VLLM_SSM_CONV_STATE_LAYOUT", None)
        variables = {**environment(version), **own, **dict(plan.variables)}
        if not plan.compiled:
            self.log.touch()
            self.process = forked_server(arguments, variables, self.log)
            return
        # torch reads its compiler's settings when it is imported. So these start as a user's server does.
        with self.log.open("w") as log:
            command = [sys.executable, "-m", "vllm.entrypoints.cli.main", *arguments]
            self.process = subprocess.Popen(
                command, env=variables, stdout=log, stderr=log, start_new_session=True
            )

    def is_up(self):
        assert self.process.poll() is None, f"{self.name} has ended:\n{self.errors()}"
        with suppress(httpx.TransportError):
            return http.get(f"{self.url}/health").is_success

    def errors(self):
        lines = self.log.read_text().splitlines()
        return "\n".join(([line for line in lines if "ERROR" in line] or lines)[-20:])

    def kill(self):
        with suppress(ProcessLookupError):
            os.killpg(self.process.pid, signal.SIGKILL)
        self.process.kill()  # a forked one that has only just begun has no group yet
        self.process.wait()

    def complete(self, prompt, name, params=None, salt=None, **options):
        return http.post(**self._request(prompt, name, params, salt, **options))

    def stream(self, prompt, name, params=None, **options):
        return http.stream("POST", **self._request(prompt, name, params, None, stream=True, **options))

    def _request(self, prompt, name, params, salt, **options):
        """Requests share cached blocks only if they share a salt. A transfer has its prefill's."""
        salt = salt or _salts.get((params or {}).get("remote_request_id")) or uuid.uuid4().hex
        body = {
            "prompt": prompt,
            "max_tokens": 8,
            "temperature": 0,
            "ignore_eos": True,
            "return_token_ids": True,
        }
        body |= {"cache_salt": salt, "kv_transfer_params": params, **options}
        return {"url": f"{self.url}/v1/completions", "json": body, "headers": {"X-Request-Id": name}}

    def prefill(self, prompt, name, salt=None, **options):
        salt = salt or uuid.uuid4().hex
        response = self.complete(prompt, name, {"do_remote_decode": True}, salt, max_tokens=1, **options)
        params = response.raise_for_status().json()["kv_transfer_params"]
        _salts[params["remote_request_id"]] = salt
        return params

    def spoil(self, value, blocks=()):
        """With no blocks, all but the null block."""
        self.call("spoil_blocks", value, *blocks)

    def call(self, method, *arguments):
        """One of `faults.Faults`, on the first rank."""
        response = http.post(
            f"{self.url}/collective_rpc", json={"method": method, "args": list(map(str, arguments))}
        )
        return response.raise_for_status().json()["results"][0]

    def empty_prefix_cache(self):
        """vLLM refuses while a connector still holds blocks."""
        eventually(lambda: not self.metric("vllm:kv_cache_usage_perc"))
        eventually(lambda: http.post(f"{self.url}/reset_prefix_cache").raise_for_status().json()["success"])

    def metric(self, name, **labels):
        return sum(each.value for each in samples(http.get(f"{self.url}/metrics").text, name, **labels))

    def tokens_from(self, source):
        """external_kv_transfer, local_cache_hit or local_compute."""
        return self.metric("vllm:prompt_tokens_by_source_total", source=source)


@contextmanager
def servers(version, collector, folder, **plans):
    with ExitStack() as stack:
        use_in_this_process(version)
        started, tiny = {}, cache(partial(saved_with_tokenizer, Path(folder), map(story, range(7))))
        for name, plan in plans.items():
            started[name] = Server(
                version, name, plan._replace(model=plan.model or tiny()), collector, folder
            )
            stack.callback(started[name].kill)
        for server in started.values():
            eventually(server.is_up, 900)
        yield started


@contextmanager
def router(prefill, decode, *flags):
    """Gives the address of vllm-router, in front of a pair."""
    url = f"http://127.0.0.1:{(port := free_port())}"
    command = (
        f"{sys.executable} -m vllm_router.launch_router --vllm-pd-disaggregation --host 127.0.0.1 "
        f"--port {port} --prometheus-host 127.0.0.1 --prometheus-port {free_port()} --disable-retries "
        f"--disable-circuit-breaker --decode {decode.url} --prefill {prefill.url}"
    )

    def is_up():
        assert process.poll() is None, "the router has ended"
        with suppress(httpx.TransportError):
            return http.get(f"{url}/health").is_success

    with (
        decode.log.with_suffix(".router").open("w") as log,
        running([*command.split(), *flags], stdout=log, stderr=log) as process,
    ):
        eventually(is_up, 300)
        yield url


def route(prefill, decode, prompt, name, salt=None, **options):
    return decode.complete(prompt, name, prefill.prefill(prompt, name, salt), salt, **options)


def tokens_of(response):
    return response.raise_for_status().json()["choices"][0]["token_ids"]
