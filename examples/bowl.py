"""Momentum in the bowl f = θ², step by step: the velocity builds, and θ overshoots the bottom."""

import optax_momentum as om

problem = om.Problem(lambda theta: theta**2, 10.0)
path = om.train(problem, om.sgd_momentum(0.1, momentum=0.9), steps=10, path=True).path
print("step    theta  velocity")
for step, theta, velocity in zip(*path, strict=True):
    print(f"{step:4} {theta:8.4f} {velocity:9.4f}" + ("  past the bottom" if theta < 0 else ""))

# A round bowl has no ravine for momentum to cross, and plain descent wins.
result = om.sweep(problem, {"learning_rate": 0.1, "momentum": [0, 0.9]}, steps=50)
print(result.findings["momentum"].text)
