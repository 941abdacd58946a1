"""Records and compares what gives a cache's bytes their meaning: the model, scales, tokens and extra keys."""

import os
from array import array
from collections.abc import Callable, Iterable, Mapping, Sequence
from hashlib import blake2b
from itertools import islice
from typing import Any, NamedTuple

from kvguard.agents.reporter import log
from kvguard.agents.scales import ScaleReader, Scales
from kvguard.agents.seal import SaltedHashes, Seal
from kvguard.agents.shards import Mismatch
from kvguard.events import Settings
from kvguard.events.keys import agents_secret
from kvguard.events.record import MAX_LABEL_LENGTH
from kvguard.layout.arguments import in_order, whole_numbers
from kvguard.pool import KVPool

MAX_EXTRA_KEYS = 1 << 16
_MAX_SETTLED = 4096
_TOKENS = "token_ids"
_OF_A_CLIENT = "extra_keys", "media", "prompt_embeds"  # the keys that a seal has only as salted hashes
_KEYS_NAMED = 16  # A mismatch in one of the first so many extra keys says which.

OTHER_PROMPT = Mismatch("token_ids", "the seal is for other token ids: this is the KV of another prompt")
FIRST_MEDIA_TOKEN = "first_media_token"  # a key that only a request with an image or a sound has


class NamedKeys(dict[str, str]):
    """An integration passes this as `extra_keys`. Only the names that both sides have are compared.

    A name such as "weights/a1" is reported as "weights". What follows the slash says how the value was made.
    """


ExtraKeys = Sequence[str | bytes] | NamedKeys
Difference = tuple[str, str, str]  # a key's name, and its values on the sender and here


class Content(NamedTuple):
    """This says whose KV a request's blocks hold. What a caller does not give is not compared."""

    token_ids: "array[int] | None" = None
    keys: Mapping[str, str] = {}

    @classmethod
    def checked(
        cls, token_ids: Sequence[int] | None, extra_keys: ExtraKeys | None, num_tokens: int
    ) -> "Content":
        """Copies the ids. There may be more of them than tokens in the cache."""
        ids = None if token_ids is None else whole_numbers(in_order(token_ids, "token_ids"), "token_ids")
        if ids is not None and len(ids) < num_tokens:
            raise ValueError(f"token_ids has {len(ids)} ids for {num_tokens} tokens")
        if extra_keys is None or isinstance(extra_keys, NamedKeys):
            return cls(ids, extra_keys or {})
        return cls(ids, _hashed_keys(extra_keys))

    def token_hash(self, num_tokens: int) -> str | None:
        if self.token_ids is None or len(self.token_ids) < num_tokens:
            return None
        return blake2b(self.token_ids[:num_tokens], digest_size=16).hexdigest()


class Fingerprint:
    def __init__(
        self, pools: Sequence[KVPool], model: str | None, kv_scales: Scales | Callable[[], Scales] | None
    ) -> None:
        if model is not None and not (isinstance(model, str) and 1 <= len(model) <= MAX_LABEL_LENGTH):
            raise ValueError(f"model must be text of 1 to {MAX_LABEL_LENGTH} characters, not {model!r}")
        self.model, self._has_warned = model, False
        self._is_far_off: dict[Difference, bool] = {}  # as a recomputation has shown
        self.secret = agents_secret(Settings.from_environment().key_file)
        self._secret_id = blake2b(self.secret, digest_size=4).hexdigest() if self.secret else ""
        self._secrets = {"": b"", self._secret_id: self.secret}  # by id. A sender with no key file has none.
        layers = {name for pool in pools for name in pool.layout.layer_names}
        devices = {pool.buffers[0].device for pool in pools if pool.buffers}
        self.device = devices.pop() if len(devices) == 1 else None
        self.read_scales = ScaleReader(kv_scales, layers, self.device).read
        self.read_scales(wait=True)()

    def manifest_fields(self, content: Content, num_tokens: int) -> dict[str, Any]:
        private = {name: value for name, value in content.keys.items() if name.startswith(_OF_A_CLIENT)}
        public = tuple(each for each in content.keys.items() if each[0] not in private)
        if token_hash := content.token_hash(num_tokens):
            private = {_TOKENS: token_hash, **private}
        salt = os.urandom(16).hex()
        hashes = tuple((name, _salted(value, salt, self.secret)) for name, value in private.items())
        salted = SaltedHashes(salt=salt, secret_id=self._secret_id, hashes=hashes) if hashes else None
        return {"model": self.model, "keys": public or None, "salted": salted}

    def mismatch(self, seal: Seal, content: Content, hashes: dict[int, str | None]) -> Mismatch | None:
        """Compares the model, tokens and keys. `hashes` keeps the token hashes for the next seal."""
        there, here, count = seal._manifest.model, self.model, seal.num_tokens
        if there and here and there != here:
            return Mismatch("model", f"the model is {there!r} on the sender and {here!r} here")
        hashes[count] = hashes.get(count) or content.token_hash(count)
        if hashes[count] and seal._manifest.token_hash not in (None, hashes[count]):
            return OTHER_PROMPT
        if (salted := seal._manifest.salted) and salted.secret_id in self._secrets:
            secret = self._secrets[salted.secret_id]
            for name, sent in salted.hashes:
                value = hashes[count] if name == _TOKENS else content.keys.get(name)
                if value is not None and (own := _salted(value, salted.salt, secret)) != sent:
                    return OTHER_PROMPT if name == _TOKENS else _key_mismatch(name, sent, own)
        if differences := self._differences(seal, content):
            return _key_mismatch(*differences[0])
        if not self._has_warned and is_quantised_otherwise(seal, content.keys):
            self._has_warned = True
            log.warning(
                "kvguard: a sender's weights are quantised or loaded in another way than these, so the two "
                "are not compared. Everything else is. This is said only once."
            )
        return None

    def lacks_key_for(self, seal: Seal, content: Content) -> bool:
        """Says whether `mismatch` leaves something out, because the sender has another key file."""
        salted = seal._manifest.salted
        if not salted or salted.secret_id in self._secrets:
            return False
        has_ids = content.token_ids is not None
        return any(has_ids if name == _TOKENS else name in content.keys for name, _ in salted.hashes)

    def unsettled(self, seals: Sequence[Seal], content: Content) -> set[Difference]:
        """Returns the keys that differ, if all of them may be other names for the same weights."""
        found = {difference for seal in seals for difference in self._differences(seal, content)}
        only_names = all(name.startswith(("weights", "lora")) and all(values) for name, *values in found)
        return found if only_names and found.isdisjoint(self._is_far_off) else set()

    def settle(self, differences: set[Difference], is_far_off: bool) -> None:
        if len(self._is_far_off) > _MAX_SETTLED:
            self._is_far_off.clear()
        self._is_far_off.update(dict.fromkeys(differences, is_far_off))

    def _differences(self, seal: Seal, content: Content) -> list[Difference]:
        own, sent = content.keys, seal._manifest.keys or ()
        found = [(name, there, own[name]) for name, there in sent if own.get(name, there) != there]
        return [difference for difference in found if self._is_far_off.get(difference, True)]


def lost_media_from(seals: Sequence[Seal], keys: Mapping[str, str]) -> int | None:
    """Returns the first token of the sender's media, if the receiver's request has none."""
    if FIRST_MEDIA_TOKEN in keys or not seals:
        return None
    sent = dict(seals[0]._manifest.keys or ()).get(FIRST_MEDIA_TOKEN, "")
    return int(sent) if sent.isdecimal() else None


def is_quantised_otherwise(seal: Seal, keys: Mapping[str, str]) -> bool:
    """Says whether both sides have a fingerprint of their weights, but made no part of it in the same way."""
    there = {name for name, _ in seal._manifest.keys or () if name.startswith("weights/")}
    here = {name for name in keys if name.startswith("weights/")}
    return bool(there and here) and not there & here


def _salted(value: str, salt: str, secret: bytes) -> str:
    return blake2b(value.encode(), digest_size=8, key=secret, salt=bytes.fromhex(salt)).hexdigest()


def _hashed_keys(extra_keys: Sequence[str | bytes]) -> dict[str, str]:
    """Hashes the keys, since a seal passes through the router and a key may be a secret."""
    if isinstance(extra_keys, str | bytes | Mapping | set | frozenset) or not isinstance(
        extra_keys, Iterable
    ):
        raise ValueError(f"extra_keys must be a list of strings or bytes, not a {type(extra_keys).__name__}")
    hashes = []
    for key in islice(extra_keys, MAX_EXTRA_KEYS + 1):
        if not isinstance(key, str | bytes):
            raise ValueError(f"each of extra_keys must be a string or bytes, not {type(key).__name__}")
        data = key.encode(errors="surrogatepass") if isinstance(key, str) else key
        hashes.append(blake2b(data, digest_size=16).digest())
    if len(hashes) > MAX_EXTRA_KEYS:
        raise ValueError(f"there are more than {MAX_EXTRA_KEYS} extra_keys")
    named = {f"extra_keys/{index}": own[:8].hex() for index, own in enumerate(hashes[:_KEYS_NAMED])}
    return named | {"extra_keys": blake2b(b"".join(hashes), digest_size=16).hexdigest()}


def _key_mismatch(name: str, there: str, here: str) -> Mismatch:
    differs, _, which = name.partition("/")
    if differs != "extra_keys":
        return Mismatch(differs, f"{name!r} is {there!r} on the sender and {here!r} here")
    what = f"another extra_keys[{which}]" if which else "other extra_keys"
    return Mismatch(differs, f"the seal is for {what}: this is the KV of another request")
