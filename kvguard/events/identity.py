"""Says who an agent is."""

import socket

from pydantic import Field

from kvguard.events.record import Count, Label, Record


class Identity(Record):
    """These label an agent's metrics, and are named as in vLLM and Dynamo. They are never compared."""

    model_name: Label = ""
    role: Label = ""
    worker: Label = Field(default_factory=socket.gethostname)
    tp_rank: Count = 0
    pp_rank: Count = 0
    dp_rank: Count = 0
