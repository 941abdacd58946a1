"""Parses the filters of the page and of /incidents."""

import re
import time
from datetime import datetime, timezone
from typing import Annotated
from urllib.parse import parse_qsl, urlencode

from pydantic import AfterValidator, BeforeValidator, ConfigDict, Field, StringConstraints, ValidationError

from kvguard.events.record import Label, Record, first_problem, to_label
from kvguard.variables import did_you_mean

_AGO = re.compile(r"(\d{1,6}) *(s|sec|second|m|min|minute|h|hr|hour|d|day|w|week)s?( ago)?", re.ASCII)
_SECONDS = {"s": 1, "m": 60, "h": 3600, "d": 86_400, "w": 604_800}
_IDS = r"(kvg-[0-9a-f]{12})", r"""["']id["']: *["']([^"']+)""", r"\s\W?((?:chat)?cmpl-[\w.:-]*\w)"


def unix_time(text: str) -> float:
    """Takes a time ago, such as 15m, or a date and time. That is in UTC unless it says otherwise."""
    if ago := _AGO.fullmatch(text.lower()):
        return time.time() - int(ago[1]) * _SECONDS[ago[2][0]]
    try:
        moment = datetime.fromisoformat(text.upper().removesuffix("UTC").removesuffix("Z").strip())
    except ValueError:
        raise ValueError("give a time ago, such as 15m, 2h or 1d, or one such as 2026-03-01 14:30") from None
    return moment.replace(tzinfo=moment.tzinfo or timezone.utc).timestamp()


def _checked_time(text: str) -> str:
    if text:
        unix_time(text)
    return text


def _pasted_id(text: str) -> str:
    """Takes the id out of a whole error, response or line of a log."""
    found = (re.search(pattern, text.strip()[:4096]) for pattern in _IDS)
    return next((match[1] for match in found if match), text)


_Word = Annotated[Label, StringConstraints(to_lower=True)]
_Time = Annotated[Label, AfterValidator(_checked_time)]
_Pasted = Annotated[Label, BeforeValidator(_pasted_id)]


class Query(Record):
    model_config = ConfigDict(extra="forbid", str_strip_whitespace=True)

    search: _Pasted = ""  # part of an id, or of a worker's name
    request_id: _Pasted = ""
    worker: Label = ""  # at either end. If no worker has this name, it is part of one.
    blamed: Label = ""
    sender: Label = ""
    found_by: Label = ""
    model: Label = ""
    node: Label = ""
    version: Label = ""
    store: Label = ""
    kind: _Word = ""
    blame: _Word = ""
    first_blame: _Word = ""  # as the metrics have it
    outcome: _Word = ""
    since: _Time = ""
    until: _Time = ""
    each: bool = False  # the page lists like incidents one by one
    limit: Annotated[int, Field(ge=1, le=1000)] | None = None
    before: Annotated[str, Field(pattern=r"^([0-9]{1,12}\.[0-9]{1,20}_[0-9]{1,18})?$")] = ""

    @classmethod
    def parse(cls, text: str) -> "Query":
        query, mistakes = cls.without_mistakes(text)
        if mistakes:
            raise ValueError(f"{mistakes[0]} (the filters are {', '.join(cls.model_fields)})")
        return query

    @classmethod
    def without_mistakes(cls, text: str) -> tuple["Query", list[str]]:
        """Leaves out the filters that are wrong, and says what is wrong with each."""
        fields, mistakes = dict[str, str](), []
        for name, value in parse_qsl(text)[:64]:
            if name not in cls.model_fields:
                mistakes.append(f"{to_label(name)!r} is no filter: {did_you_mean(name, cls.model_fields)}")
            elif fields.get(name, value) != value:
                mistakes.append(f"{name} is given twice")
            else:
                try:
                    cls.model_validate({name: value})
                    fields[name] = value
                except ValidationError as error:
                    mistakes.append(first_problem(error))
        return cls.model_validate(fields), mistakes

    @property
    def filters(self) -> dict[str, str]:
        return {name: value for name, value in self if value and name not in ("each", "limit", "before")}

    def link(self, **changes: object) -> str:
        """A change of a filter goes back to the newest incidents."""
        fields = {**dict(self), "before": "", **changes}
        return "?" + urlencode({name: value for name, value in fields.items() if value})
