"""Two sides of a transfer, for the agents' tests."""

from kvguard import Receiver, Seal, Sender
from tests.caches import Paged, request


def table(tokens, block_size=16, first=1):
    return [first + 2 * place for place in reversed(range(-(-tokens // block_size)))]


def shard(kv, heads=slice(None), layers=None, block_size=16, **options):
    """One rank's share of a request."""
    own = {
        name: values[:, :, heads] for i, (name, values) in enumerate(kv.items()) if not layers or i in layers
    }
    tokens = next(iter(kv.values())).shape[1]
    return Paged(own, table(tokens, block_size), block_size, head_offset=heads.start or 0, **options)


def pair(**options):
    kv = request(**options)
    return Paged(kv, [7, 3, 9]), Paged(kv, [1, 2, 5], order="block head kv token dim")


def seal(cache, token_ids=None, extra_keys=None, **options):
    content = {"token_ids": token_ids} | ({} if extra_keys is None else {"extra_keys": extra_keys})
    made = Sender(cache.pool, **options).seal("sent", cache.blocks, cache.tokens, **content)
    return Seal.from_bytes(made.to_bytes())


def verify(cache, seals, tokens=None, start_token=0, token_ids=None, extra_keys=None, **options):
    receiver = Receiver(cache.pool, **options)
    rest = {"start_token": start_token, "token_ids": token_ids}
    rest |= {} if extra_keys is None else {"extra_keys": extra_keys}
    return receiver.verify("renamed by a router", cache.blocks, tokens or cache.tokens, seals, **rest)


def outcome(verdict):
    return verdict.status, verdict.blame or verdict.reason, verdict.bad_blocks
