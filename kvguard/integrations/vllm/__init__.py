"""Guards vLLM. docs/coverage.md says what is checked.

vLLM's scheduler is apart from its workers. So `SchedulerGuard` gathers a step's calls in a `GuardMetadata`,
and each worker's `RankGuard` replays them. They travel on the connector's metadata, or on the step itself.
From 0.36 results may come back with an earlier step's output, so each names its own step or request.

A check holds a request back by keeping it out of `finished_recving` or `finished_sending`. A verify follows
all enqueued steps, since a connector may still rearrange the blocks. A rejected request is recomputed whole,
because vLLM rejects single blocks only with one cache group.

These wait for a check:

- A received request waits for its verify. With a cache in host memory the worker's thread waits up to 10 ms,
  so that it usually runs in the same step.
- A prefill step's output waits up to 10 ms for its seals, and after that only the sealed response does.
- The worker's thread waits for a seal if the side channel needs it before the transfer, or if a later step
  could write to the blocks: when the prefill generates several tokens, or a window shares its memory with
  another format.
- The worker's thread waits for a prefix hit, a recheck or a synchronous load, once the step is enqueued. It
  waits for an audit only with no connector, or with a store, a pipeline, fault tolerance or Ray's compiled
  graphs. Each such wait loses the overlap of async scheduling.
- The step's output, which waits for the GPU anyway, carries the logits' flags and the last token's audit.

A transfer that runs in the step after its verify is not read again, unless a data-parallel rank may have
taken a dummy step. A drafter writes its KV after the target, so seals and digests follow the drafter.
"""
