"""Holds what happened of late, and forgets it one period at a time."""

from typing import Generic, TypeVar

Period = TypeVar("Period")


class Periods(Generic[Period]):
    def __init__(self, kind: type[Period], seconds: float, count: int) -> None:
        self._kind, self._length, self._count = kind, seconds / count, count
        self._periods: dict[int, Period] = {}

    def at(self, time: float) -> Period:
        if (number := int(time // self._length)) not in self._periods:
            self.until(time)
            self._periods[number] = self._kind()
        return self._periods[number]

    def until(self, now: float) -> list[Period]:
        oldest = now // self._length - self._count
        self._periods = {number: own for number, own in self._periods.items() if number > oldest}
        return list(self._periods.values())
