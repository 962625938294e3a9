"""In a ravine, plain SGD zig-zags between the walls. Heavy ball and Nesterov run along it.

Plain SGD has its best learning rate. The two runs with momentum use a quarter of that rate.
"""

import matplotlib.pyplot as plt
import numpy as np

import optax_momentum as om

problem = om.Problem(lambda p: (p[0] ** 2 + 100 * p[1] ** 2) / 2, np.array([-10.0, 1.0]))
optimizers = {
    "plain SGD": om.sgd_momentum(2 / 101, momentum=0),  # Its best learning rate here.
    "heavy ball": om.sgd_momentum(0.005, momentum=0.85),
    "Nesterov": om.sgd_momentum(0.005, momentum=0.85, nesterov=True),
}
figure, axes = plt.subplots(3, figsize=(7, 5), sharex=True, sharey=True, layout="constrained")
runs = {
    name: om.train(problem, tx, steps=60, path=True, zigzag=True) for name, tx in optimizers.items()
}
for ax, (name, run) in zip(axes, runs.items(), strict=True):
    summary = f"{name}: loss {run.loss:.2g}, gradient reversed on {run.zigzag:.0%} of steps"
    print(summary)
    om.plot_paths(problem, run, ax, extent=(-11, 1, -1.3, 1.3))
    ax.set_title(summary, fontsize="medium")
    ax.label_outer()
figure.savefig("ravine.png")
