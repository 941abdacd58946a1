from pathlib import Path
from typing import Annotated

import typer


def keys(folder: Annotated[Path, typer.Argument(help="Where collector.key and agent.key go.")]) -> None:
    """Make the keys that secure the sockets between agents, sidecars and collectors."""
    from kvguard.events.keys import write_keys

    collector, agent = write_keys(folder)
    print(f"For collectors: KVGUARD_KEY_FILE={collector}\nFor workers and sidecars: KVGUARD_KEY_FILE={agent}")
