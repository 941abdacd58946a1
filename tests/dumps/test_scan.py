import gzip
import io
import os
import pickle
import pty
import re
import subprocess
import zipfile

import numpy as np
import pytest
import torch
from PIL import Image
from safetensors.torch import save_file

from benchmarks.dumps import measured
from kvguard.dumps.axes import guess_dims, layer_and_part
from kvguard.dumps.tensor import FLOATS
from tests.dumps.writers import WRITERS, kv, mlx_cache, named, written
from tests.servers import KVGUARD


def spoilt(value=torch.nan):
    own = kv()
    own[2, 1, 0, 1, 37, 5] = value
    return own


@pytest.mark.parametrize("form", WRITERS)
def test_one_nan_is_placed_with_no_option_and_its_twin_is_clean(report, tmp_path, form):
    assert report("scan", written(form, kv(), tmp_path / "clean"))[0] == 0
    code, found = report("scan", written(form, spoilt(), tmp_path / "bad"))
    ((finding,), layer) = found["findings"], re.findall(r"\d+", found["findings"][0]["layer"])
    assert (code, layer, finding["token"], finding["head"], finding["parts"]) == (1, ["2"], 37, 1, ["V"])
    assert all(each["dims"] for each in found["assumed"])


def test_the_report_says_what_was_assumed_and_left_out(command, tmp_path):
    (folder := written("a folder", spoilt(), tmp_path)).joinpath("notes.txt").write_text("from decode")
    out = command("scan", folder)[1]
    assert 'assumed the axes "batch head token dim" for 8 tensors of shape (1, 2, 48, 16)' in out
    assert "notes.txt" in out
    assert f"\nlayer_2 {'.' * 37}#{'.' * 10}\n" in out
    assert (
        "not scanned: input_ids" in command("scan", written("ids and scales.safetensors", kv(), tmp_path))[1]
    )


@pytest.mark.parametrize("shape", [(), (7,), (3, 5, 7, 3), (2, 3, 1, 2, 3, 2, 3)])
def test_unknown_axes_still_give_the_index(report, tmp_path, shape):
    own, index = torch.zeros(shape[::-1]).permute(list(range(len(shape)))[::-1]), [n - 1 for n in shape]
    own[tuple(index)] = torch.inf
    torch.save(own, tmp_path / "x.pt")
    (found,) = report("scan", tmp_path / "x.pt")[1]["findings"]
    assert (found["index"], found["token"], found["inf"]) == (index, None, 1)


@pytest.mark.parametrize("dtype", FLOATS)
def test_each_types_nan_and_inf_are_those_of_torch(report, tmp_path, dtype):
    dtype, generator = getattr(torch, dtype), torch.Generator().manual_seed(0)
    own = torch.randint(256, (64, 2, 1024), dtype=torch.uint8, generator=generator).view(dtype)
    torch.save(own, tmp_path / "x.pt")
    found, values = report("scan", tmp_path / "x.pt")[1], own.double()
    assert (found["nan"], found["inf"]) == (values.isnan().sum(), values.isinf().sum())
    assert found["findings"][0]["index"] == (~values.isfinite()).nonzero()[0].tolist()


def test_findings_are_the_same_in_any_window(report, tmp_path, monkeypatch):
    own = spoilt()
    own[1:, :, :, :, 11:40:3, 2] = torch.inf
    whole = [report("scan", written(form, own, tmp_path)) for form in ("a list.pt", "fortran.npy")]
    monkeypatch.setattr("kvguard.dumps.rows.WINDOW_BYTES", 700)
    assert [report("scan", tmp_path / form) for form in ("a list.pt", "fortran.npy")] == whole


def test_each_request_of_a_batch_is_named(report, tmp_path):
    torch.save([(k, v) for k, v in torch.cat([kv(), spoilt()], 2)], tmp_path / "x.pt")
    (found,) = report("scan", tmp_path / "x.pt")[1]["findings"]
    assert (found["sequence"], found["token"], found["index"]) == ("batch 1", 37, [1, 1, 37, 5])


def test_a_nan_in_a_scale_is_a_finding(report, tmp_path):
    save_file(named(kv()) | {"k_scale": torch.tensor([1, torch.nan])}, tmp_path / "x.safetensors")
    (found,) = report("scan", tmp_path / "x.safetensors")[1]["findings"]
    assert (found["tensor"], found["index"]) == ("k_scale", [1])


def test_mlxs_quantised_cache_is_scanned_by_its_scales(report, tmp_path):
    mlx_cache(spoilt(torch.inf), tmp_path / "x.safetensors", quantized=True)
    found = report("scan", tmp_path / "x.safetensors")[1]
    assert [(each["layer"], each["token"]) for each in found["findings"]] == [("layers.2", 37)]
    assert found["unscanned_bytes"] > found["scanned_bytes"]


@pytest.mark.parametrize(
    ("stored", "viewed", "format"),
    [(torch.float8_e4m3fn, torch.uint8, "fp8_e4m3"), (torch.bfloat16, torch.int16, "bf16")],
)
def test_ambiguous_bytes_name_the_option_that_settles_them(command, report, tmp_path, stored, viewed, format):
    np.save(file := tmp_path / "x.npy", spoilt().to(stored).view(viewed).numpy())
    code, _, err = command("scan", file)
    assert (code, "--format" in err, "fp8" in err) == (2, True, False), "no format may be advised"
    assert report("scan", file, "--format", format)[1]["findings"][0]["token"] == 37


def test_a_packed_format_is_read_by_its_parts(report, tmp_path):
    own = torch.zeros(3, 64, 656, dtype=torch.uint8)
    own[..., 528::2], own[2, 9, 655] = 0xFF, 0x7F  # a low byte of bf16 is no NaN of fp8
    torch.save({"layers.0": own}, tmp_path / "x.pt")
    (found,) = report("scan", tmp_path / "x.pt", "--format", "fp8_ds_mla")[1]["findings"]
    assert (found["block"], found["slot"], found["parts"], found["index"]) == (2, 9, ["rope"], [2, 9, 654])


def test_bare_values_need_only_their_format(command, report, tmp_path):
    np.array([0, 1, np.nan], np.float16).tofile(tmp_path / "x.raw")
    assert "give --format" in command("scan", tmp_path / "x.raw")[2]
    assert report("scan", tmp_path / "x.raw", "--format", "f16")[1]["findings"][0]["index"] == [2]


@pytest.mark.parametrize(
    ("shape", "is_k_or_v", "dims"),
    [
        ((1, 32, 5, 128), True, "batch head token dim"),
        ((1, 12, 7, 64), True, "batch head token dim"),
        ((4, 8, 300, 128), True, "batch head token dim"),
        ((1, 300, 8, 128), True, "batch token head dim"),
        ((1, 12, 1, 64), True, "batch head token dim"),
        ((4, 32, 8, 128), True, "batch head token dim"),
        ((1000, 1, 8, 128), True, "block token head dim"),
        ((2, 1000, 16, 32, 128), False, "kv block token head dim"),
        ((4096, 8, 128), True, "token head dim"),
        ((8, 4096, 128), True, "head token dim"),
        ((4096, 1, 576), False, "token head dim"),
        ((900, 64, 576), False, "block token dim"),
        ((900, 16, 8, 128), True, "block token head dim"),
        ((900, 8, 16, 256), False, "block head token dim"),
        ((2, 900, 16, 8, 128), False, "kv block token head dim"),
        ((900, 2, 16, 8, 128), False, "block kv token head dim"),
        ((2, 32, 256, 1024), False, "kv layer token dim"),
        ((32, 1, 8, 100, 128), True, "layer batch head token dim"),
    ],
)
def test_the_engines_shapes_are_told(shape, is_k_or_v, dims):
    assert guess_dims(shape, is_k_or_v, is_alone="layer" in dims)[0] == dims


@pytest.mark.parametrize(
    ("name", "layer", "part"),
    [
        ("layers.3.keys", "layers.3", "K"),
        ("value_cache.3", "3", "V"),
        ("Layer_3_K", "Layer_3", "K"),
        ("past_key_values.3.value", "past_key_values.3", "V"),
        ("past_key_values.3", "past_key_values.3", ""),
        ("kv_cache_3", "kv_cache_3", ""),
    ],
)
def test_a_name_says_whether_it_is_k_or_v(name, layer, part):
    assert layer_and_part(name) == (layer, part)


@pytest.mark.parametrize("form", ["pairs.pt", "half.npy", "compressed.npz", "ids and scales.safetensors"])
@pytest.mark.parametrize("keep", [0, 3, 40, 3000, -1])
def test_a_cut_file_is_refused_alone_and_in_a_folder(command, tmp_path, form, keep):
    file = written(form, kv(), tmp_path)
    file.write_bytes(file.read_bytes()[:keep])
    written("plain.npz", kv(), tmp_path)
    for path in (file, tmp_path):
        code, out, err = command("scan", path)
        assert (code, out, err.count("\n"), form in err) == (2, "", 1, True)
        assert "cut short" in err or (keep == 3 and "no known format" in err)


def saved_by(save):
    save(file := io.BytesIO())
    return file.getvalue()


def zipped(file):
    with zipfile.ZipFile(file, "w") as archive:
        archive.writestr("notes.txt", "text")


def cyclic():
    (own := []).append(own)
    return own


@pytest.mark.parametrize(
    ("data", "cause"),
    [
        (b"layer,token\n1,2\n", "no known format"),
        (gzip.compress(b"values"), "unpack it"),
        (pickle.dumps([1.0] * 9), "plain pickle"),
        (saved_by(zipped), "neither torch's nor numpy's"),
        (saved_by(lambda file: np.save(file, {"k": np.zeros(3)})), "is a pickle"),
        (saved_by(lambda file: np.save(file, np.zeros(3, ">f4"))), "big-endian"),
        (saved_by(lambda file: torch.save({"step": 3}, file)), "holds no tensor"),
        (saved_by(lambda file: torch.save(torch.arange(3), file)), "only integers"),
        (saved_by(lambda file: torch.save(torch.ones(3), file, pickle_protocol=5)), "pickle_protocol"),
        (saved_by(lambda file: torch.save(torch.ones(3).to_sparse(), file)), "dense"),
        (saved_by(lambda file: torch.save(cyclic(), file)), "nested"),
    ],
    ids=lambda each: each if isinstance(each, str) else "",
)
def test_a_foreign_file_is_refused_with_its_cause(command, tmp_path, data, cause):
    (tmp_path / "file").write_bytes(data)
    code, _, err = command("scan", tmp_path / "file")
    assert (code, cause in err) == (2, True), err


def test_a_pickles_code_is_never_run_and_its_tensors_are_still_found(report, tmp_path):
    class Runs:
        def __reduce__(self):
            return exec, (f"open({str(tmp_path / 'ran')!r}, 'w')", {"kv": torch.tensor([torch.nan])})

    torch.save([Runs(), torch.ones(3)], tmp_path / "x.pt")
    assert report("scan", tmp_path / "x.pt")[0] == 1
    assert not (tmp_path / "ran").exists()


def test_the_map_is_drawn_to_a_file(command, tmp_path):
    file = written("pairs.pt", spoilt(), tmp_path)
    for name in ("map.txt", "map.PNG"):
        assert command("scan", file, "--map", tmp_path / name)[0] == 1
    assert f"layers.2 {'.' * 37}#" in (tmp_path / "map.txt").read_text()
    picture = np.asarray(Image.open(tmp_path / "map.PNG"))
    rows, columns = np.nonzero((picture[: 6 * 16] == (200, 30, 30)).all(-1))
    assert (set(rows // 16 - 2), round((columns.mean() - 72) * 48 / 1000 - 0.5)) == ({2}, 37)
    assert ".png or a .txt" in command("scan", file, "--map", tmp_path / "map.doc")[2]


@pytest.mark.long
def test_4_gib_are_scanned_in_512_mib(tmp_path):
    own = np.lib.format.open_memmap(tmp_path / "x.npy", "w+", np.float16, (2, 1 << 16, 16, 8, 128))
    own[1, -1, -1, -1, -1] = np.nan  # the rest of the file takes no room
    out, _, mebibytes = measured("scan", own.filename)
    assert ("1 NaN and 0 Inf in 4,294,967,296 bytes" in out, mebibytes < 512) == (True, True)


def test_a_terminal_gets_a_progress_bar(tmp_path):
    ours, theirs = pty.openpty()
    variables = {**os.environ, "TERM": "xterm"}
    subprocess.run([*KVGUARD, "scan", written("pairs.pt", kv(), tmp_path)], stderr=theirs, env=variables)
    assert "24.0/24.0 KiB" in os.read(ours, 1 << 16).decode()
    os.close(ours)
    os.close(theirs)


def findings(report, folder, saved, *options):
    torch.save(saved, folder / "x.pt")
    return report("scan", folder / "x.pt", *options)[1]["findings"]


@pytest.mark.parametrize("name", ["b_scaled", "kv_token_1", "conversation", "masked_run.k"])
def test_a_name_that_only_resembles_another_kind_is_still_kv(report, tmp_path, name):
    good, bad = kv()[0, 0], spoilt(-torch.inf)[2, 1]
    assert findings(report, tmp_path, {"a": good, name: bad})[0]["token"] == 37
    saved = {"a": good, name: bad.to(torch.float8_e5m2).view(torch.uint8)}
    assert findings(report, tmp_path, saved, "--format", "fp8_e5m2")[0]["token"] == 37


@pytest.mark.parametrize("options", [(), ("--dims", "batch head token dim")])
@pytest.mark.parametrize("name", ["attention_mask", "attn_bias", "logprobs"])
def test_a_masks_negative_infinity_is_no_finding_and_the_report_says_so(command, tmp_path, name, options):
    torch.save({"k": kv()[0, 0], name: torch.full((1, 1, 4, 4), -torch.inf)}, tmp_path / "x.pt")
    code, out, _ = command("scan", tmp_path / "x.pt", *options)
    assert (code, f"-Inf is taken as healthy in {name}" in out) == (0, True)


def test_a_folder_has_no_file_that_is_silently_skipped(report, tmp_path):
    bad, folder = [tuple(spoilt(-torch.inf)[2])], tmp_path / "dumps"
    for name in ("dumps/.layer.pt", "dumps/with_mask.pt", "elsewhere/x.pt"):
        (tmp_path / name).parent.mkdir(exist_ok=True)
        torch.save(bad, tmp_path / name)
    (folder / "rank1").symlink_to(tmp_path / "elsewhere")
    (folder / "again").symlink_to(folder)
    assert [each["token"] for each in report("scan", folder)[1]["findings"]] == [37] * 3


class Settings(dict):
    pass


@pytest.mark.parametrize(
    "scale", [float("nan"), [1.0, float("nan")], np.float32("nan"), np.array([[1, np.nan]]).T], ids=repr
)
def test_numbers_beside_the_tensors_are_scanned_too(report, tmp_path, scale):
    (found,) = findings(report, tmp_path, {"k": kv()[0, 0], "k_scale": scale, "step": np.int64(3)})
    assert found["tensor"] == "k_scale"
    (saved := Settings(k=kv()[0, 0])).v = spoilt()[2, 1]
    assert findings(report, tmp_path, saved)[0]["token"] == 37


def test_options_apply_or_are_refused(command, report, tmp_path):
    assert findings(report, tmp_path, [(k, v) for k, v in spoilt()], "--layers", "layers.[01]") == []
    torch.save(torch.zeros(3, 5, 7, 3), tmp_path / "x.pt")
    assert "--dims" in command("scan", tmp_path / "x.pt", "--blocks", "1")[2]


def test_a_files_text_stays_text_in_an_error(command, tmp_path):
    header = rb'{"x": {"dtype": "\u001b[2J", "shape": [1], "data_offsets": [0, 4]}}'
    (tmp_path / "x").write_bytes(len(header).to_bytes(8, "little") + header + bytes(4))
    code, _, err = command("scan", tmp_path / "x")
    assert (code, "\x1b" in err) == (2, False)
