"""Holds the settings that an operator can change while a server runs, and watches the file that has them."""

import configparser
import logging
import threading
import weakref
from collections.abc import Callable
from functools import cache
from pathlib import Path
from time import sleep, time
from typing import Annotated

from pydantic import Field, ValidationError

from kvguard import server_status
from kvguard.agents.reporter import Reporter, log
from kvguard.agents.verdict import Policy
from kvguard.check_types import Reason
from kvguard.drill_salts import MIN_SECRET_LENGTH
from kvguard.events import metrics
from kvguard.events.record import Record, first_problem
from kvguard.variables import NAMES, did_you_mean

POLL_SECONDS = 1.0
MAX_FILE_BYTES = 1 << 16
IN_THE_FILE = ", also in the control file"

Share = Annotated[float, Field(ge=0, le=1)]
_named_policy = cache(Policy.named)


class Controls(Record):
    enabled: bool = True
    policy: str = "recompute"
    on_unverified: str = "continue"
    share: Share = 1
    drill_secret: Annotated[str, Field(min_length=MIN_SECRET_LENGTH, repr=False)] = ""
    # Unix time. `kvguard bench` sets it, so the checks come back even if it is killed.
    paused_until: float = 0

    @property
    def actions(self) -> Policy:
        return _named_policy(self.policy, self.on_unverified)

    @property
    def enforces(self) -> bool:
        return self.enabled and self.actions.on_corrupt != "continue"

    @property
    def may_reject(self) -> bool:
        """Says whether any request can be stopped, as corrupt or as unverified."""
        return self.enabled and self.actions != ("continue", "continue")

    def in_force(self) -> "Controls":
        return self.model_copy(update={"enabled": False}) if time() < self.paused_until else self

    def gaps(self, where: str = "") -> list[str]:
        """Says how these let garbage through. `where` follows the name of the variable to unset."""
        found = {
            f"{self}: unset KVGUARD_ENABLED{where}": not self.enabled,
            f"{self} stops no garbage: unset KVGUARD_POLICY{where}": self.enabled and not self.enforces,
            f"{self}, and the others are not checked: unset KVGUARD_SHARE{where}": self.share < 1,
        }
        return [gap for gap, is_open in found.items() if is_open]

    def skips(self, draw: float) -> Reason | None:
        """Says why a request is not checked. Each request draws one number from 0 up to 1."""
        if not self.enabled:
            return Reason.TURNED_OFF
        return None if draw < self.share else Reason.NOT_SAMPLED

    def __str__(self) -> str:
        if not self.enabled:
            return "all checks are turned off"
        strict = self.actions.on_unverified
        return (
            f"policy {self.policy.lower()}"
            + (f", and {strict} when unverified" if strict != "continue" else "")
            + (f", for {self.share:.2%} of requests" if self.share < 1 else "")
        )


def parse_controls(text: str, defaults: Controls) -> Controls:
    """Reads lines of `name: value` or `name=value`. What they leave out keeps its default."""
    parser = configparser.ConfigParser(interpolation=None, inline_comment_prefixes="#")
    parser.optionxform = lambda name: name.lower().removeprefix("kvguard_")  # type: ignore[method-assign,assignment]
    lines = [line.strip().removeprefix("---") for line in text.splitlines()]  # YAML's start of a document
    try:
        parser.read_file(["[controls]", *lines])
    except configparser.DuplicateOptionError as error:
        raise ValueError(f"{error.option!r} is given twice") from None
    except configparser.ParsingError as error:
        raise ValueError(f"line {error.errors[0][0] - 1} is not of the form `name: value`") from None
    except configparser.DuplicateSectionError:
        parser.add_section("another")
    if len(parser.sections()) > 1 or parser.defaults():
        raise ValueError("it has a heading in brackets, and must have only lines of the form `name: value`")
    given = {name: value.strip("\"'").lower() for name, value in parser["controls"].items()}
    names = list(Controls.model_fields)
    if unknown := next((name for name in given if name not in names), None):
        may_be_secret = len(unknown) >= MIN_SECRET_LENGTH - 2 and f"KVGUARD_{unknown.upper()}" not in NAMES
        shown = "a long name" if may_be_secret else repr(unknown)
        raise ValueError(f"{shown} cannot be set here: {did_you_mean(unknown, names)}")
    try:
        values = {name: value for name, value in given.items() if value}
        controls = Controls.model_validate(defaults.model_dump(exclude_defaults=True) | values)
    except ValidationError as error:
        raise ValueError(first_problem(error)) from None
    _ = controls.actions  # raises for an unknown policy
    return controls


def read_controls(path: str, defaults: Controls) -> Controls:
    with Path(path).open(encoding="utf-8-sig") as file:
        if len(text := file.read(MAX_FILE_BYTES + 1)) > MAX_FILE_BYTES:
            raise ValueError(f"it is longer than {MAX_FILE_BYTES} characters")
    return parse_controls(text, defaults)


class ControlFile:
    """Runs in an engine's scheduler, which passes `current` on so that all ranks change in the same step.

    Until there is a file, the settings of the start-up hold. One that is refused or gone changes nothing.
    """

    def __init__(
        self,
        path: str,
        at_start: Controls,
        reporter: Reporter,
        refuse: Callable[[Controls], None] = lambda controls: None,
    ) -> None:
        self._path, self._at_start, self._refuse, self._reporter = path, at_start, refuse, reporter
        self.current, self._problem = at_start, ""
        self._given = at_start
        self._was_there = False
        self._told: tuple[Controls, str] | None = None
        self.read()
        if path:
            own = weakref.ref(self)
            threading.Thread(target=_watch, args=(own,), name="kvguard-controls", daemon=True).start()

    def read(self) -> None:
        try:
            self._given, problem = self._parsed(), ""
        except (OSError, ValueError) as error:
            problem = str(error)
        controls = self._given.in_force()
        if problem and problem != self._problem:
            line = "kvguard: the control file %r cannot be used, and nothing changes: %s"
            log.log(logging.ERROR, line, self._path, problem)
        if controls != self.current:
            self.current = controls
            log.info("kvguard: from the control file: %s", controls)
        self._problem = problem
        if self._told != (controls, problem):
            self._told = controls, problem
            server_status.update(
                controls=str(controls),
                enabled=controls.enabled,
                control_gaps=controls.gaps(IN_THE_FILE if self._path else ""),
                control_file=self._path and str(Path(self._path).absolute()),
                control_problem=problem,
            )
        self._reporter.set(metrics.ENABLED, (), controls.enabled)
        self._reporter.set(metrics.SHARE, (), controls.share)
        self._reporter.set(metrics.BAD_CONTROL_FILE, (), bool(problem))
        for name in ("observe", "recompute", "fail"):
            self._reporter.set(metrics.POLICY, (name,), name == controls.policy.lower())

    def _parsed(self) -> Controls:
        self._was_there |= bool(self._path) and Path(self._path).exists()
        if not self._was_there:
            return self._at_start
        self._refuse(controls := read_controls(self._path, self._at_start))
        return controls


def _watch(control_file: "weakref.ref[ControlFile]") -> None:
    while True:
        sleep(POLL_SECONDS)
        if (own := control_file()) is None:
            return
        own.read()
        del own
