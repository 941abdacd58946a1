"""Makes up prompts. Each has a code of its own, which must never show in the answer to another."""

from random import Random
from typing import NamedTuple

QUESTION = "The secret code is"
CODE_DIGITS = 7  # so that no model guesses another prompt's code

_QUALITIES = "red", "old", "small", "heavy", "green", "broken", "new", "round", "empty", "white", "long"
_THINGS = "key", "map", "box", "lamp", "coat", "book", "clock", "chair", "rope", "cup", "letter", "bag"
_PLACES = "garden", "kitchen", "tower", "field", "barn", "school", "river", "market", "church", "cellar"
# To copy a code needs little of what a model knows. Lost weights show several times as clearly after these.
OPENINGS = (
    "The longest river in South America is the Amazon, and the largest city on its banks",
    "def median(values):\n    ordered = sorted(values)\n    middle =",
    "Water boils at a lower temperature on a mountain, because",
    "Le matin, elle prend son petit déjeuner et part au travail avec",
    "When the first telegraph cable was laid across the Atlantic,",
    "Dear Sir or Madam, I am writing about the lamp that",
    "To bake bread, mix flour, water, salt and yeast, and then",
    "SELECT name, count(*) FROM orders WHERE price > 100",
)


class Prompt(NamedTuple):
    text: str
    code: str

    @property
    def asks_for_code(self) -> bool:
        return self.text.endswith(QUESTION)

    def with_code(self, code: str) -> "Prompt":
        return Prompt(self.text.replace(self.code, code), code)


def new_code(random: Random) -> str:
    return str(random.randrange(10 ** (CODE_DIGITS - 1), 10**CODE_DIGITS))


def new_prompt(random: Random, sentences: int, depth: float = 0) -> Prompt:
    """Makes one that ends by asking for its code. `depth` is the share of the sentences before the code."""
    lines = [
        f"The {random.choice(_QUALITIES)} {random.choice(_THINGS)} is in the {random.choice(_PLACES)}."
        for _ in range(sentences)
    ]
    code = new_code(random)
    lines.insert(int(depth * sentences), f"{QUESTION} {code}.")
    return Prompt(" ".join([*lines, QUESTION]), code)


def open_prompt(random: Random, opening: str) -> Prompt:
    code = new_code(random)
    return Prompt(f"Note {code}.\n\n{opening}", code)
