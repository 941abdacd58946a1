"""SGLang calls `register` in each of its processes, guarded or not."""

from importlib import import_module

from kvguard.integrations.common.plugin import exit_on_refusal, is_attached


def register() -> None:
    with exit_on_refusal():
        if is_attached():
            import_module(f"{__package__}.attach").hook_scheduler()
