"""`tune`: a good learning rate and momentum with no grid, from a few small sweeps."""

import math
from collections.abc import Iterable, Sequence
from typing import Any

import numpy as np

from optax_momentum._cells.families import Catalogue
from optax_momentum._cells.recipe import Factory, Recipe, Subject
from optax_momentum._checks import check_seed, whole_number
from optax_momentum._engine.devices import Devices, without_mesh
from optax_momentum._engine.plan import Plan
from optax_momentum._engine.population import Population
from optax_momentum._entry.arguments import Mode, check_mode
from optax_momentum._entry.collect import Collector, check_names
from optax_momentum._entry.watch import Watch
from optax_momentum._results.concat import concat
from optax_momentum._results.result import Result
from optax_momentum._results.tuning import Tuning
from optax_momentum._search.pattern import Search, as_cell
from optax_momentum._search.sheet import DEFAULT_POINTS, Goal, Sheet, Timeline, spaced
from optax_momentum._search.stages import Cell, back_off, explore, first_guess, probe
from optax_momentum._training.problem import Problem

_LEAST_BUDGET = 10
_PROBE_SHARE, _FINAL_SHARE = 0.1, 0.47  # Of the budget.


@without_mesh()
def tune(
    problem: Subject | Factory,
    *,
    steps: int,
    budget: int = 60,
    seed: int = 0,
    optimizer: Factory | None = None,
    metric: str = "loss",
    mode: Mode | None = None,
    devices: Any = None,
    memory: float | None = None,
    progress: bool | None = None,
) -> Tuning:
    """Finds a good `learning_rate` and `momentum` for `problem`, with no grid to guess.

    It finds a range from the curvature and short probes, searches it, and picks among the
    finalists on fresh seeds, so that a lucky run does not win. Plain SGD is always a finalist.

    Args:
        problem: What to train.
        steps: The length of a run.
        budget: The most to spend, in full-length runs. It is at least 10.
        seed: The seed of the search, from which the fresh ones are drawn.
        optimizer: A function of `learning_rate` and `momentum` that returns a transformation.
        metric: As for `sweep`, and so are `mode`, `devices`, `memory` and `progress`.
    """
    steps, seed = whole_number("steps", steps, 1), check_seed("seed", seed)
    budget, goal = (
        whole_number("budget", budget, _LEAST_BUDGET),
        Goal(metric, check_mode(metric, mode)),
    )
    recipe, watch = Recipe(problem, optimizer, steps), Watch(None, progress)
    fresh = (
        (seed + 1 + np.random.default_rng(seed).choice(2**31, budget, replace=False)) % 2**32
    ).tolist()
    catalogue = Catalogue(recipe, [seed])
    variant = catalogue.place(recipe.read({"learning_rate": 0.1, "momentum": 0.9}))[0].variant
    check_names(variant, ["learning_rate", "momentum"], metric, False, False)
    source, found = variant.staged.source, []
    guess = first_guess(source, seed) if isinstance(source, Problem) else 0.1

    with Population(Devices(devices), Plan(), memory, metric, DEFAULT_POINTS) as population:
        collectors: dict[Sheet, Collector] = {}
        results: dict[Sheet, Result] = {}

        def run(cells: Iterable[Cell], steps: int, seeds: Sequence[int], scored: int = 0) -> Sheet:
            grid = recipe.read(list(cells))
            timeline = Timeline(spaced(0, steps, DEFAULT_POINTS), scored, last=steps)
            sheet = Sheet(population, grid, catalogue.place(grid), list(seeds), timeline, goal)
            collectors[sheet] = Collector(sheet, recipe, seeded=True)
            sheet.prepare()
            population.advance(sheet.order, sheet.keep_best)
            results[sheet] = collectors[sheet].result(population.held)
            return sheet

        def work() -> None:
            probes, rate = probe(run, guess, steps, seed, _PROBE_SHARE * budget * steps)
            lucky, table = variant.depends_on_seed, population.table
            # Finalists differ by less than their luck does, so seeds do more good than places.
            places = max(2, round(math.sqrt(_FINAL_SHARE * budget / 1.75))) if lucky else 2
            seeds = int(_FINAL_SHARE * budget / places) if lucky else 1
            short = max(min(steps // 5, 10), steps // 30) if lucky else 0
            left = budget * steps - table.spent
            search = Search(rate, steps, (left - places * seeds * (short + steps)) // steps, lucky)
            trials = explore(
                run, search, variant.noisy and not variant.scoring.rereads, steps, seed
            )
            cells, checks = list(map(as_cell, search.finalists(places))), []
            if short:  # Finding lower rates for the finalists may cost the final two of its seeds.
                allowance = budget * steps - table.spent - places * max(2, seeds - 2) * steps
                checks, cells = back_off(run, cells, short, fresh[:seeds], allowance)
            left = budget * steps - table.spent
            finalists, _ = back_off(
                run, cells, steps, fresh[: min(seeds, left // (len(cells) * steps))], left
            )
            found.extend(
                concat([results[s] for s in x]) if x else None
                for x in (probes, trials, checks, finalists)
            )

        tuned: Tuning = watch.run(
            population,
            work,
            lambda _: found and Tuning(*found, budget * steps),
            total=budget * steps,
        )
        return tuned
