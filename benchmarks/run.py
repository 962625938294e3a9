"""Runs the benchmarks: all, or one by name, with workloads by name where it has them.

python benchmarks/run.py
python benchmarks/run.py sweeps digits_mlp
"""

import importlib.metadata
import platform
import sys

import jax
import memory
import sweeps
import tuning
import update
from harness import fresh

BENCHMARKS = {
    "sweeps": sweeps.main_workloads,
    "others": sweeps.other_workloads,
    "features": sweeps.features,
    "update": update.one_update,
    "memory": memory.scaling,
    "pruning": tuning.pruning,
    "tuning": tuning.against_tpe,
}


def hardware() -> str:
    return f"{jax.device_count()} × {jax.devices()[0].device_kind}"


if __name__ == "__main__":
    if sys.argv[1:] and sys.argv[1] not in BENCHMARKS:
        sys.exit(f"Choose one of: {', '.join(BENCHMARKS)}.")
    versions = [f"{name} {importlib.metadata.version(name)}" for name in ("jax", "optax")]
    # Asked in a child, so that this process takes none of an accelerator's memory.
    print(", ".join([fresh(hardware), platform.platform(), *versions]))
    for name in sys.argv[1:2] or BENCHMARKS:
        BENCHMARKS[name](*sys.argv[2:])
