"""However a sweep is interrupted, grown and stored, it ends as an unbroken one does."""

import functools
import itertools
import pathlib
import tempfile

import hypothesis
import numpy as np
import pytest
from hypothesis import stateful
from hypothesis import strategies as st
from problems import assert_same_bits
from store.resumable import GRID, X, ctrl_c, sweep

import optax_momentum as om

RATES = [0.01, 1e5, 0.1, 0.03, 0.3]


class BrokenLoader(Exception):
    pass


class Growing(stateful.RuleBasedStateMachine):
    """A user who carries one sweep on, through `start` or through a folder."""

    def __init__(self):
        super().__init__()
        self.directory = tempfile.TemporaryDirectory()
        self.folder = pathlib.Path(self.directory.name)
        self.rates, self.seeds, self.steps, self.result = 2, 1, 130, None

    @stateful.initialize(on_disk=st.booleans(), keep=st.sampled_from(["best", "all"]))
    def begin(self, on_disk, keep):
        self.on_disk, self.keep = on_disk, keep

    def sweep(self, **options):
        self.broken = False

        def data(seed):
            for step in itertools.count():
                if self.broken:
                    raise BrokenLoader
                yield X[(seed + step) % 5 :: 5]

        return sweep(
            {"data": data, "batch_size": None, "eval_data": X},
            grid={"learning_rate": RATES[: self.rates], "momentum": [0, 0.9]},
            seeds=self.seeds,
            steps=self.steps,
            history=1000,  # Every step, so that a lengthened sweep has the same points.
            keep=self.keep,
            **options,
        )

    def carry_on(self, **options):
        source = {"checkpoint": self.folder / "sweep"} if self.on_disk else {"start": self.result}
        try:
            self.result = self.sweep(**source, **options)
        except (om.Interrupted, BrokenLoader) as error:
            self.result = error.result

    # One rule, since Hypothesis leaves out some of several in each example.
    @stateful.rule(
        more=st.sampled_from(["rates", "seeds", "steps", "nothing"]),
        ending=st.sampled_from(["ctrl-c", "stream", "callback", "whole"]),
        when=st.integers(1, 60),
        reload=st.booleans(),
    )
    def call_again(self, more, ending, when, reload):
        self.rates = min(len(RATES), self.rates + (more == "rates"))
        self.seeds += more == "seeds"
        self.steps += 25 * (more == "steps")
        endings = {
            "ctrl-c": {"callback": ctrl_c(after=4 * when)},
            "stream": {
                "callback": lambda result: setattr(self, "broken", result.steps_spent >= when)
            },
            "callback": {"callback": lambda result: result.steps_spent >= 4 * when},
            "whole": {},
        }
        self.carry_on(**endings[ending])
        if reload:
            self.result.save(self.folder / "a.nc")
            saved, self.result = self.result, om.load(self.folder / "a.nc")
            assert self.result.dataset.identical(saved.dataset)

    def teardown(self):
        with self.directory:
            if hasattr(self, "keep"):
                self.carry_on()
                assert_same_bits(self.result, self.sweep())


TestGrowing = Growing.TestCase
TestGrowing.settings = hypothesis.settings(max_examples=5, stateful_step_count=6)


@pytest.mark.parametrize("through", ["start", "file", "checkpoint"])
def test_one_more_rate_spends_only_that_rows_steps(tmp_path, through):
    options = {"checkpoint": tmp_path} if through == "checkpoint" else {}
    first = sweep(grid=GRID | {"learning_rate": [0.001, 0.1]}, **options)
    if through == "file":
        first.save(tmp_path / "a.nc")
        first = om.load(tmp_path / "a.nc")
    grid = GRID | {"learning_rate": [0.001, 0.01, 0.1]}
    grown = sweep(grid=grid, **options or {"start": first})
    assert grown.steps_spent == 3 * 2 * 100
    assert_same_bits(grown, sweep(grid=grid))


def test_a_lengthened_sweep_keeps_its_points_and_adds_new_ones():
    first = sweep(keep="all")
    longer, unbroken = sweep(keep="all", steps=200, start=first), sweep(steps=200)
    assert longer.steps_spent == (first.dataset["status"] == "complete").sum() * 100
    assert longer.dataset["step"].values.tolist() == [0, 33, 66, 99, 133, 199]
    assert longer.dataset["history"][..., :4].equals(first.dataset["history"])
    assert longer.dataset["loss"].equals(unbroken.dataset["loss"])
    np.testing.assert_array_equal(longer.best.params, unbroken.best.params)


def test_large_states_resume_from_a_folder(tmp_path):
    problem = om.Problem(lambda w: (w**2).sum(), np.ones(2**20 + 1, np.float32))
    call = functools.partial(om.sweep, problem, {"learning_rate": [0.01, 0.02]}, steps=40)
    partial = call(checkpoint=tmp_path, callback=lambda _: True)
    resumed = call(checkpoint=tmp_path)
    assert 0 < resumed.steps_spent == 80 - partial.steps_spent
    assert_same_bits(resumed, call())


@pytest.mark.parametrize("wave", [8, 99])
def test_a_pruned_sweep_decides_alike_after_ctrl_c_again_and_again(tmp_path, wave):
    plan = om.Plan(tile=2, seeds=1, wave=wave)
    options = {"plan": plan, "prune": True, "eval_history": True}
    for _ in range(4):
        with pytest.raises(om.Interrupted):
            sweep(checkpoint=tmp_path, callback=ctrl_c(after=150), **options)
    resumed = sweep(checkpoint=tmp_path, **options)
    assert "pruned" in resumed.dataset["status"]
    assert_same_bits(resumed, sweep(**options))
