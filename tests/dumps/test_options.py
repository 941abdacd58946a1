import json
from functools import partial

import pytest
import torch
from safetensors.torch import save_file

from tests.caches import DIMS


@pytest.fixture
def scan(command):
    return partial(command, "scan")


@pytest.fixture
def dump(tmp_path):
    def write(dtype=torch.bfloat16, value=0, name="layers.10", **more):
        tensors = {layer: torch.zeros(2, 6, 16, 2, 8, dtype=dtype) for layer in (name, "layers.2")}
        tensors[name][1, 4, 9, 1, 3] = value
        save_file({**tensors, **more}, tmp_path / "dump.safetensors")
        return tmp_path / "dump.safetensors"

    return write


def test_a_clean_dump_exits_with_0(scan, dump):
    assert scan(dump(), "--dims", DIMS) == (0, "clean: no NaN or Inf in 12,288 bytes of 2 layers\n", "")


def test_findings_exit_with_1_and_are_placed(scan, dump):
    code, out, _ = scan(dump(value=torch.nan), "--dims", DIMS)
    assert (code, out.splitlines()[1].split()[:7]) == (1, ["layers.10", "4", "1", "0", "9", "1", "V"])
    code, out, _ = scan(dump(value=torch.inf), "--dims", DIMS, "--json")
    assert (code, [(each["block"], each["inf"]) for each in json.loads(out)["findings"]]) == (1, [(4, 1)])


@pytest.mark.parametrize(("format", "code"), [("fp8_e4m3", 0), ("FP8_E4M3FNUZ", 1)])
def test_the_format_decides_what_bytes_mean(scan, dump, format, code):
    assert scan(dump(torch.uint8, 0x80), "--dims", DIMS, "--format", format)[0] == code


@pytest.mark.parametrize(
    ("options", "code"),
    [
        (["--blocks", "0-3, 5"], 0),
        (["--blocks", "[5, 4]", "--tokens", "25"], 0),
        (["--blocks", "5,4", "--tokens", "26"], 1),
    ],
)
def test_a_request_can_be_picked_out(scan, dump, options, code):
    file = dump(value=torch.nan, table=torch.zeros(3, dtype=torch.int32))
    assert scan(file, "--dims", DIMS, "--layers", "layers.*", *options)[0] == code


def test_the_map_shows_layers_by_blocks_and_folds_to_the_terminals_width(scan, dump, tmp_path):
    assert "\n layers.2 ......\nlayers.10 ....#.\n" in scan(dump(value=torch.nan), "--dims", DIMS)[1]
    wide = torch.zeros(1000, 1, 1)
    wide[999] = torch.inf
    save_file({"layer": wide}, tmp_path / "wide")
    lines = scan(tmp_path / "wide", "--dims", "block token dim")[1].splitlines()
    assert "layer " + "." * 71 + "#" in lines


def test_a_layers_name_stays_text(scan, dump):
    assert "[red]\\x1b[2J" in scan(dump(value=torch.nan, name="[red]\x1b[2J"), "--dims", DIMS)[1]


@pytest.mark.parametrize(
    ("dtype", "options", "cause"),
    [
        (torch.uint8, [], "say which with --format"),
        (torch.uint8, ["--format", "opaque"], "nothing was scanned"),
        (torch.float16, ["--dims", "block token dim"], "has 5 axes"),
        (torch.float16, ["--blocks", "0-99999999999"], "out of range"),
        (torch.float16, ["--blocks", "3-1"], "rising ranges"),
        (torch.float16, ["--tokens", "97"], "do not fit"),
        (torch.float16, ["--layers", "model.*"], "no tensor whose name matches"),
    ],
)
def test_bad_options_exit_with_2_and_one_line(scan, dump, dtype, options, cause):
    code, out, err = scan(dump(dtype), "--dims", DIMS, *options)
    assert (code, out, err.count("\n")) == (2, "", 1)
    assert cause in err


@pytest.mark.parametrize("keep", [None, 0, 20, -1])
def test_a_cut_or_missing_dump_exits_with_2(scan, dump, keep):
    file = dump()
    file.unlink() if keep is None else file.write_bytes(file.read_bytes()[:keep])
    code, _, err = scan(file, "--dims", DIMS)
    assert code == 2
    assert ("no such file" if keep is None else "cut short") in err
