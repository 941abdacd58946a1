"""Holds the options of the commands that send requests to a server."""

from typing import Annotated

import typer

Model = Annotated[
    str, typer.Option(help="The served model's name. Default: the first that the server lists.")
]
Timeout = Annotated[float, typer.Option(min=0.1, max=3600, help="Seconds to wait for one answer.")]
TIMEOUT = 120
