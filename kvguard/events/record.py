"""What every stored or sent structure has in common."""

from typing import Annotated

from pydantic import BaseModel, ConfigDict, Field, StringConstraints, ValidationError

MAX_LABEL_LENGTH = 256

Label = Annotated[str, StringConstraints(max_length=MAX_LABEL_LENGTH)]
Count = Annotated[int, Field(ge=0, lt=2**63)]


class Record(BaseModel):
    """Unknown keys are ignored, so that a later release can add some without a new version."""

    model_config = ConfigDict(frozen=True, allow_inf_nan=False, protected_namespaces=())


def first_problem(error: ValidationError) -> str:
    """One line, and without the input, which may be huge or somebody's text."""
    problem = error.errors(include_input=False)[0]
    where = ".".join(map(str, problem["loc"]))[:MAX_LABEL_LENGTH]
    return f"{where}: {problem['msg'].removeprefix('Value error, ')}".removeprefix(": ")
