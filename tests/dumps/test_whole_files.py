"""Nothing is called clean or alike unless each of its bytes is accounted for."""

import numpy as np
import pytest
import torch

from tests.dumps.test_scan import spoilt
from tests.dumps.writers import kv, named, written

GOOD, BAD = kv(torch.float16)[2, 1].clone(), spoilt().half()[2, 1].clone()
SAVES = {
    "npy": lambda file, own: np.save(file, own.numpy()),
    "npz": lambda file, own: np.savez(file, v=own.numpy()),
    "pt": lambda file, own: torch.save(own, file),
}


def saved_in_turn(folder, suffix, *tensors):
    with (path := folder / f"steps.{suffix}").open("wb") as file:
        for each in tensors:
            SAVES[suffix](file, each)
    return path


@pytest.mark.parametrize("suffix", SAVES)
@pytest.mark.parametrize("place", range(3))
def test_each_of_several_saves_to_one_file_is_read(report, tmp_path, suffix, place):
    file = saved_in_turn(tmp_path, suffix, *(BAD if n == place else GOOD for n in range(3)))
    (found,) = report("scan", file)[1]["findings"]
    assert (found["sequence"], found["token"]) == (f"save {place + 1}", 37)
    (tmp_path / "good").mkdir()
    assert report("diff", saved_in_turn(tmp_path / "good", suffix, GOOD, GOOD, GOOD), file)[0] == 1


@pytest.mark.parametrize("suffix", SAVES)
@pytest.mark.parametrize(
    "change", [lambda data: data[:-100], lambda data: data + b"x", lambda data: b"PK\3\4" + data]
)
def test_a_save_that_is_cut_or_has_other_bytes_beside_it_is_refused(command, tmp_path, suffix, change):
    file = saved_in_turn(tmp_path, suffix, GOOD, GOOD)
    file.write_bytes(change(file.read_bytes()))
    assert command("scan", file)[0] == 2


@pytest.mark.parametrize(
    "value",
    [
        BAD.numpy().tobytes(),
        bytearray(BAD.numpy().tobytes()),
        BAD.untyped_storage(),
        BAD.float().view(torch.int32),
        BAD.double().view(torch.int64),
        BAD.numpy().view("V2"),
        BAD.numpy().astype(np.complex64),
        np.array([BAD.numpy(), None], object),
        {BAD: 1},
    ],
    ids=lambda value: f"{type(value).__name__} {getattr(value, 'dtype', '')}",
)
def test_what_cannot_be_read_beside_a_scale_is_never_clean_or_alike(command, tmp_path, value):
    torch.save({"kv": value, "k_scale": 1.0}, file := tmp_path / "x.pt")
    for arguments in (("scan", file), ("diff", file, file)):
        code, out, err = command(*arguments)
        assert (code, out, "'kv'" in err or "in no tensor" in err) == (2, "", True), err


@pytest.mark.parametrize(
    ("value", "format"),
    [(BAD.numpy().tobytes(), "f16"), (BAD.float().view(torch.int32), "f32")],
    ids=["bytes", "int32"],
)
def test_such_values_are_read_with_their_format(report, tmp_path, value, format):
    torch.save({"kv": value, "k_scale": 1.0}, file := tmp_path / "x.pt")
    assert report("scan", file, "--format", format)[1]["nan"] == 1


def test_a_state_that_was_viewed_as_bytes_is_no_integer(command, tmp_path):
    torch.save({"k": GOOD, "ssm": BAD.view(torch.uint8), "input_ids": torch.arange(9)}, tmp_path / "x.pt")
    code, _, err = command("scan", tmp_path / "x.pt")
    assert (code, "'ssm'" in err, "more" in err) == (2, True, False)


@pytest.mark.parametrize(
    ("tokens", "where"), [(slice(30, 40), "v"), (slice(0, 20), "what is stored around v")]
)
def test_all_of_a_views_storage_is_scanned_and_each_nan_counts_once(report, tmp_path, tokens, where):
    for name, whole in (("good", GOOD), ("bad", BAD)):
        torch.save({"v": whole[:, :, tokens]}, tmp_path / name)
    found = report("scan", tmp_path / "bad")[1]
    assert ([each["tensor"] for each in found["findings"]], found["nan"]) == ([where], 1)
    assert (found["scanned_bytes"], report("scan", tmp_path / "good")[0]) == (BAD.nbytes, 0)


def test_a_folders_other_files_are_named_unless_an_option_leaves_them_out(command, tmp_path):
    folder = written("a folder", kv(), tmp_path)
    (folder / "empty.lock").touch()
    assert command("scan", folder)[0] == 0
    BAD.numpy().tofile(folder / "more.kv")
    for arguments in (("scan", folder), ("diff", folder, folder)):
        code, _, err = command(*arguments)
        assert (code, "'more.kv'" in err) == (2, True)
        assert command(*arguments, "--layers", "layer_*")[0] == 0


def test_a_layer_that_rests_on_a_guess_says_so_and_an_open_guess_gives_only_the_index(
    command, report, tmp_path
):
    assert (
        "layers.2, if the axes are as assumed"
        in command("scan", written("one tensor.pt", spoilt(), tmp_path))[1]
    )
    own = torch.zeros(2, 100, 16, 32, 8)
    own[1, 50, 3, 20, 5] = torch.nan
    torch.save(own, tmp_path / "x.pt")
    (found,) = report("scan", tmp_path / "x.pt")[1]["findings"]
    assert (found["token"], found["head"], found["index"]) == (None, None, [1, 50, 3, 20, 5])


def test_an_integer_that_differs_is_a_difference(report, tmp_path):
    for step in (1, 2):
        torch.save(named(kv()) | {"step": step}, tmp_path / str(step))
    code, found = report("diff", tmp_path / "1", tmp_path / "2")
    assert (code, found["first"]["layer"], found["first"]["values"]) == (1, "step", ["1", "2"])


def test_a_scale_beside_an_fp8_tensor_is_applied(report, tmp_path):
    torch.save({"layers.0.v": GOOD}, tmp_path / "a")
    torch.save({"layers.0.v": (GOOD * 100).to(torch.float8_e4m3fn), "layers.0.v_scale": 0.01}, tmp_path / "b")
    found = report("diff", tmp_path / "a", tmp_path / "b")[1]
    assert ([each["how"] for each in found["changes"]], found["unlike"]) == (["only rounding"], [])
