"""Says who an agent is."""

import socket
import warnings
from typing import Any

from pydantic import Field

from kvguard.events.record import Count, Label, Record
from kvguard.variables import did_you_mean


class Identity(Record):
    """These label an agent's metrics, and are named as in vLLM and Dynamo. They are never compared."""

    model_name: Label = ""
    role: Label = ""
    worker: Label = Field(default_factory=socket.gethostname)
    tp_rank: Count = 0
    pp_rank: Count = 0
    dp_rank: Count = 0

    def __new__(cls, **fields: Any) -> Any:
        """Only a caller's own arguments come here. Those of a message may be a later release's."""
        for name in fields.keys() - cls.model_fields.keys():
            warnings.warn(f"{name!r} is ignored: {did_you_mean(name, cls.model_fields)}", stacklevel=2)
        return super().__new__(cls)
