"""Reports and pictures of a sweep that has not finished."""

import pytest
from problems import regression

import optax_momentum as om

GRID = {"learning_rate": [1e9, 0.001, 0.01], "momentum": [0, 0.9], "nesterov": [False, True]}


def sweep(**options):
    plan = om.Plan(tile=2, wave=2)
    return om.sweep(regression(batch_size=4), GRID, steps=60, seeds=2, plan=plan, **options)


@pytest.fixture(scope="module")
def stages():
    """Each result that a callback saw while some run was pending."""
    seen = []
    sweep(callback=seen.append)
    return [result for result in seen if (result.dataset["status"] == "pending").any()]


def test_the_report_says_so_first_and_claims_nothing_more(stages):
    for result in stages:
        status = result.dataset["status"]
        assert str(result).startswith(
            f"! This result is partial: {(status == 'pending').sum().item()} of 24"
        )
        assert "start=result" in result.findings["partial"].next_step
        assert set(result.findings) <= {"partial", "winner", "runs"}
        assert result.findings["runs"].data["diverged"] == (status == "diverged").sum()
        assert ("winner" in result.findings) == (status == "complete").all("seed").any()
    assert stages[-1].findings["winner"].text.startswith("Best so far")


def test_there_is_no_best_before_a_cell_has_finished(stages):
    assert (stages[0].dataset["status"] == "pending").all()
    with pytest.raises(RuntimeError, match=r"partial.*start=result"):
        _ = stages[0].best


@pytest.mark.parametrize("stage", [0, -1])
@pytest.mark.parametrize("picture", ["plot", "plot_history", "plot_axes"])
def test_pictures_say_so_first(stages, stage, picture):
    figure = getattr(stages[stage], picture)()
    figure.canvas.draw()
    title = figure.get_suptitle() or figure.axes[0].get_title()
    assert title.startswith("This result is partial")
    assert "start=result" in title
    labels = " ".join(figure.axes[0].get_legend_handles_labels()[1])
    assert ("best so far" if stage else "pending") in labels
    assert stage or "diverged" not in labels


def test_a_place_has_not_diverged_while_one_of_its_cells_is_pending(stages):
    mixed = 0
    for result in stages:
        status = result.dataset["status"].sel(learning_rate=1e9)
        if 0 < (status == "diverged").any("seed").sum() < 4:
            labels = result.plot_axes(names="learning_rate").axes[0].get_legend_handles_labels()[1]
            assert "diverged" not in labels
            mixed += 1
    assert mixed


def test_carrying_on_gives_the_whole_report(stages):
    assert str(sweep(start=stages[len(stages) // 2])) == str(sweep())
