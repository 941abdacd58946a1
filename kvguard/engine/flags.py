"""Which token first went bad, and at which point of the forward pass."""

import weakref
from collections.abc import Iterable, Sequence
from functools import partial
from operator import index as whole
from typing import NamedTuple

import torch
from torch import Tensor, nn

from kvguard.engine import hooks
from kvguard.engine.arguments import positive
from kvguard.engine.checkpoints import Checkpoint, Model, Site, Trail, forget
from kvguard.engine.library import OPS
from kvguard.engine.reading import Detail, Reading, cleared, pinned_down


class Hit(NamedTuple):
    checkpoint: str
    tokens: list[int]
    requests: list[object]  # empty unless the caller said whose each token is


class Hits(list[Hit]):
    """On real tokens, in forward order."""

    padding = 0  # how many padding tokens were flagged, which is no alarm
    unchecked: Sequence[str] = ()  # checkpoints that have never run, or whose tokens cannot be told


class TokenFlags:
    def __init__(
        self, max_tokens: int = 8192, *, max_checkpoints: int = 1024, device: torch.device | str | None = None
    ) -> None:
        self._shape = positive("max_checkpoints", max_checkpoints), positive("max_tokens", max_tokens)
        self._device = None if device is None else torch.device(device)
        self._sites: dict[str, Site] = {}
        self._trail, self._used = Trail(), torch.zeros(1, 1, dtype=torch.uint8, device="cpu")
        self._models: list[Model] = []
        self._attached: list[tuple[nn.Module, Checkpoint]] = []
        weakref.finalize(self, hooks.remove, self._attached)
        weakref.finalize(self, forget, self._sites)

    def attach(self, model: nn.Module) -> list[str]:
        """Checks what goes into each norm layer. Returns their names. It must come before any compiling."""
        if not isinstance(model, nn.Module):
            raise ValueError(f"attach takes a torch.nn.Module, not a {type(model).__name__}")
        if not (norms := hooks.norms_of(model)):
            raise ValueError(f"{type(model).__name__} has no norm layer: call check() on its tensors instead")
        if taken := norms.keys() & self._sites.keys():
            raise ValueError(f"there is a checkpoint {min(taken)!r} already: use a new TokenFlags")
        self._make_room(len(norms), hooks.device_of(model, norms))
        forward, widths = Model(), {name: hooks.width_of(norm) for name, norm in norms.items()}
        self._models.append(forward)
        widest = max(widths.values())
        for name, norm in norms.items():
            checkpoint = self._add(name, forward, 0 < widths[name] < widest)
            hooks.add(norm, checkpoint)
            self._attached.append((norm, checkpoint))
        return list(norms)

    def detach(self) -> None:
        for site in self._sites.values():
            if isinstance(site.tokens_from, Model):
                site.lose()
        hooks.remove(self._attached)

    def checkpoint(self, name: str, token_axes: int | None = None) -> Checkpoint:
        """For the ops that flag as they work. A tensor's tokens are its first `token_axes` axes."""
        if name in self._sites:
            if token_axes not in (None, self._sites[name].tokens_from):
                raise ValueError(f"the checkpoint {name!r} was made with other token_axes than {token_axes}")
            return self._sites[name].checkpoint
        if torch.compiler.is_compiling():
            raise ValueError(f"make the checkpoint {name!r} before compiling: call checkpoint({name!r})")
        self._make_room(1, self._device or torch.get_default_device())
        return self._add(name, positive("token_axes", 1 if token_axes is None else token_axes))

    def check(self, name: str, tensor: Tensor, token_axes: int | None = None) -> None:
        if name not in self._sites and not self._device:
            self._device = tensor.device
        OPS.flag(tensor.detach(), None, *self.checkpoint(name, token_axes))

    def clear(self) -> None:
        self._used.zero_()
        for model in self._models:
            model.tokens = None

    @property
    def tokens_seen(self) -> int | None:
        """By the first model's first checkpoint since `clear`, unless that was in a replayed graph."""
        return self._models[0].tokens if self._models else None

    def collect(self, num_tokens: int, request_of_token: Iterable[object] | Tensor | None = None) -> Hits:
        """Tokens from `num_tokens` on are padding, as are those whose request is None or -1."""
        return self.collect_async(num_tokens, request_of_token).result()

    def collect_async(
        self, num_tokens: int, request_of_token: Iterable[object] | Tensor | None = None
    ) -> Reading[Hits]:
        if not self._sites:
            raise ValueError("there is no checkpoint: call attach(model) or check(name, tensor) first")
        if not 0 <= whole(num_tokens) <= self._shape[1]:
            raise ValueError(
                f"num_tokens is {num_tokens}, but must be from 0 to max_tokens, {self._shape[1]}"
            )
        owners = None
        if request_of_token is not None:
            is_tensor = isinstance(request_of_token, Tensor)
            owners = torch.as_tensor(request_of_token).flatten().clone() if is_tensor else [*request_of_token]
            if len(owners) < num_tokens:
                raise ValueError(f"request_of_token has {len(owners)} entries for {num_tokens} tokens")
        unchecked = list(self._trail.unchecked.values())
        return Reading(self._used, partial(self._hits, num_tokens, owners, unchecked))

    def _hits(
        self,
        count: int,
        owners: list[object] | Tensor | None,
        unchecked: list[str],
        columns: Tensor | None,
        detail: Detail,
    ) -> Hits:
        hits = Hits()
        hits.unchecked = unchecked
        if columns is None:
            return hits
        requests: list[object] = owners.tolist() if isinstance(owners, Tensor) else owners or []
        is_real = torch.arange(len(columns), device="cpu") < count
        is_real[[token for token, own in enumerate(requests[:count]) if own in (None, -1)]] = False
        hits.padding = int(columns[~is_real].sum())
        if not columns[is_real].any():
            return hits
        names, cells = list(self._sites), detail() * is_real
        for row in dict.fromkeys([*self._trail.order, *range(len(cells))]):
            if row < len(cells) and (tokens := cells[row].nonzero().flatten().tolist()):
                own = dict.fromkeys(requests[token] for token in tokens) if requests else ()
                hits.append(Hit(names[row], tokens, list(own)))
        return hits

    def _make_room(self, count: int, device: torch.device) -> None:
        if len(self._sites) + count > self._shape[0]:
            raise ValueError(
                f"{len(self._sites) + count} checkpoints are more than max_checkpoints, {self._shape[0]}"
            )
        if not self._sites:
            self._device = self._device or device
            self._flags = cleared(*self._shape, self._device)

    def _add(self, name: str, tokens_from: int | Model, is_narrow: bool = False) -> Checkpoint:
        row = len(self._sites)
        with torch.inference_mode(False):
            checkpoint = Checkpoint(self._flags, pinned_down(torch.tensor([row], device=self._device)))
            self._used = self._flags[: row + 1]
        self._sites[name] = Site(name, row, checkpoint, self._trail, tokens_from, is_narrow)
        return checkpoint
