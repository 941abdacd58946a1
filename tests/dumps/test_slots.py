"""Slots that llama-server has saved, for models with random weights: `make test-dumps` installs it."""

import json
import shutil
import subprocess
from contextlib import suppress
from urllib.request import ProxyHandler, Request, build_opener

import numpy as np
import pytest

from kvguard.dumps.llama_cpp import slot_tensors
from tests.servers import eventually, free_port, get, running

pytestmark = [
    pytest.mark.long,
    pytest.mark.skipif(not shutil.which("llama-server"), reason="no llama-server"),
]

WIDTH, TOKENS = 128, 50
SQUARE, NORM = (WIDTH, WIDTH), (WIDTH,)
MLP = {"attn_norm": NORM, "ffn_norm": NORM, "ffn_gate": SQUARE, "ffn_up": SQUARE, "ffn_down": SQUARE}
ATTENTION = MLP | dict.fromkeys(("attn_q", "attn_k", "attn_v", "attn_output"), SQUARE)
LAYERS = {
    "llama": [ATTENTION] * 2,
    "gemma2": [ATTENTION | {"post_attention_norm": NORM, "post_ffw_norm": NORM}] * 2,
    "lfm2": [
        MLP
        | {
            "shortconv.conv": (WIDTH, 3),
            "shortconv.in_proj": (3 * WIDTH, WIDTH),
            "shortconv.out_proj": SQUARE,
        },
        ATTENTION | {"attn_q_norm": (64,), "attn_k_norm": (64,)},
    ],
}


def model(folder, family):
    import gguf

    writer, random = gguf.GGUFWriter(path := folder / "model.gguf", family), np.random.default_rng(0)
    writer.add_block_count(2)
    writer.add_context_length(256)
    writer.add_embedding_length(WIDTH)
    writer.add_feed_forward_length(WIDTH)
    writer.add_head_count(2)
    writer.add_head_count_kv([0, 2] if family == "lfm2" else 2)
    writer.add_layer_norm_rms_eps(1e-5)
    writer.add_shortconv_l_cache(3)
    if family == "gemma2":
        writer.add_sliding_window(16)
    writer.add_tokenizer_model("llama")
    writer.add_token_list(["<unk>", "<s>", "</s>", *(f"<0x{byte:02X}>" for byte in range(256))])
    writer.add_token_types([2, 3, 3, *[6] * 256])
    shapes = {"token_embd": (259, WIDTH), "token_embd_norm" if family == "lfm2" else "output_norm": NORM}
    shapes |= {
        f"blk.{n}.{name}": shape for n, own in enumerate(LAYERS[family]) for name, shape in own.items()
    }
    for name, shape in shapes.items():
        writer.add_tensor(f"{name}.weight", random.normal(0, 0.1, shape).astype(np.float32))
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()
    return path


def saved_slot(folder, family, flags):
    def post(path, **body):
        asked = Request(url + path, json.dumps(body).encode(), {"Content-Type": "application/json"})
        build_opener(ProxyHandler({})).open(asked, timeout=60).close()

    def is_up():
        assert server.poll() is None
        with suppress(OSError):
            return get(f"{url}/health")

    url = f"http://127.0.0.1:{(port := free_port())}"
    command = f"llama-server -m {model(folder, family)} --host 127.0.0.1 --port {port} -t 1 -np 1 {flags}"
    with running([*command.split(), "--slot-save-path", folder], stdout=subprocess.DEVNULL) as server:
        eventually(is_up)
        post("/completion", prompt=list(range(70, 70 + TOKENS)), n_predict=1, logit_bias=[[70, 100]])
        post("/slots/0?action=save", filename="slot.bin")
    return folder / "slot.bin"


@pytest.mark.parametrize(
    ("family", "flags", "last"),
    [
        ("llama", "-fa on", ("layers.1", TOKENS - 1)),
        ("llama", "-fa off", ("layers.1", TOKENS - 1)),
        ("llama", "-fa on -ctk q8_0 -ctv q4_1", ("layers.1", TOKENS - 1)),
        ("llama", "-ctk bf16 -ctv f32 -fa off", ("layers.1", TOKENS - 1)),
        ("gemma2", "", ("cache 1 part 0", TOKENS - 1)),
        ("lfm2", "", ("cache 1 state 0", None)),
    ],
)
def test_a_slot_is_read_whole_and_its_last_float_is_placed(command, report, tmp_path, family, flags, last):
    good = saved_slot(tmp_path, family, flags)
    assert report("scan", good)[0] == 0
    tensor = [each for each in slot_tensors(good) if "float" in each.dtype and each.num_bytes][-1]
    data = bytearray(good.read_bytes())
    data[tensor.end - 2 : tensor.end] = b"\xff\x7f"
    (bad := tmp_path / "bad").write_bytes(data)
    (found,) = report("scan", bad)[1]["findings"]
    assert (found["layer"], found["token"], found["head"]) == (*last, None)
    assert report("diff", good, bad)[0] == 1
    for changed in (data[: tensor.end - 100], good.read_bytes() + b"more than a slot has"):
        bad.write_bytes(changed)
        assert command("scan", bad)[0] == 2
