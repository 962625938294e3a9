"""Findings as text. It is ASCII but for the user's own names, so that any terminal can print it."""

import textwrap
from collections.abc import Iterable

from optax_momentum._results.cautions import cautions
from optax_momentum._results.dataset import Trials
from optax_momentum._results.findings import Finding, standings

WIDTH = 88


def find(trials: Trials) -> dict[str, Finding]:
    best = trials.best()
    found = [*standings(trials), *([] if best is None else cautions(trials, best))]
    found += (
        [Finding("notes", " ".join(notes), {"notes": notes})]
        if (notes := trials.facts.notes)
        else []
    )
    return {finding.kind: finding for finding in found}


def render(findings: Iterable[Finding]) -> str:
    """A finding's further lines are indented, and one that calls for action is marked."""
    lines = []
    for finding in findings:
        text = f"! {finding.text} {finding.next_step}" if finding.next_step else finding.text
        for index, line in enumerate(text.splitlines()):
            lines += textwrap.wrap(
                line,
                WIDTH,
                initial_indent="  " * bool(index),
                subsequent_indent="  ",
                break_on_hyphens=False,
            )
    return "\n".join(lines)
