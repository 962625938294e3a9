"""`om.tune` against Optuna's TPE, and a pruned sweep against a full one."""

import dataclasses
import time
from collections.abc import Iterator
from typing import Any

import by_hand
import jax
import numpy as np
import optax
from harness import fresh, table, with_validation
from workloads import WORKLOADS, layers

import optax_momentum as om

BUDGET = 60
TUNING_SEEDS = range(25)  # With fewer, the luck of the judging seeds can decide fashion_mlp.
Cell = dict[str, float]


def ours(name: str, seed: int) -> tuple[Cell, float]:
    work = WORKLOADS[name]()
    problem, began = with_validation(work), time.perf_counter()
    winner = om.tune(problem, steps=work.steps, budget=BUDGET, seed=seed).best.hyperparams
    return winner, time.perf_counter() - began


def tpe(name: str, seed: int) -> tuple[Cell, float]:
    import optuna

    optuna.logging.set_verbosity(optuna.logging.WARNING)
    work = WORKLOADS[name]()
    problem, began = with_validation(work), time.perf_counter()
    assert problem.init is not None
    order = by_hand.batch_order(len(problem.data[0]), work, seed)
    fixed = jax.device_put(
        (problem.init(jax.random.key(seed)), problem.data, problem.eval_data, order)
    )

    @jax.jit
    def train(
        rate: float, momentum: float, params: Any, data: Any, held_out: Any, order: Any
    ) -> Any:
        tx = optax.sgd(rate, momentum)

        def step(carry: Any, rows: Any) -> Any:
            grads = jax.grad(work.loss)(carry[0], jax.tree.map(lambda x: x[rows], data))
            updates, state = tx.update(grads, carry[1])
            return (optax.apply_updates(carry[0], updates), state), None

        return work.loss(jax.lax.scan(step, (params, tx.init(params)), order)[0][0], held_out)

    def objective(trial: optuna.Trial) -> float:
        rate = trial.suggest_float("rate", 1e-4, 10, log=True)
        forgetting = trial.suggest_float("forgetting", 0.01, 1, log=True)
        loss = float(train(rate, 1 - forgetting, *fixed))
        return loss if np.isfinite(loss) else np.inf  # A NaN would teach the sampler nothing.

    study = optuna.create_study(sampler=optuna.samplers.TPESampler(seed=seed))
    study.optimize(objective, n_trials=BUDGET)
    best = study.best_params
    return {
        "learning_rate": best["rate"],
        "momentum": 1 - best["forgetting"],
    }, time.perf_counter() - began


def judge(name: str, cells: list[Cell], seed: int) -> list[float]:
    """Each cell's mean validation loss on the same five seeds, which no tuner saw."""
    work = WORKLOADS[name]()
    seeds = range(1000 + 5 * seed, 1005 + 5 * seed)
    losses = om.sweep(with_validation(work), cells, steps=work.steps, seeds=seeds).dataset["loss"]
    return list(losses.fillna(np.inf).mean("seed").values)


def against_tpe(*names: str) -> None:
    def row(name: str) -> list[Any]:
        losses, seconds = [], []
        for seed in TUNING_SEEDS:
            cells, times = zip(fresh(ours, name, seed), fresh(tpe, name, seed), strict=True)
            losses.append(fresh(judge, name, list(cells), seed))
            seconds.append(times)
        wins = f"{sum(a <= b for a, b in losses)} of {len(losses)}"
        gaps = np.subtract(*np.transpose(losses))
        return [
            name,
            *(f"{x:.4f}" for x in np.median(losses, axis=0)),
            wins,
            f"{gaps.mean():+.4f} ± {gaps.std(ddof=1) / len(gaps) ** 0.5:.4f}",
            *np.median(seconds, axis=0),
        ]

    header = ["workload", "om.tune loss", "TPE loss", "wins", "mean gap", "om.tune, s", "TPE, s"]
    title = f"Tuning with {BUDGET} runs' steps: medians over {len(TUNING_SEEDS)} tuning seeds"
    table(title, header, map(row, names or ("digits_mlp", "fashion_mlp")))


def digits_sweep(prune: bool, seed: int) -> tuple[list[float], np.ndarray, int, int | None]:
    """The seconds of a first and a second call, the losses, the steps spent and the tile width."""
    work, seconds = WORKLOADS["digits_mlp"](), []
    weights = layers(*(w.shape for w, _ in work.params), seed=seed)
    problem = dataclasses.replace(with_validation(work), init=None, params=weights)
    for _ in range(2):
        began = time.perf_counter()
        result = om.sweep(
            problem, work.grid, steps=work.steps, seeds=[seed], history=0, prune=prune
        )
        seconds.append(time.perf_counter() - began)
    return seconds, result.dataset["loss"].values.ravel(), result.steps_spent, result.plan.tile


def pruning() -> None:
    def rows() -> Iterator[list[Any]]:
        for seed in range(9):
            full, losses, steps, tile = fresh(digits_sweep, False, seed)
            pruned, finished, spent, pruned_tile = fresh(digits_sweep, True, seed)
            if tile != pruned_tile:
                raise RuntimeError(f"The tiles differ: {tile} and {pruned_tile}.")
            rank = 1 + int(np.sum(losses < losses[np.nanargmin(finished)]))
            speedups = (a / b for a, b in zip(full, pruned, strict=True))
            yield [seed, full[0], pruned[0], *speedups, f"{spent / steps:.1%}", rank]

    header = ["seed", "full, s", "pruned, s", "speed-up", "once compiled", "steps", "winner's rank"]
    table("Pruning the 1,024 cells of digits_mlp", header, rows())
