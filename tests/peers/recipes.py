"""The problem and recipes that PyTorch and Keras were recorded on. It needs only NumPy."""

import numpy as np

STEPS = 30
START = np.array([1.0, -2.0, 0.5])
_step = np.arange(STEPS)
_cycle = np.interp(_step, [0, 9, STEPS - 1], [0, 1, 0])

RATES = {
    "constant": np.full(STEPS, 0.0625),
    "step_decay": 0.1 * 0.1 ** (_step // 10),
    "warm_up_from_zero": 0.1 * np.minimum(_step / 8, 1),
    "one_cycle": 0.004 + 0.096 * _cycle,
}
MOMENTA = {"constant": np.full(STEPS, 0.875), "scheduled": 0.95 - 0.1 * _cycle}

RECIPES = {
    **{f"rate_{name}": {"rate": name} for name in RATES},
    "scheduled_momentum": {"rate": "one_cycle", "momentum": "scheduled"},
    "nesterov": {"rate": "step_decay", "nesterov": True},
    "nesterov_scheduled": {"rate": "one_cycle", "momentum": "scheduled", "nesterov": True},
    "weight_decay": {"rate": "step_decay", "weight_decay": 0.05},
    "weight_decay_nesterov": {"rate": "one_cycle", "weight_decay": 0.05, "nesterov": True},
    "dampening": {"rate": "one_cycle", "dampening": 0.3},  # Keras has none.
}
DEFAULTS = {"momentum": "constant", "nesterov": False, "weight_decay": 0, "dampening": 0}
RECIPES = {name: DEFAULTS | recipe for name, recipe in RECIPES.items()}


def gradient(params):
    """Not linear, and coupled, so that an error in any step shows in the rest."""
    return np.array([1, 4, 9], params.dtype) * np.tanh(params) + params[::-1] / 2
