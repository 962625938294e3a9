"""The check that all the processes of a distributed call have made the same one."""

import json
import os
from collections.abc import Sequence

from optax_momentum._cells.identity import Identity
from optax_momentum._cells.variants import Variant
from optax_momentum._engine.devices import Devices
from optax_momentum._store.record import Record


def check_agreement(
    devices: Devices,
    identity: Identity,
    variants: Sequence[Variant],
    options: object,
    stored: Record | None,
    checkpoint: str | os.PathLike[str] | None,
) -> None:
    """Otherwise cells on different hosts would not be paired, and nothing would show it."""
    supplies = identity["supplies"]
    seeds = [seed for supply in supplies for seed in supply["seeds"].values()]
    parts = {
        "grid or options": [options, list(supplies[0]["seeds"])],
        "functions": [variant["programs"] for variant in identity["variants"]],
        "data": [[s["data"] for s in supplies], [v.scoring.batches.first_digest for v in variants]],
        "eval_data": [part["eval_data"] for part in (*supplies, *seeds)],
        "starting point": [seed["origin"] for seed in seeds],
        # Hosts may mount one folder in different places.
        "checkpoint folder": [checkpoint and os.path.basename(checkpoint), stored and stored.notes],
    }
    texts = {name: json.dumps(part, default=str) for name, part in parts.items()}
    if differing := [name for name, text in texts.items() if not devices.alike(text)]:
        raise ValueError(
            f"The processes differ in their {', '.join(differing)}. Each must make the same call "
            "on the whole of the same data, and see the same folder: seed what is random, and do "
            "not shard the data."
        )
