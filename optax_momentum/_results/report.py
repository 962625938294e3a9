"""Findings as text. It is ASCII but for the user's own names, so that any terminal can print it."""

import textwrap
from collections.abc import Iterable, Iterator

from optax_momentum._results import comparisons, failures, findings
from optax_momentum._results.cautions import cautions
from optax_momentum._results.dataset import Trials
from optax_momentum._results.findings import Finding

WIDTH = 88


def find(trials: Trials) -> dict[str, Finding]:
    return {finding.kind: finding for finding in _in_order(trials)}


def _in_order(trials: Trials) -> Iterator[Finding]:
    """What matters most comes first, since many read no further."""
    if (best := trials.best()) is None:
        yield failures.no_winner(trials)
        yield findings.statuses(trials)
    else:
        yield from failures.no_progress(trials, best)
        yield from failures.bad_data(trials, best)
        yield findings.winner(trials, best)
        yield from findings.ties(trials, best)
        yield from findings.runners_up(trials)
        yield findings.statuses(trials)
        yield from comparisons.momentum(trials)
        yield from comparisons.nesterov(trials)
        yield from findings.seeds(trials, best)
        yield from findings.no_effect(trials, best)
        yield from cautions(trials, best)
    if notes := trials.facts.notes:
        yield Finding("notes", " ".join(notes), {"notes": notes})


def render(found: Iterable[Finding]) -> str:
    """A finding's further lines are indented, and one that calls for action is marked."""
    lines = []
    for finding in found:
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
