"""A folder from which a sweep can carry on. `docs/resuming.md` describes its format."""

import dataclasses
import json
import os
import pathlib
import re
import secrets
import shutil
import time
import warnings
from typing import Any, NamedTuple

import jax
import numpy as np

from optax_momentum._engine import kernel
from optax_momentum._engine.devices import Devices
from optax_momentum._engine.job import Job
from optax_momentum._engine.plan import Plan, Settled
from optax_momentum._engine.table import Stack, Table
from optax_momentum._store.atomic import replacing
from optax_momentum._store.identity import identify
from optax_momentum._training.leaves import shapes

FORMAT = 1
_MANIFEST = "optax_momentum.json"
# The fields of a plan that set the bits.
_ROUNDING = ("tile", "loop", "convolutions", "scalars", "score_tile")


class Saved(NamedTuple):
    table: Table
    plan: Plan
    notes: list[str]


class Checkpoint:
    """Saves a sweep's table every so often, and reads it back for the same sweep only."""

    job: Job
    devices: Devices

    def __init__(self, folder: str | os.PathLike[str], every: float) -> None:
        try:
            import orbax.checkpoint as orbax
        except ImportError as error:
            raise ImportError(
                "checkpoint= needs Orbax. Install optax_momentum's `checkpoint` extra, or "
                "`pip install orbax-checkpoint`."
            ) from error
        self.folder, self.every = pathlib.Path(folder).expanduser().absolute(), every
        # Each process reads on its own, and only the leader writes.
        me = jax.process_index()
        alone = orbax.options.MultiprocessingOptions(primary_host=me, active_processes={me})
        handler = orbax.PyTreeCheckpointHandler(multiprocessing_options=alone)
        self._orbax = orbax.Checkpointer(handler, multiprocessing_options=alone)
        self._prefix, self._number, self._saved_at = "", 0, time.monotonic()

    def open(self, job: Job, devices: Devices, wanted: Plan) -> Saved:
        """Claims the folder, and returns what this same sweep has left in it, if anything."""
        self.job, self.devices = job, devices
        manifest = self.folder / _MANIFEST
        new = devices.agree(not manifest.exists())
        with devices.together():
            if new and devices.leader:
                fields = {
                    "format": FORMAT,
                    "snapshots": f"snapshot-{secrets.token_hex(8)}-",
                    "platform": devices.platform,
                    "identity": identify(job, devices.platform),
                }
                self.folder.mkdir(parents=True, exist_ok=True)
                with replacing(manifest) as draft:
                    draft.write_text(json.dumps(fields, indent=1))
        with devices.together():
            if not manifest.exists():
                raise FileNotFoundError(f"Every process must see the same folder at {self.folder}.")
            self._prefix = self._check(manifest, compare=not new)
            self._number = max((n for n, whole, _ in self._snapshots() if whole), default=0)
            saved = self._restore(wanted) if self._number else Saved(Table.blank(job), wanted, [])
        self._saved_at = time.monotonic()
        return saved

    def release_if_empty(self) -> None:
        """After an error and before any snapshot, frees the folder for the corrected call."""
        if self.devices.leader and not self._snapshots():
            (self.folder / _MANIFEST).unlink()

    def due(self) -> bool:
        return time.monotonic() - self._saved_at >= self.every

    def save(self, table: Table, plan: Settled) -> None:
        """Writes a new snapshot, and only then deletes the old one."""
        with self.devices.together():
            if self.devices.leader:
                self._write(self._pack(table, plan))
        self._saved_at = time.monotonic()

    def _pack(self, table: Table, plan: Settled) -> dict[str, np.ndarray]:
        """Arrays of no size are left out, since Orbax refuses them."""
        stacks = {name: _merge(getattr(table, name)) for name in ("parked", "kept")}
        facts = {
            "plan": plan._asdict(),
            "platform": self.devices.platform,
            "hardware": str(self.devices),
            "rung": table.rung,
            "spent": table.spent,
            "marks": self.job.batches.marks,
            **{n: [(s.group, s.seed, s.step) for s in listed] for n, listed in stacks.items()},
        }
        arrays = {
            "facts": [np.frombuffer(json.dumps(facts).encode(), np.uint8)],
            "table": jax.tree.leaves(_columns(table)),
        }
        for name, listed in stacks.items():
            for index, stack in enumerate(listed):
                arrays[f"{name}{index}"] = jax.tree.leaves((stack.cells, stack.rows))
        return {f"{n}_{i}": x for n, xs in arrays.items() for i, x in enumerate(xs) if x.size}

    def _write(self, arrays: dict[str, np.ndarray]) -> None:
        self._delete_all_but_latest()  # What a killed process left half written.
        try:
            self._orbax.save(self._path(self._number + 1), arrays)
        except (OSError, ValueError) as error:  # TensorStore reports a full disk as a ValueError.
            self._delete_all_but_latest()
            raise OSError(
                f"Could not write a checkpoint in {self.folder}. The one before it is whole: free "
                f"some space and make the same call again. The cause: {error}"
            ) from error
        self._number += 1
        self._delete_all_but_latest()

    def _check(self, manifest: pathlib.Path, compare: bool) -> str:
        """Refuses another sweep's folder. Returns what the names of our snapshots begin with."""
        foreign = ValueError(
            f"{manifest} is damaged, or is not ours. Pass another checkpoint folder."
        )
        try:
            fields = json.loads(manifest.read_text())
            if fields["format"] > FORMAT:
                raise ValueError(
                    f"The checkpoint in {self.folder} has format {fields['format']}, and this "
                    f"version reads up to {FORMAT}. Upgrade optax_momentum."
                )
            prefix, platform, stored = fields["snapshots"], fields["platform"], fields["identity"]
        except (json.JSONDecodeError, UnicodeError, KeyError, TypeError) as error:
            raise foreign from error
        if not re.fullmatch(r"snapshot-[0-9a-f]{16}-", prefix):
            raise foreign
        now = identify(self.job, platform) if compare else stored
        if changed := [name for name in now if stored.get(name) != now[name]]:
            if "JAX version" in changed:  # Programs are bound to differ, and say nothing.
                changed = [f"JAX version ({stored['JAX version']}, not {now['JAX version']})"]
            raise ValueError(
                f"The checkpoint in {self.folder} is from a sweep with a different "
                f"{', '.join(changed)}. It is untouched. Make the call that wrote it, or pass "
                "another folder."
            )
        return str(prefix)

    def _restore(self, wanted: Plan) -> Saved:
        job, path = self.job, self._path(self._number)
        try:
            arrays = self._orbax.restore(path)
            facts = json.loads(arrays["facts_0"].tobytes())
        except (OSError, ValueError, KeyError) as error:
            raise ValueError(
                f"The checkpoint {path} cannot be read. Delete it to start the sweep again."
            ) from error

        def read(name: str, like: Any) -> Any:
            tree: Any
            leaves, tree = jax.tree.flatten(like)
            return tree.unflatten(
                np.require(arrays[f"{name}_{i}"], requirements="W")
                if x.size
                else np.zeros(x.shape, x.dtype)
                for i, x in enumerate(leaves)
            )

        table = Table(*read("table", _columns(Table.blank(job))))
        table.rung, table.spent = facts["rung"], facts["spent"]
        for name in ("parked", "kept"):
            for index, (group, seed, step) in enumerate(facts[name]):
                cells = arrays[f"{name}{index}_0"]
                rows = shapes(kernel.row_shapes(job, job.optimizers[group]), cells.shape)
                getattr(table, name).append(
                    Stack(group, seed, step, *read(f"{name}{index}", (cells, rows)))
                )
        for seed, marks in facts["marks"].items():
            job.batches.marks[int(seed)] = {int(count): mark for count, mark in marks.items()}
            # Reading that far compares the stream with the marks, before anything is written.
            job.batches.reader(int(seed), max(map(int, marks), default=0))
        return Saved(table, *self._resume_plan(facts, wanted))

    def _resume_plan(self, facts: dict[str, Any], wanted: Plan) -> tuple[Plan, list[str]]:
        """The stored plan, as far as it decides the bits and the user has not set another."""
        stored, notes = {name: facts["plan"][name] for name in _ROUNDING}, []
        if facts["hardware"] != str(self.devices):
            notes.append(f"on {self.devices} from a checkpoint made on {facts['hardware']}")
        if any(getattr(wanted, name) not in (None, value) for name, value in stored.items()):
            notes.append("with another plan than the checkpoint's")
        elif facts["platform"] == self.devices.platform:
            wanted = dataclasses.replace(wanted, **stored)
        notes = [
            f"Resumed {n}: the result may differ from an unbroken run by rounding." for n in notes
        ]
        for note in notes:
            warnings.warn(note, stacklevel=6)
        return wanted, notes

    def _path(self, number: int) -> pathlib.Path:
        return self.folder / f"{self._prefix}{number}"

    def _snapshots(self) -> list[tuple[int, bool, pathlib.Path]]:
        """Each of our snapshots' number, whether it was finished, and its path."""
        pattern = re.compile(rf"{self._prefix}(\d+)(\.orbax-checkpoint-tmp.*)?")
        matches = ((pattern.fullmatch(path.name), path) for path in self.folder.iterdir())
        return [(int(match[1]), not match[2], path) for match, path in matches if match]

    def _delete_all_but_latest(self) -> None:
        for _, _, path in self._snapshots():
            if path != self._path(self._number):
                shutil.rmtree(path)


def _columns(table: Table) -> tuple[Any, ...]:
    return table.status, table.steps_run, table.scores, table.curves, table.eval_curves


def _merge(stacks: list[Stack]) -> list[Stack]:
    """One stack for each group, seed and step, so that a snapshot has few arrays."""
    alike: dict[tuple[int, int, int], list[Any]] = {}
    for stack in stacks:
        if stack.cells.size:
            alike.setdefault(stack[:3], []).append(stack[3:])
    return [
        Stack(
            *key,
            *(parts[0] if len(parts) == 1 else jax.tree.map(lambda *x: np.concatenate(x), *parts)),
        )
        for key, parts in alike.items()
    ]
