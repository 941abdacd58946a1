"""Adds checkpoints to a model's norm layers.

All that a hook needs is on its module, so that a compiled graph which is loaded from a cache finds it again.
"""

import re
from typing import Any

import torch
from torch import Tensor, nn

from kvguard.engine.checkpoints import Checkpoint
from kvguard.engine.library import OPS

# Batch, group and instance norms have their channels first, and no axis of tokens.
_NORM, _OTHERS = re.compile("Norm(?![a-z])"), re.compile("(Batch|Group|Instance)Norm")


class FlagsItself:
    """Marks a norm layer that hands `kvguard_checkpoints` to its own kernel, and so needs no hook."""


def find_norms(model: nn.Module) -> dict[str, nn.Module]:
    def is_norm(module: nn.Module) -> bool:
        names = " ".join(kind.__name__ for kind in type(module).__mro__)
        return bool(
            _NORM.search(names) and not _OTHERS.search(names) and not any(True for _ in module.children())
        )

    return {name: module for name, module in model.named_modules() if is_norm(module)}


def norm_width(norm: nn.Module) -> int:
    return weight.numel() if isinstance(weight := getattr(norm, "weight", None), Tensor) else 0


def find_device(model: nn.Module, norms: dict[str, nn.Module]) -> torch.device:
    """Returns the norm layers' own device, since an engine may keep large weights elsewhere."""
    devices = {weight.device for norm in norms.values() for weight in norm.parameters()}
    if len(devices) > 1:
        found = " and ".join(sorted(map(str, devices)))
        raise ValueError(f"the model's norm layers are on {found}: attach a TokenFlags to each device's part")
    return next(iter(devices or (weight.device for weight in model.parameters())), torch.get_default_device())


def add(norm: Any, checkpoint: Checkpoint) -> None:
    if not hasattr(norm, "kvguard_checkpoints"):
        norm.kvguard_checkpoints = ()
        if not isinstance(norm, FlagsItself):
            norm.kvguard_hook = norm.register_forward_pre_hook(check_inputs, with_kwargs=True)
    norm.kvguard_checkpoints += (checkpoint,)


def remove(attached: list[tuple[Any, Checkpoint]]) -> None:
    while attached:
        norm, checkpoint = attached.pop()
        norm.kvguard_checkpoints = tuple(own for own in norm.kvguard_checkpoints if own is not checkpoint)
        if not norm.kvguard_checkpoints and not isinstance(norm, FlagsItself):
            norm.kvguard_hook.remove()
            del norm.kvguard_checkpoints, norm.kvguard_hook


def check_inputs(norm: Any, arguments: tuple[Any, ...], keywords: dict[str, Any]) -> None:
    """Flags the inputs before the norm, which may work in place. A second tensor is a residual or a gate."""
    tensors = [
        each.detach()
        for each in (*arguments, *keywords.values())
        if isinstance(each, Tensor) and each.is_floating_point() and each.dim()
    ]
    if tensors:
        for checkpoint in norm.kvguard_checkpoints:
            OPS.flag(tensors[0], tensors[1] if len(tensors) > 1 else None, *checkpoint)
