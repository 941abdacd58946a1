"""Reads a size as Kubernetes writes it, such as 500Mi, and as people do, such as 500 MB or 500,000."""

import re
from decimal import Decimal
from typing import Annotated

from pydantic import BeforeValidator, ByteSize

_SIZE = re.compile(
    r"(?P<number>\d{1,3}(?:[,_]\d{3})+|\d*\.?\d+(?:e\+?\d\d?)?) *(?P<unit>[kmgtpe]i?)?(?P<of>b|bit)?(?:/s)?",
    re.IGNORECASE | re.ASCII,
)


def parse_size(text: str) -> int:
    if not (match := _SIZE.fullmatch(text.strip())):
        raise ValueError(f"{text!r} is not a size, such as 500Mi, 2GB or 1048576")
    number, unit = match["number"], match["unit"] or ""
    if unit == "m" and not match["of"]:
        raise ValueError(f"{text!r} is thousandths of a byte in Kubernetes: write {number}M or {number}Mi")
    if unit and number.count(",") == 1:
        raise ValueError(f"the comma in {text!r} may be a decimal point: write a point, or leave it out")
    power = " kmgtpe".index(unit[:1].lower() or " ")
    size = Decimal(number.replace(",", "")) * (1024 if len(unit) == 2 else 1000) ** power
    return int(size / 8 if (match["of"] or "").lower() == "bit" else size)


Size = Annotated[ByteSize, BeforeValidator(lambda size: parse_size(size) if isinstance(size, str) else size)]
