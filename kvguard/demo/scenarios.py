"""Lists the faults that the demo runs, and the blame that kvguard should give for each."""

from typing import NamedTuple

_QUESTION = (
    "Trip notes: the conference is in {}, it starts on {}, and the hotel room number is {}. "
    "Using these notes, tell me in one sentence the city, the day and the room number."
)
PROMPT = _QUESTION.format("Lisbon", "Friday", 741)
OTHER_USERS_PROMPT = _QUESTION.format("Nairobi", "Monday", 926)


class Fault(NamedTuple):
    name: str
    blame: str | None
    description: str


FAULTS = (
    Fault("none", None, "A healthy request"),
    Fault("nan_at_source", "sender", "NaN at the source: the prefill worker's forward pass goes bad"),
    Fault("nan_in_transit", "transit", "NaN on the way: one value arrives as NaN"),
    Fault("bit_flip", "transit", "One bit flipped, and the value is still finite"),
    Fault("short_transfer", "transit", "A short transfer: another user's KV is still in the later blocks"),
    Fault("swapped_blocks", "transit", "Two blocks swapped"),
    Fault("recycled_block", "worker", "A recycled block: its last owner left NaN in slots that stay masked"),
    Fault(
        "late_write", "receiver", "A late write: an aborted request's KV lands on blocks that were verified"
    ),
    Fault("other_meaning", "config", "A mismatch of meaning: the right bytes, under another KV scale"),
    Fault(
        "wrong_content",
        "unknown",
        "Finite, intact and wrong: the prefill worker sealed blocks that hold another user's KV",
    ),
)
