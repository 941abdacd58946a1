"""Decides whether KV is further from its recomputation than a healthy worker's would be.

A healthy difference grows slowly from layer to layer, and can get large in a mixture of experts. A fault
enters in one layer, and in most tokens at once. So what counts most is the jump from one layer to the next.

A token's difference is the change that rounding cannot explain, over the larger of its two rows' norms. Each
token has its own, so an attention sink hides nothing. In a healthy mixture of experts it reaches 0.11 in a
block and 0.3 in one token. A layer departs if its difference or its jump is past the limit.

The widest limits hold until a worker has audited eight blocks of its own. They stay for one with
deterministic kernels, and for a decode worker with recurrent state, which has no state to begin from.

One token, or a state past the first layer, is a finding only if three in four of the peer's recent prompts
departed in the same layer. A run of one or two tokens is none, except in the first layer.
"""

import re
import threading
from collections import deque
from collections.abc import Hashable, Sequence, Set
from math import inf
from typing import Literal, NamedTuple

import numpy as np
from numpy.typing import NDArray

MIN_SAMPLES, MAX_SAMPLES = 8, 16  # tokens that are judged together
MIN_OWN_AUDITS, MAX_OWN_AUDITS = 8, 32
MAX_PEERS = 1024

# These are from `make campaign-audit`. The jumps of e5m2, int8 and 4 bits are derived, not measured.
_GROWTH = 1.25  # of a healthy difference, in one layer
_SPREAD = 0.1  # of one token's difference, to the later tokens that attend to it
_LEAST_JUMP = {"f32": 0.007, "f16": 0.007, "bf16": 0.007, "fp8_e5m2": 0.04, "e2m1": 0.08}
_LEAST_JUMP_OF_8_BITS, _LEAST_JUMP_OF_STATE, _LEAST_JUMP_OF_FIRST_LAYER = 0.02, 0.05, 0.004
_SECOND_LAYER = 2  # times the least jump, since the rounding of attention first shows there
_LEAST_LEVEL = 0.15
# The least level and jump hold while the worst token of the worker's own audits is within these, on average.
# Both grow in proportion above that, as in a mixture of experts.
_QUIET = np.array([[0.035], [0.06]])
_MARGIN = 2  # over the largest figures of its own audits
_WIDEST = np.array([[0.5], [0.25]])  # it holds until the worker knows itself, and for its own blocks
# One row of a load is within rounding up to the first figure. The others are the marks of damage.
_ROW_LIMIT, _LAST_LAYER_LIMIT, _LEAST_EDGE, _EDGE_FACTOR = 0.3, 0.45, 0.1, 8

Profile = NDArray[np.floating]  # two rows, with each layer's difference and its jump


class Sample(NamedTuple):
    """Says where the rows of an audit came from."""

    peer: str
    prompt: Hashable
    is_own: bool
    is_run: bool  # they mostly repeat one or two tokens, which makes a healthy model chaotic
    is_rough: bool  # other weights or a store's codec may rightly have moved them further than rounding does


class Judgement(NamedTuple):
    # It is `odd` if it departs and proves nothing, and `unknown` if only the widest tolerance lets it pass.
    status: Literal["ok", "corrupt", "odd", "unknown"]
    difference: float  # in the layer where it is largest
    layer: str | None = None  # the first that departs
    samples: int = 1  # how many audits it rests on


class Tolerance:
    """Judges the audits of one pool. Any thread may call it."""

    def __init__(self, layers: Sequence[str], kinds: Set[str], is_state: bool, quantized: bool) -> None:
        self._layers, self._is_state = layers, is_state
        # Only the model's first layer has no error from earlier ones, and no routing before it.
        self._has_first_layer = layer_number(layers[0]) == 0
        least = _LEAST_JUMP_OF_STATE if is_state else _LEAST_JUMP_OF_8_BITS if quantized else 0
        jump = max(least, *(_LEAST_JUMP.get(kind, _LEAST_JUMP_OF_8_BITS) for kind in kinds))
        self._least = np.array([[_LEAST_LEVEL], [jump]]).repeat(len(layers), 1)
        self._least[1, 1:2] *= _SECOND_LAYER
        if self._has_first_layer:
            self._least[1, 0] = max(least, _LEAST_JUMP_OF_FIRST_LAYER)
        self._lock, self._own = threading.Lock(), deque[tuple[Profile, float]](maxlen=MAX_OWN_AUDITS)
        self._limit: Profile = _WIDEST
        self._recent: dict[str, dict[Hashable, Profile]] = {}  # by peer, and then by prompt

    def judge(self, differences: NDArray[np.floating], sample: Sample) -> Judgement:
        """Takes differences as [layer, row]."""
        profile = self._profile(differences)
        size, has_rows = float(profile[0].max()), differences.shape[1] >= MIN_SAMPLES
        is_enough = has_rows and not (sample.is_run or self._is_state)
        with self._lock:
            limit = _WIDEST if sample.is_own or sample.is_rough else self._limit
            departs = _departs(profile, limit)
            if sample.is_own and not departs.any() and (is_enough or self._is_state):
                self._learn(profile, float(differences.max()))
            is_unknown = limit is _WIDEST and not sample.is_own and _departs(profile, self._least).any()
            passed = Judgement("unknown" if is_unknown else "ok", size)
            is_certain = self._has_first_layer and departs[0] and (self._is_state or has_rows)
            if is_enough or is_certain:
                return self._corrupt(size, departs, 1) if departs.any() else passed
            recent = [] if sample.is_run else self._with_recent(sample.peer, sample.prompt, profile)
        if len(recent) >= MIN_SAMPLES:
            lasting = _departs(_lower_quartile(np.stack(recent, -1)), limit)
            if (lasting & departs).any():
                return self._corrupt(size, lasting & departs, len(recent))
        if sample.is_run and departs.any():
            passed = Judgement("unknown", size)
        if len(recent) >= MIN_SAMPLES or sample.is_run:
            departs = _departs(profile, _WIDEST)
        return Judgement("odd", size) if departs.any() else passed

    def is_of_other_weights(self, differences: NDArray[np.floating]) -> bool:
        """The two sides' fingerprints differ already, so an unlearnt tolerance is the narrowest here."""
        with self._lock:
            limit = self._least if self._limit is _WIDEST else self._limit
        return bool(_departs(self._profile(differences), limit).any())

    def is_damaged(self, differences: NDArray[np.floating]) -> bool | None:
        """Judges every row of stored blocks. Returns None if they are far off, but may be rightly so.

        A difference in computing spares the first layer, and reaches all layers after the one where it
        begins. Damage need do neither.
        """
        before, after = differences[:-1], differences[1:]
        marks = [
            self._has_first_layer and (differences[0] > _ROW_LIMIT).any(),
            ((before > _LEAST_EDGE) & (before > _EDGE_FACTOR * after)).any(),
            ((after[-1:] > _LAST_LAYER_LIMIT) & (after[-1:] > 2 * _EDGE_FACTOR * before[-1:])).any(),
        ]
        if any(marks):
            return True
        return None if differences.max() > _ROW_LIMIT else False

    def _profile(self, differences: NDArray[np.floating]) -> Profile:
        """Each figure is one that three tokens in four reach, since routes flip in single tokens."""
        jumps = np.zeros_like(differences)
        before = differences[:-1]
        jumps[1:] = differences[1:] - _GROWTH * before - _SPREAD * np.maximum.accumulate(before, 1)
        profile = _lower_quartile(np.stack([differences, jumps]))
        if self._has_first_layer:  # where two tokens are enough
            profile[:, 0] = np.sort(differences[0])[-2:][0]
        return profile

    def _learn(self, profile: Profile, worst: float) -> None:
        """A recomputation that gave the same bits ran the same kernels, and says nothing about others."""
        if profile[0].any():
            self._own.append((profile, worst))
        if len(self._own) >= MIN_OWN_AUDITS:
            profiles, worsts = zip(*self._own, strict=True)
            least = self._least * np.maximum(np.mean(worsts) / _QUIET, 1)
            self._limit = np.minimum(np.maximum(least, _MARGIN * np.max(profiles, 0)), _WIDEST)

    def _with_recent(self, peer: str, prompt: Hashable, profile: Profile) -> list[Profile]:
        """A prompt counts once, however often it is sent."""
        self._recent[peer] = own = self._recent.pop(peer, {})
        own.pop(prompt, None)
        own[prompt] = profile
        if len(own) > MAX_SAMPLES:
            del own[next(iter(own))]
        if len(self._recent) > MAX_PEERS:
            del self._recent[next(iter(self._recent))]
        return list(own.values())

    def _corrupt(self, size: float, departs: NDArray[np.bool_], samples: int) -> Judgement:
        return Judgement("corrupt", size, self._layers[int(departs.argmax())], samples)


def layer_number(name: str) -> float:
    """Returns a layer's place in its model, which engines put in its name before any other number."""
    return float(found[0]) if (found := re.search(r"\d+", name)) else inf


def _departs(profile: Profile, limit: Profile) -> NDArray[np.bool_]:
    return np.asarray((profile > limit).any(0))


def _lower_quartile(values: NDArray[np.floating]) -> NDArray[np.floating]:
    return np.sort(values)[..., (values.shape[-1] - 1) // 4]
