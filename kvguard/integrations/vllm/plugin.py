"""vLLM calls `register` in each of its processes, guarded or not."""

import os
from contextlib import suppress

from pydantic import TypeAdapter

from kvguard.integrations.vllm import patches


def register() -> None:
    try:
        attach = TypeAdapter(bool).validate_python(os.environ.get("KVGUARD_ATTACH", "").strip() or False)
    except ValueError:
        raise ValueError("KVGUARD_ATTACH must be true or false") from None
    if attach:
        patches.attach_connector()
    # On a vLLM that has no such method, the connector says so if a setting needs it.
    with suppress(ImportError, AttributeError):
        patches.hook_workers()
