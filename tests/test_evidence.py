import json
import os
from pathlib import Path

import pytest
import torch
from safetensors import safe_open
from safetensors.torch import save_file

from kvguard import KVPool, Receiver, Seal, Sender, Watch
from kvguard.agents.work_queue import drain_all
from kvguard.evidence import Evidence
from kvguard.testing import Faults
from tests.formats.encoders import ENCODED
from tests.formats.ranks import logical, pool_of

GOLDEN = Path(__file__).parent / "golden/evidence-v1.safetensors"
SENT, RECEIVED, TOKENS = [7, 3], [1, 2, 5], 40


class Sides:
    """Holds a sender's and a receiver's pool, in different layouts and block sizes."""

    def __init__(self, folder):
        kv, self.folder = logical(ENCODED["nvfp4"], 3, 2, TOKENS), folder / "receiver"
        self.source = pool_of(ENCODED["nvfp4_sm100"], kv, SENT, 32)
        self.target = pool_of(ENCODED["sglang_nvfp4"], kv, RECEIVED, 16)
        self.sender = Sender(self.source, evidence=folder / "sender")
        self.faults = Faults(self.target, RECEIVED, TOKENS)
        self.seal = self.sender.seal("r", SENT, TOKENS)

    def verify(self, request_id="r"):
        before = set(self.folder.glob("*"))
        Receiver(self.target, evidence=self.folder).verify(request_id, RECEIVED, TOKENS, [self.seal])
        drain_all(60)
        return sorted(set(self.folder.glob("*")) - before)


@pytest.fixture
def sides(tmp_path):
    return Sides(tmp_path)


def test_nothing_is_saved_unless_asked_or_when_all_is_well(sides, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    assert sides.verify() == []
    sides.faults.nan()
    assert Receiver(sides.target).verify("r", RECEIVED, TOKENS, [sides.seal]).status == "corrupt"
    drain_all(60)
    assert [path for path in tmp_path.rglob("*") if path.is_file()] == []
    with pytest.raises(ValueError, match="evidence is off"):
        Receiver(sides.target).save_evidence("r", RECEIVED, TOKENS)


def test_a_finding_saves_its_blocks_and_seal_for_the_owner_alone(sides, command):
    damage = sides.faults.nan()
    (file,) = sides.verify("../../[red]\x1b")
    assert (file.stat().st_mode & 0o777, sides.folder.stat().st_mode & 0o777) == (0o600, 0o700)
    assert list(map(Seal.from_bytes, Evidence.open(file).seals)) == [sides.seal]

    code, out, _ = command("scan", file, "--json")
    (found,) = json.loads(out)["findings"]
    assert (code, json.loads(out)["incident"]["blame"]) == (1, "transit")
    assert (found["layer"], [found["block"]], found["token"], found["head"]) == (
        damage.layer,
        damage.blocks,
        damage.token,
        damage.head,
    )
    out = command("scan", file)[1]
    assert f"{damage.layer} #" in out
    assert "\x1b" not in out


def test_a_finite_fault_is_shown_with_its_verdict_and_the_stale_tail_is_left_out(sides, command):
    sides.faults.shifted()
    code, out, _ = command("scan", *sides.verify())
    assert code == 1
    assert all(text in out for text in ("digest_mismatch, blame transit", "layers.0 xxx", "no NaN or Inf"))


def test_a_dirty_block_is_saved_before_it_is_zeroed(sides, command, monkeypatch):
    monkeypatch.setenv("KVGUARD_EVIDENCE_DIR", str(sides.folder))
    Watch(sides.target, zero=True).recycled([0])
    assert sides.target.scan([0]).clean
    drain_all(60)
    assert json.loads(command("scan", *sides.folder.iterdir(), "--json")[1])["findings"]


def test_the_cap_is_never_passed_and_nothing_is_deleted(sides, monkeypatch, caplog):
    monkeypatch.setenv("KVGUARD_EVIDENCE_MAX_BYTES", "64KiB")
    sides.faults.shifted()
    saved = [sides.verify() for _ in range(3)]
    assert [[Evidence.open(file).header.complete for file in files] for files in saved] == [
        [True],
        [False],
        [],
    ]
    assert sum(file.stat().st_size for file in sides.folder.iterdir()) <= 64 << 10
    assert "at its cap" in caplog.text


def test_a_write_that_fails_leaves_no_file_and_spares_the_verdict(sides, monkeypatch):
    def full_disk(_):
        raise OSError("No space left on device")

    monkeypatch.setattr(os, "fsync", full_disk)
    sides.faults.nan()
    assert Receiver(sides.target, evidence=sides.folder).verify("r", RECEIVED, TOKENS).status == "corrupt"
    drain_all(60)
    assert list(sides.folder.iterdir()) == []


@pytest.mark.parametrize(
    ("fault", "how"),
    [
        (lambda sides: sides.faults.bit_flip(), "bits flipped"),
        (lambda sides: sides.target.zero([2]), "zeroed"),
        (lambda sides: sides.faults.shifted(3), "shifted by +3 tokens"),
        (lambda sides: sides.faults.wrong_heads(), "another head's: that of head +1"),
        (lambda sides: sides.faults.overwrite(), "other bytes"),
    ],
)
def test_diff_says_how_the_sides_differ(sides, command, fault, how):
    sent = sides.sender.save_evidence("r", SENT, TOKENS)
    assert command("diff", sent, sent)[0] == 0
    fault(sides)
    (received,) = sides.verify()
    code, out, _ = command("diff", sent, received, "--json")
    values = [
        change["how"]
        for change in json.loads(out)["changes"]
        if change["how"] == how or "K" in change["parts"]
    ]
    assert (code, how in values, "other bytes" in values) == (1, True, how == "other bytes")
    assert how in command("diff", sent, received)[1]


def test_evidence_of_format_1_still_opens(command):
    code, out, _ = command("scan", GOLDEN, "--json")
    report = json.loads(out)
    assert (code, report["request_id"], report["incident"]["blame"]) == (1, "req-1", "transit")
    assert [(each["layer"], each["block"], each["token"], each["head"]) for each in report["findings"]] == [
        ("layers.1", 3, 20, 1)
    ]
    assert Seal.from_bytes(Evidence.open(GOLDEN).seals[0]).num_tokens == 40


@pytest.mark.parametrize(
    ("change", "cause"),
    [
        (lambda header, tensors: header.update(version=2), "version 2"),
        (lambda header, tensors: header.pop("groups"), "groups: Field required"),
        (lambda header, tensors: header["groups"][0].update(spans=[[0, 0, 2**31]]), "wrong shape"),
        (lambda header, tensors: tensors.pop("0/1/0"), "is missing"),
    ],
)
def test_damaged_evidence_is_refused_with_its_cause(command, tmp_path, change, cause):
    with safe_open(GOLDEN, "pt") as file:
        header = json.loads(file.metadata()["kvguard_evidence"])
    tensors = {name: values.clone() for name, values in Evidence.open(GOLDEN).tensors.items()}
    change(header, tensors)
    save_file(tensors, tmp_path / "damaged", {"kvguard_evidence": json.dumps(header)})
    for arguments in (["scan"], ["diff", GOLDEN]):
        code, _, err = command(*arguments, tmp_path / "damaged")
        assert (code, cause in err) == (2, True), err


def test_files_with_nothing_in_common_cannot_be_compared(command, tmp_path):
    pool = KVPool.from_tensors({"other": torch.zeros(1, 4, 4)}, "block token dim")
    code, _, err = command("diff", GOLDEN, Sender(pool, evidence=tmp_path).save_evidence("r", [0], 4))
    assert (code, "no token of any layer and head in common" in err) == (2, True)


def test_rows_that_stand_for_other_numbers_of_tokens_are_said_to_differ(command, tmp_path):
    pools = (
        KVPool.from_tensors({"layer": torch.zeros(1, 4, 4)}, "block token dim", tokens_per_row=n)
        for n in (1, 4)
    )
    code, out, _ = command(
        "diff", *(Sender(pool, evidence=tmp_path).save_evidence("r", [0], 4) for pool in pools)
    )
    assert (code, "for 4 tokens" in out) == (1, True)
