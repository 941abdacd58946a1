"""Says where kvguard keeps what must outlast a process, if no setting names a place."""

import os
from pathlib import Path


def state_folder(name: str) -> Path:
    return Path(os.environ.get("XDG_STATE_HOME") or os.path.expanduser("~/.local/state"), "kvguard", name)
