"""Each optimizer at its best, and how sure its gap to the winner is."""

from collections.abc import Iterator
from typing import Any

import numpy as np

from optax_momentum._cells.recipe import OPTIMIZER
from optax_momentum._results.comparisons import Doubt, Side, find_doubt, for_absent, is_level
from optax_momentum._results.findings import Finding, paired_gaps
from optax_momentum._results.trials import Trials
from optax_momentum._results.words import digits


def optimizers(trials: Trials, best: int) -> Iterator[Finding]:
    if len(trials.rivals) < 2:
        return
    bests = {name: trials.best(own) for name, own in trials.rivals.items()}
    place = np.argsort(trials.ranked)
    names = sorted(bests, key=lambda name: place[trials.rivals[name]].min())
    shown = digits(*(trials.score(cell) for cell in bests.values() if cell is not None))
    lines, advice = ["Each optimizer's best:"], {}
    rows: dict[str, dict[str, Any]] = {}
    for name in names:
        cell, side = bests[name], Side(f"cell of {name}", trials.rivals[name])
        rows[name] = dict.fromkeys(("hyperparams", "score", "gap", "margin", "behind"))
        rows[name]["edges"] = []
        if cell is None:
            lines.append(f"{name}: no cell completed, so there is no verdict.")
            advice[name] = for_absent(trials, side)
            continue
        rows[name] |= {"hyperparams": trials.hyperparams(cell), "score": trials.score(cell)}
        line = f"{name}: {trials.facts.metric} {trials.score(cell):.{shown}g}"
        line += f" ({values})" if (values := trials.describe(cell, OPTIMIZER)) else ""
        if cell == best:
            rows[name] |= {"gap": 0.0, "behind": False}
        else:
            verdict, data, doubt = _weigh(trials, best, side, cell)
            line, rows[name] = f"{line}, {verdict}.", rows[name] | data
            if doubt and doubt.next_step:
                advice[name] = doubt.next_step
        lines.append(line)
    yield Finding("optimizers", "\n".join(lines), rows, _joined(advice))


def _weigh(
    trials: Trials, best: int, side: Side, cell: int
) -> tuple[str, dict[str, Any], Doubt | None]:
    """The words and the data for a side whose best is `cell`, and any doubt that it has lost."""
    gap, margin = abs(trials.score(cell) - trials.score(best)), None
    text = f"behind by {gap:.2g}" if gap else "tied"
    if gap and len(trials.seeds) > 1:
        margin = float(paired_gaps(trials, best, np.array([cell]))[1][0])
        text += f" +/- {margin:.2g} (95%)"
    level = is_level(trials, best, cell)
    doubt = find_doubt(trials, Side("winner", trials.kin(best)), side) or _untried(trials, cell)
    if doubt:
        reason = doubt.reason.replace(f"the best {side.noun}", "its best")
        text += f": no verdict, since {reason}"
    elif gap and level:
        text += ": too close to call"
    elif gap and margin is None:
        text += " from this one start"
    elif margin is not None:
        text += ": a clear gap" if gap > margin else ": far behind on every seed"
    data = {
        "gap": gap,
        "margin": margin,
        "behind": None if doubt or level else True,
        "edges": [(edge.axis, edge.side) for edge in doubt.edges] if doubt else [],
    }
    return text, data, doubt


def _untried(trials: Trials, cell: int) -> Doubt | None:
    """One rate seldom suits two optimizers, and one noisy run shows nothing of the luck in it."""
    rate = trials.rate_axis
    if len(trials.cells.axes.get(rate, ())) == 1 and rate not in trials.ignored(cell):
        return Doubt(f"it had only one {rate}", f"Add values of {rate}.")
    if len(trials.seeds) == 1 and trials.facts.noisy:
        return Doubt("one seed cannot tell a gap from luck", "Sweep with seeds=3 or more.")
    return None


def _joined(advice: dict[str, str]) -> str | None:
    """Each piece of advice once, with the optimizers that it is for."""
    whom = {step: [name for name in advice if advice[name] == step] for step in advice.values()}
    steps = (f"For {', '.join(names)}: {step[0].lower()}{step[1:]}" for step, names in whom.items())
    return " ".join(steps) or None
