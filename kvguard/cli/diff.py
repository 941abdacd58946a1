import json
from collections.abc import Collection
from pathlib import Path
from typing import Annotated

import typer

from kvguard.cli.terminal import console, plain, plural


def diff(
    a: Annotated[Path, typer.Argument(help="Evidence from the sender.")],
    b: Annotated[Path, typer.Argument(help="Evidence of the same request from the receiver.")],
    as_json: Annotated[bool, typer.Option("--json", help="Print the differences as JSON.")] = False,
) -> None:
    """Say how B's blocks differ from A's. Exits with 0 if alike, 1 if not, 2 if it cannot compare."""
    from kvguard.cli.dump import open_evidence
    from kvguard.evidence.diff import diff_evidence

    sides = []
    for file in (a, b):
        if (evidence := open_evidence(file)) is None:
            raise ValueError(f"{str(file)!r} is not evidence: an agent's save_evidence writes that")
        sides.append(evidence)
    found = diff_evidence(*sides)
    if not found.rows and not found.format_mismatches:
        raise ValueError("the two files have no token of any layer and head in common")
    if as_json:
        changes = [
            {name: sorted(v) if isinstance(v, set | dict) else v for name, v in vars(each).items()}
            for each in found.changes
        ]
        print(json.dumps({"rows": found.rows, "unlike": found.format_mismatches, "changes": changes}))
    else:
        out = console()
        for sentence in found.format_mismatches[:3]:
            out.print(plain(sentence, "yellow"))
        changed = sum(each.rows for each in found.changes)
        out.print(f"{changed:,} of the {found.rows:,} rows that both have differ")
        for each in found.changes[:12]:
            bits = f", {each.bits} {plural('bit', each.bits)} in all" if each.how == "bits flipped" else ""
            out.print(plain(f"{each.how}: {each.rows:,} {plural('row', each.rows)}{bits}", "bold red"))
            where = f"tokens {_format_range(each.tokens)}, heads {_format_range(each.heads)}"
            what = f"parts {_format_names(each.parts)}, layers {_format_names(each.layers)}"
            out.print(plain(f"  {where}, {what}"))
        if len(found.changes) > 12:
            out.print(f"and {len(found.changes) - 12} rarer ways, which --json lists")
    raise typer.Exit(1 if found.changes or found.format_mismatches else 0)


def _format_range(numbers: Collection[int]) -> str:
    return f"{min(numbers)} to {max(numbers)}" if len(numbers) > 1 else str(min(numbers))


def _format_names(names: Collection[str]) -> str:
    return " ".join(list(names)[:3]) + (f" and {len(names) - 3} more" if len(names) > 3 else "")
