"""Findings as text. It is ASCII but for the user's own names, so that any terminal can print it."""

import textwrap
from collections.abc import Iterable, Iterator, Mapping

from optax_momentum._results import cautions, comparisons, failures, findings, profiles, rivals
from optax_momentum._results.findings import Finding
from optax_momentum._results.trials import Trials

WIDTH, HEIGHT = 88, 24
# What a report that is too long for a screen names and does not print, from the first to go.
_SPARE = (
    *("runners_up", "overshoot", "still_improving", "nesterov", "near_divergence"),
    *("ties", "seeds", "momentum", "axes"),
)


def find(trials: Trials) -> dict[str, Finding]:
    return {finding.kind: finding for finding in _in_order(trials)}


def _in_order(trials: Trials) -> Iterator[Finding]:
    """What matters most comes first, since many read no further."""
    best = trials.best()
    if trials.partial:  # Runs that are pending could overturn any other finding.
        yield findings.partial(trials)
        if best is not None:
            yield findings.winner(trials, best)
        yield findings.statuses(trials)
    elif best is None:
        yield failures.no_winner(trials)
        yield findings.statuses(trials)
    else:
        yield from failures.no_progress(trials, best)
        yield from failures.bad_data(trials, best)
        yield findings.winner(trials, best)
        yield from findings.ties(trials, best)
        yield from findings.runners_up(trials)
        yield from profiles.axes(trials, WIDTH - 2)
        yield findings.statuses(trials)
        yield from rivals.optimizers(trials, best)
        yield from comparisons.momentum(trials)
        yield from comparisons.nesterov(trials)
        yield from findings.seeds(trials, best)
        yield from findings.no_effect(trials)
        yield from cautions.cautions(trials, best)
    if best is not None or trials.partial:
        yield from cautions.setup(trials)
    if notes := trials.facts.notes:
        yield Finding("notes", " ".join(notes), {"notes": notes})


def on_one_screen(found: Mapping[str, Finding]) -> str:
    text, spared = render(found.values()), []
    for kind in filter(found.__contains__, _SPARE):
        if len(text.splitlines()) <= HEIGHT:
            break
        spared.append(kind)
        mark = "! " * any(found[kind].next_step for kind in spared)
        rest = Finding("rest", f"{mark}More in result.findings: {', '.join(spared)}.", {})
        text = render(
            [*(finding for finding in found.values() if finding.kind not in spared), rest]
        )
    return text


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
                subsequent_indent="    " if index else "  ",
                break_on_hyphens=False,
            )
    return "\n".join(lines)
