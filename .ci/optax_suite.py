"""Runs the `sgd` cases of the tests in Optax's own wheel, with `om.sgd_momentum` in its place."""

import os
import pathlib
import sys
from typing import Any

os.environ["XLA_FLAGS"] = "--xla_force_host_platform_device_count=8"  # For its sharding tests.

import optax
import pytest
from optax._src import alias

import optax_momentum as om

FILES = ("_src/alias_test.py", "contrib/_common_test.py", "_src/sharding_test.py")
LEFT_OUT = "test_explicit_dtype"  # It wants a field named `trace`, in the parameters' dtype.
SKIPS_ITSELF = "reduce_on_plateau is not supported"  # Whatever the optimizer.


class OnlySgd:
    """Selects the cases, and counts for each file those that passed."""

    def __init__(self) -> None:
        self.passed = dict.fromkeys(FILES, 0)
        self.skipped = 0

    def pytest_collection_modifyitems(self, items: list[Any]) -> None:
        def is_sgd(item: Any) -> bool:
            # A parameterized case is named by a number, and keeps its arguments on its class.
            arguments = getattr(item.cls, "_test_params_reprs", {}).get(item.name, "")
            return (
                item.name.endswith("_sgd") and "noisy" not in item.name
            ) or "opt_name='sgd'" in arguments

        items[:] = [item for item in items if is_sgd(item) and LEFT_OUT not in item.name]

    def pytest_runtest_logreport(self, report: Any) -> None:
        self.skipped += report.skipped and SKIPS_ITSELF not in str(report.longrepr)
        for file in FILES:
            self.passed[file] += report.when == "call" and report.passed and file in report.nodeid


if __name__ == "__main__":
    optax.sgd = alias.sgd = om.sgd_momentum
    root, plugin = pathlib.Path(optax.__file__).parent, OnlySgd()
    options = ["-q", "-rs", "-c", os.devnull, f"--rootdir={root}", "-p", "no:cacheprovider"]
    status = pytest.main([*options, *(str(root / file) for file in FILES)], [plugin])
    if plugin.skipped or not all(plugin.passed.values()):
        sys.exit(
            f"Every file must run, with no other skip: {plugin.passed}, {plugin.skipped} skipped."
        )
    sys.exit(status)
