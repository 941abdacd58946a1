"""Carries seals as one more frame of the message by which a prefill rank says that a transfer has ended."""

import json
from collections.abc import Callable
from contextlib import suppress
from typing import Any
from weakref import WeakValueDictionary

from sglang.srt.disaggregation.base.conn import KVPoll
from sglang.srt.disaggregation.common.conn import CommonKVManager

from kvguard.integrations.common.envelope import MAX_CHARACTERS, MAX_SEALS, Envelope
from kvguard.integrations.common.patcher import Original, Patcher
from kvguard.integrations.sglang.tracked import TrackedRequest

TRANSFER_BACKENDS = "nixl", "mooncake"
_MARK = b"kvguard envelope for room "


class SealFrames:
    """Its hooks run on SGLang's transfer threads, which start with the scheduler. So it is made first."""

    def __init__(self, patcher: Patcher) -> None:
        self.sends = False  # only a backend whose receiver is known to pass over the frame gets one
        self.rooms = WeakValueDictionary[int, TrackedRequest]()
        self.concluding = set[int]()  # rooms that SGLang calls done before it has asked for their seals
        patcher.wrap(CommonKVManager, "CommonKVManager.conclude_transfer", self._conclude)
        patcher.wrap(CommonKVManager, "CommonKVManager._encode_kv_status_message", self._encode)
        patcher.wrap(CommonKVManager, "CommonKVManager._serve_control_messages", self._serve)

    def _conclude(self, original: Original, room: int) -> Any:
        self.concluding.add(room)
        try:
            return original()
        finally:
            self.concluding.discard(room)

    def _encode(self, original: Original, room: int, status: int, version: Any) -> Any:
        return original() + self._frames_for(room, status, version)

    def _frames_for(self, room: int, status: int, version: Any) -> list[bytes]:
        """A peer that speaks SGLang's older protocol counts the frames, and so gets none."""
        if not self.sends or status != KVPoll.Success or not (version and version.header_ver):
            return []
        if not ((own := self.rooms.get(room)) and (seal := own.seal) and (entries := seal())):
            return []
        return [b"%b%d\n%b" % (_MARK, room, json.dumps({"seals": list(entries.values())}).encode())]

    def _serve(self, original: Original, parse: Callable[[Any], Any]) -> None:
        original(parse=lambda frames: parse(self._without_seal(frames)))

    def _without_seal(self, frames: list[bytes]) -> list[bytes]:
        if len(frames) < 2 or not frames[-1].startswith(_MARK):
            return frames
        room, _, envelope = frames[-1].removeprefix(_MARK).partition(b"\n")
        with suppress(ValueError):
            own = self.rooms.get(int(room))
            # One frame past a limit is kept, so that the envelope is refused and does not pass for whole.
            if own and len(own.frames) <= MAX_SEALS and sum(map(len, own.frames)) <= 2 * MAX_CHARACTERS:
                own.frames.append(envelope)
        return frames[:-1]


def envelope_from(frames: list[bytes]) -> Envelope:
    try:
        seals = [entry for frame in frames for entry in json.loads(frame)["seals"]]
    except (ValueError, TypeError, KeyError, RecursionError) as error:
        return Envelope.malformed(f"a prefill rank's envelope is malformed: {error!r}")
    return Envelope.parse({"seals": seals}, "the prefill ranks' envelope")
