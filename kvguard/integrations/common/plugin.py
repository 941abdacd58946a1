"""Has what an engine's plugin needs first. Unguarded servers import this too, so it imports little."""

import logging
import os
from collections.abc import Iterator
from contextlib import contextmanager

from pydantic import TypeAdapter

from kvguard.variables import warn_of_misspelt_variables


class UnguardedError(RuntimeError):
    """Stops a server that must not start unguarded. It is the one error of ours that reaches an engine."""


def is_switched_on(name: str) -> bool:
    value = os.environ.get(name, "")
    try:
        return TypeAdapter(bool).validate_python(value.strip() or False)
    except ValueError:
        raise ValueError(f"{name} is {value!r}: use true or false") from None


def is_attached() -> bool:
    warn_of_misspelt_variables()
    return is_switched_on("KVGUARD_ATTACH")


@contextmanager
def exit_on_refusal() -> Iterator[None]:
    """Ends the process with one line. SGLang would only log a plugin's exception, and start without it."""
    try:
        yield
    except (ValueError, UnguardedError) as error:
        raise SystemExit(f"kvguard: {error}") from None
    except Exception as error:  # a broken installation, which cannot reach a collector either
        if is_switched_on("KVGUARD_REQUIRED"):
            raise SystemExit(
                f"kvguard: KVGUARD_REQUIRED is set, and kvguard cannot start: {error!r}"
            ) from error
        logging.getLogger("kvguard").exception("kvguard: this server is not guarded: kvguard cannot start")
