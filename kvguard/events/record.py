"""Holds what every stored or sent structure has in common."""

from contextlib import suppress
from typing import Annotated, TypeVar

from pydantic import BaseModel, ConfigDict, Field, StringConstraints, TypeAdapter, ValidationError

from kvguard.events.rate import Refused

MAX_LABEL_LENGTH = 256

Label = Annotated[str, StringConstraints(max_length=MAX_LABEL_LENGTH)]
Count = Annotated[int, Field(ge=0, lt=2**63)]
Message = TypeVar("Message")


class Record(BaseModel):
    """Unknown keys are ignored, so that a later release can add some without a new version."""

    model_config = ConfigDict(frozen=True, allow_inf_nan=False, protected_namespaces=())


class _Versioned(Record):
    version: int


def parsed(shape: TypeAdapter[Message], data: bytes, version: int) -> Message:
    """Parses a message. `shape` refuses any version past `version`, and the error then says so."""
    try:
        return shape.validate_json(data)
    except ValidationError as error:
        problem = first_problem(error)
    with suppress(ValidationError):
        if (theirs := _Versioned.model_validate_json(data).version) > version:
            detail = f"its schema is version {min(theirs, 2**63)}, and this kvguard reads {version}"
            raise Refused("newer_schema", f"{detail}: upgrade it")
    raise ValueError(problem)


def to_label(text: object) -> str:
    # JSON cannot carry a lone surrogate, which a client can put in a request id.
    return str(text).encode(errors="backslashreplace").decode()[:MAX_LABEL_LENGTH]


def first_problem(error: ValidationError) -> str:
    """Returns one line without the input, which may be huge or somebody's text."""
    problem = error.errors(include_input=False)[0]
    where = ".".join(map(str, problem["loc"]))[:MAX_LABEL_LENGTH]
    return f"{where}: {problem['msg'].removeprefix('Value error, ')}".removeprefix(": ")
