import json
from collections.abc import Collection
from pathlib import Path
from typing import Annotated

import typer

from kvguard.cli.terminal import console, plain


def diff(
    a: Annotated[Path, typer.Argument(help="Evidence from the sender.")],
    b: Annotated[Path, typer.Argument(help="Evidence of the same request from the receiver.")],
    as_json: Annotated[bool, typer.Option("--json", help="Print the differences as JSON.")] = False,
) -> None:
    """Say how B's blocks differ from A's. Exits with 0 if alike, 1 if not, 2 if it cannot compare."""
    from kvguard.cli.dump import evidence_in
    from kvguard.evidence.difference import difference

    sides = []
    for file in (a, b):
        if (evidence := evidence_in(file)) is None:
            raise ValueError(f"{str(file)!r} is not evidence: an agent's save_evidence writes that")
        sides.append(evidence)
    found = difference(*sides)
    if not found.rows and not found.unlike:
        raise ValueError("the two files have no token of any layer and head in common")
    if as_json:
        changes = [
            {name: sorted(v) if isinstance(v, set | dict) else v for name, v in vars(each).items()}
            for each in found.changes
        ]
        print(json.dumps({"rows": found.rows, "unlike": found.unlike, "changes": changes}))
    else:
        out = console()
        for sentence in found.unlike[:3]:
            out.print(plain(sentence, "yellow"))
        out.print(
            f"{sum(each.rows for each in found.changes):,} of the {found.rows:,} rows that both have differ"
        )
        for each in found.changes[:12]:
            bits = f", {each.bits} bit{'s' * (each.bits > 1)} in all" * (each.how == "bits flipped")
            out.print(plain(f"{each.how}: {each.rows:,} row{'s' * (each.rows > 1)}{bits}", "bold red"))
            where = f"tokens {_span(each.tokens)}, heads {_span(each.heads)}"
            out.print(plain(f"  {where}, parts {_some(each.parts)}, layers {_some(each.layers)}"))
        if len(found.changes) > 12:
            out.print(f"and {len(found.changes) - 12} rarer ways, which --json lists")
    raise typer.Exit(1 if found.changes or found.unlike else 0)


def _span(numbers: Collection[int]) -> str:
    return str(min(numbers)) + f" to {max(numbers)}" * (len(numbers) > 1)


def _some(names: Collection[str]) -> str:
    return " ".join(list(names)[:3]) + f" and {len(names) - 3} more" * (len(names) > 3)
