"""Parses the filters of the page and of /incidents."""

import re
import time
from datetime import datetime, timezone
from typing import Annotated
from urllib.parse import parse_qsl, urlencode

from pydantic import ConfigDict, Field, StringConstraints, ValidationError, field_validator

from kvguard.events.record import Label, Record, first_problem

_Word = Annotated[Label, StringConstraints(to_lower=True)]
_SECONDS = {"s": 1, "m": 60, "h": 3600, "d": 86_400}


class Query(Record):
    model_config = ConfigDict(extra="forbid", str_strip_whitespace=True)

    model: Label = ""
    worker: Label = ""  # at either end
    sender: Label = ""
    found_by: Label = ""
    blame: _Word = ""
    kind: _Word = ""
    request_id: Label = ""
    since: Label = ""
    until: Label = ""
    each: bool = False  # the page lists like incidents one by one
    limit: Annotated[int, Field(ge=1, le=1000)] | None = None
    before: Annotated[str, Field(pattern=r"^([0-9]{1,12}\.[0-9]{1,20}_[0-9]{1,18})?$")] = ""

    @field_validator("since", "until")
    @classmethod
    def _is_time(cls, text: str) -> str:
        if text:
            unix_time(text)
        return text

    @classmethod
    def parse(cls, text: str) -> "Query":
        pairs = parse_qsl(text, max_num_fields=64)
        if len(dict(pairs)) < len(pairs):
            raise ValueError("a filter is given twice")
        try:
            return cls.model_validate(dict(pairs))
        except ValidationError as error:
            filters = ", ".join(cls.model_fields)
            raise ValueError(f"{first_problem(error)} (the filters are {filters})") from None

    def link(self, **changes: object) -> str:
        """A change of a filter goes back to the newest incidents."""
        fields = {**dict(self), "before": "", **changes}
        return "?" + urlencode({name: value for name, value in fields.items() if value})

    def has_worker(self, model: str, worker: str) -> bool:
        return self.model in ("", model) and self.worker in ("", worker)


def unix_time(text: str) -> float:
    """Takes a time ago, such as 15m, or a date and time. That is in UTC unless it says otherwise."""
    if ago := re.fullmatch(r"(\d{1,6}) *([smhd])", text.lower(), re.ASCII):
        return time.time() - int(ago[1]) * _SECONDS[ago[2]]
    try:
        moment = datetime.fromisoformat(text.upper().removesuffix("UTC").removesuffix("Z").strip())
    except ValueError:
        raise ValueError("give a time ago, such as 15m, 2h or 1d, or one such as 2026-03-01 14:30") from None
    return moment.replace(tzinfo=moment.tzinfo or timezone.utc).timestamp()
