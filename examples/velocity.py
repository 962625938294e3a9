"""What momentum does in the bowl f = θ²: a little speeds the descent, and a lot overshoots.

At each step the velocity keeps γ of itself and gains η times the gradient. Then θ falls by it.
"""

import matplotlib.pyplot as plt

import optax_momentum as om

problem = om.Problem(lambda theta: theta**2, 10.0)
runs = {
    f"γ = {momentum}": om.train(problem, om.sgd_momentum(0.03, momentum), steps=50, path=True)
    for momentum in (0, 0.6, 0.9)
}
figure, axes = plt.subplot_mosaic("abc;ttt;vvv", figsize=(7, 6.5), layout="constrained")
colours = ["tab:blue", "tab:orange", "tab:green"]
for bowl, colour, (name, run) in zip("abc", colours, runs.items(), strict=True):
    print(f"{name}: θ got as low as {run.path.params.min():.2f}, and ended at {run.params:.2f}")
    axes[bowl].set_prop_cycle(color=[colour])
    om.plot_paths(problem, run, axes[bowl], extent=(-11, 11, -8, 110))
    axes[bowl].set(title=name, xlabel="θ")
om.plot_steps(runs, [axes["t"], axes["v"]])
figure.savefig("velocity.png")
