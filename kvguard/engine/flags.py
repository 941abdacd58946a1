"""Finds which token first went bad, and at which point of the forward pass."""

import weakref
from collections.abc import Iterable, Sequence
from functools import partial
from operator import index as as_index
from typing import NamedTuple

import torch
from torch import Tensor, nn

from kvguard.engine import hooks
from kvguard.engine.arguments import positive
from kvguard.engine.checkpoints import Checkpoint, CheckpointState, CheckpointTrace, ForwardPass, unregister
from kvguard.engine.library import OPS
from kvguard.engine.reading import Detail, Reading, cleared, mark_static


class Hit(NamedTuple):
    checkpoint: str
    tokens: list[int]
    requests: list[object]  # empty unless the caller gave each token's request


class Hits(list[Hit]):
    """Lists the hits on real tokens, in forward order.

    A step with no hit is clean only if `unchecked` is empty. That names the checkpoints that did not see all
    of the step's tokens at once, as with micro-batches, and those whose rows are not the batch's tokens, as
    in an expert. One that was captured in a CUDA graph is taken to have run. `padding` counts the flagged
    padding tokens.
    """

    padding = 0  # how many padding tokens were flagged, which is no alarm
    unchecked: Sequence[
        str
    ] = ()  # checkpoints that did not see all of the step's tokens, or cannot tell them apart


class TokenFlags:
    """Has one flag for each checkpoint and token, which a kernel sets only for NaN or Inf.

    Call `attach` and `checkpoint` before torch.compile or a graph capture. Call `clear` before each step and
    `collect` after it, outside compiled code. The buffer never moves, and is by default on the device of the
    first model or tensor. Every op writes to it, so no compiler can reorder two checkpoints.

    Eager output is bit-identical with flags on and off. Compiled output in 16 bits may round differently,
    because a compiler cannot fuse across a checkpoint.
    """

    def __init__(
        self, max_tokens: int = 8192, *, max_checkpoints: int = 1024, device: torch.device | str | None = None
    ) -> None:
        self._shape = positive("max_checkpoints", max_checkpoints), positive("max_tokens", max_tokens)
        self._device = None if device is None else torch.device(device)
        self._states: dict[str, CheckpointState] = {}
        self._trace, self._used = CheckpointTrace(), torch.zeros(1, 1, dtype=torch.uint8, device="cpu")
        self._forwards: list[ForwardPass] = []
        self._attached: list[tuple[nn.Module, Checkpoint]] = []
        weakref.finalize(self, hooks.remove, self._attached)
        weakref.finalize(self, unregister, self._states)

    def attach(self, model: nn.Module) -> list[str]:
        """Adds a checkpoint at each norm layer's input, and returns their names. Call it before compiling.

        A norm layer has no children, and Norm in its class's name. Batch, group and instance norms do not
        count, and one that the model never calls stays unchecked. The first norm that runs sets the number of
        tokens, so attach to the language model, and not to an image encoder before it.

        A per-head norm's input may be [..., token, head, element], [token * head, element] or [batch, head,
        token, element]. The last must be a transposed view if it has as many tokens as heads.
        """
        if not isinstance(model, nn.Module):
            raise ValueError(f"attach takes a torch.nn.Module, not a {type(model).__name__}")
        if not (norms := hooks.find_norms(model)):
            raise ValueError(f"{type(model).__name__} has no norm layer: call check() on its tensors instead")
        if taken := norms.keys() & self._states.keys():
            raise ValueError(f"there is a checkpoint {min(taken)!r} already: use a new TokenFlags")
        self._reserve_rows(len(norms), hooks.find_device(model, norms))
        forward, widths = ForwardPass(), {name: hooks.norm_width(norm) for name, norm in norms.items()}
        self._forwards.append(forward)
        widest = max(widths.values())
        for name, norm in norms.items():
            checkpoint = self._add(name, forward, 0 < widths[name] < widest, not 0 < widths[name] == widest)
            hooks.add(norm, checkpoint)
            self._attached.append((norm, checkpoint))
        return list(norms)

    def detach(self) -> None:
        for state in self._states.values():
            if isinstance(state.tokens_from, ForwardPass):
                state.disable()
        hooks.remove(self._attached)

    def checkpoint(self, name: str, token_axes: int | None = None) -> Checkpoint:
        """Returns a checkpoint for the ops that flag. A tensor's tokens are its first `token_axes` axes."""
        if name in self._states:
            if token_axes not in (None, self._states[name].tokens_from):
                raise ValueError(f"the checkpoint {name!r} was made with other token_axes than {token_axes}")
            return self._states[name].checkpoint
        if torch.compiler.is_compiling():
            raise ValueError(f"make the checkpoint {name!r} before compiling: call checkpoint({name!r})")
        self._reserve_rows(1, self._device or torch.get_default_device())
        return self._add(name, positive("token_axes", 1 if token_axes is None else token_axes))

    def check(self, name: str, tensor: Tensor, token_axes: int | None = None) -> None:
        """Makes a checkpoint of any float tensor, whose first `token_axes` axes count the tokens."""
        if name not in self._states and not self._device:
            self._device = tensor.device
        OPS.flag(tensor.detach(), None, *self.checkpoint(name, token_axes))

    def clear(self) -> None:
        self._used.zero_()
        self._trace.fewest_tokens.clear()
        self._trace.repeated.clear()
        for forward in self._forwards:
            forward.tokens = None

    @property
    def tokens_seen(self) -> int | None:
        """Counts the tokens at the first model's first checkpoint since `clear`. A replay gives None."""
        return self._forwards[0].tokens if self._forwards else None

    def collect(self, num_tokens: int, request_of_token: Iterable[object] | Tensor | None = None) -> Hits:
        """Returns the hits. Tokens from `num_tokens` on are padding, as are those of request None or -1."""
        return self.collect_async(num_tokens, request_of_token).result()

    def collect_async(
        self, num_tokens: int, request_of_token: Iterable[object] | Tensor | None = None
    ) -> Reading[Hits]:
        """Works like `collect` without waiting, so `clear` may follow at once."""
        if not self._states:
            raise ValueError("there is no checkpoint: call attach(model) or check(name, tensor) first")
        if not 0 <= as_index(num_tokens) <= self._shape[1]:
            raise ValueError(
                f"num_tokens is {num_tokens}, but must be from 0 to max_tokens, {self._shape[1]}"
            )
        ids = None
        if request_of_token is not None:
            is_tensor = isinstance(request_of_token, Tensor)
            ids = torch.as_tensor(request_of_token).flatten().clone() if is_tensor else [*request_of_token]
            if len(ids) < num_tokens:
                raise ValueError(f"request_of_token has {len(ids)} entries for {num_tokens} tokens")
        seen = self._trace.fewest_tokens
        short = {
            state.row: name
            for name, state in self._states.items()
            if seen.get(state.row, num_tokens if state.is_captured else 0) < num_tokens
        }
        # Each micro-batch counts its tokens from zero, so their flags do not say whose they are.
        unchecked, mixed = self._trace.unchecked | short, self._trace.repeated.intersection(short)
        return Reading(self._used, partial(self._hits, num_tokens, ids, unchecked, mixed))

    def _hits(
        self,
        count: int,
        ids: list[object] | Tensor | None,
        unchecked: dict[int, str],
        mixed: set[int],
        columns: Tensor | None,
        detail: Detail,
    ) -> Hits:
        hits = Hits()
        hits.unchecked = list(unchecked.values())
        if columns is None:
            return hits
        requests: list[object] = ids.tolist() if isinstance(ids, Tensor) else ids or []
        is_real = torch.arange(len(columns), device="cpu") < count
        is_real[[token for token, own in enumerate(requests[:count]) if own in (None, -1)]] = False
        hits.padding = int(columns[~is_real].sum())
        if not columns[is_real].any():
            return hits
        names, cells = list(self._states), detail() * is_real
        cells[[row for row in mixed if row < len(cells)]] = 0
        if misplaced := self._misplaced(cells):
            cells[misplaced], hits.unchecked = 0, [*hits.unchecked, *(names[row] for row in misplaced)]
        for row in dict.fromkeys([*self._trace.order, *range(len(cells))]):
            if row < len(cells) and (tokens := cells[row].nonzero().flatten().tolist()):
                own = dict.fromkeys(requests[token] for token in tokens) if requests else ()
                hits.append(Hit(names[row], tokens, list(own)))
        return hits

    def _misplaced(self, cells: Tensor) -> list[int]:
        """Finds the checkpoints whose rows are in another order than the tokens, as among experts.

        A NaN stays in its token's residual stream, so a model's last checkpoint flags all that its others do.
        """
        states, misplaced = list(self._states.values()), list[int]()
        for forward in self._forwards:
            rows = [
                row for row in self._trace.order if row < len(cells) and states[row].tokens_from is forward
            ]
            if rows and cells[rows[-1]].any():
                misplaced += (row for row in rows if (cells[row] > cells[rows[-1]]).any())
        return misplaced

    def _reserve_rows(self, count: int, device: torch.device) -> None:
        if len(self._states) + count > self._shape[0]:
            raise ValueError(
                f"{len(self._states) + count} checkpoints are more than max_checkpoints, {self._shape[0]}"
            )
        if not self._states:
            self._device = self._device or device
            self._flags = cleared(*self._shape, self._device)

    def _add(
        self, name: str, tokens_from: int | ForwardPass, is_narrow: bool = False, may_fold_heads: bool = True
    ) -> Checkpoint:
        row = len(self._states)
        with torch.inference_mode(False):
            checkpoint = Checkpoint(self._flags, mark_static(torch.tensor([row], device=self._device)))
            self._used = self._flags[: row + 1]
        self._states[name] = CheckpointState(
            name, row, checkpoint, self._trace, tokens_from, is_narrow, may_fold_heads
        )
        return checkpoint
