"""Guards requests for any engine, and imports none.

To add an engine, read `tests/integrations/small_engine.py`, which does steps 1 to 5. Make a package beside
`vllm`, and add it to the import contracts in pyproject.toml.

1. Make a `GuardSettings`, and an `ErrorBoundary` to enter around every later call. List what you need of the
   engine in a `HookTable`, and wrap it only through a `Patcher`.
2. Make a `WorkerPools` of its `CacheGroup`s. Block 0 must be the null block, and each part needs its rank's
   `head_offset`. A layer that cannot be checked has the reason in the place of its tensor.
3. Give each rank a `NullGuard`, and replace it with what `create_guard` returns. Call it as `WorkerGuard`
   says: `poll` in every step, and `drain` before going idle. Recompute or fail each request that `decisions`
   rejects, with all that share its bad blocks.
4. Send what `prefilled` returns to the decode side, for `Envelope.parse`. Without `lease_ends`, a read of
   freed blocks is blamed on the network.
5. Show the prefix cache to a `PrefixCacheGuard`, or to a `RadixCacheGuard` if each rank has its own. Pass on
   what a `ControlFile` reads. A store needs a `StorePlan`, and ownership a `BlockContents`.
6. Show the model to a `ForwardGuard`. Evict a flagged request's blocks, and compute it again once.
7. Count each step with an `AuditPlanner`. For each plan call `save_for_audit`, compute those tokens into
   other blocks, and call `recomputed`.
"""
