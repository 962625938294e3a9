"""The batches of a run, in blocks of many steps. They depend on the seed and the step alone."""

import hashlib
import itertools
from collections.abc import Iterable, Iterator
from typing import Any, NamedTuple, Protocol

import jax
import numpy as np

from optax_momentum._training.leaves import count_bytes, is_key, shapes, signature
from optax_momentum._training.problem import Problem, PyTree, as_arrays, count_examples

_BLOCK_BYTES = 2**23


class Block(NamedTuple):
    """What the next `steps` steps train on.

    `rows` is padded to a fixed length, so that one program serves all blocks. It holds indices
    into the data, or a stream's batches, or nothing where every step sees the same.
    """

    rows: PyTree
    steps: int


class Reader(Protocol):
    def __call__(self, most: int, /) -> Block:
        """The next block, of at least one step and at most `most`."""


def pick(data: PyTree, rows: PyTree, index: jax.Array) -> PyTree:
    """The batch at `index` in a block."""
    if rows is None:
        return data
    row = jax.tree.map(lambda x: jax.lax.dynamic_index_in_dim(x, index, keepdims=False), rows)
    if data is None:
        return row
    return jax.tree.map(lambda x: x.at[row].get(mode="promise_in_bounds"), data)


class Batches:
    """Serves one call's batches, and sees to it that a stream gives the same ones each time.

    Attributes:
        data: The arrays that blocks refer to, if any.
        rows: The shapes of the first block's rows.
        eval_batch: The shapes of the first batch that is scored.
        first_digest: Of the first batch of each stream.
        marks: For each seed, a stream's running digest after its first and its furthest batch.
    """

    def __init__(self, problem: Problem, steps: int, first_seed: int) -> None:
        self.problem, self.steps = problem, steps
        self.marks: dict[int, dict[int, str]] = {}
        self.first_digest = hashlib.sha256()
        self._opened: dict[tuple[str, int], Iterator[PyTree]] = {}
        self.data = None if callable(problem.data) else problem.data
        self.rows = None
        if callable(problem.data):
            batch = self._peek("data", first_seed)
            self.rows = shapes(batch, (_capacity(count_bytes(batch), 64),))
        elif size := problem.batch_size:
            self.rows = jax.ShapeDtypeStruct((_capacity(4 * size, 1024), size), np.uint32)
        if callable(problem.eval_data):
            self.eval_batch = shapes(self._peek("eval_data", first_seed))
        elif callable(problem.scored_data):
            self.eval_batch = self.batch_like(self.rows)
        else:
            self.eval_batch = shapes(next(self.scored(first_seed)))

    def batch_like(self, rows: PyTree) -> PyTree:
        """The shapes of one batch from a block."""
        return jax.eval_shape(pick, shapes(self.data), shapes(rows), np.uint32(0))

    def reader(self, seed: int, step: int) -> Reader:
        """Reads `seed`'s batches from `step` on."""
        if callable(self.problem.data):
            marks = self.marks.setdefault(seed, {})
            return _Stream(self.stream("data", seed), marks, step, self.steps)
        if self.rows is not None:
            return _Shuffle(count_examples(self.data), self.rows.shape, seed, step)
        return lambda most: Block(None, most)

    def scored(self, seed: int) -> Iterator[PyTree]:
        """The batches that a run is scored on."""
        source, size = self.problem.scored_data, self.problem.eval_batch_size
        if callable(self.problem.eval_data):
            return self.stream("eval_data", seed)
        if callable(source):  # It may never end, so the training data is what was trained on.
            return itertools.islice(self.stream("data", seed), self.steps)
        return in_order(source, size)

    def stream(self, name: str, seed: int) -> Iterator[PyTree]:
        """A fresh pass over the stream `data` or `eval_data`."""
        if (name, seed) in self._opened:
            return self._opened.pop((name, seed))
        source = getattr(self.problem, name)(seed)
        if not isinstance(source, Iterable) and not hasattr(source, "__getitem__"):
            raise TypeError(
                f"{name}(seed) must return an iterable of batches, but returned a "
                f"{type(source).__name__}."
            )
        return (as_arrays(f"A batch of {name}", batch) for batch in source)

    def _peek(self, name: str, seed: int) -> PyTree:
        """The first batch. The pass is kept for its next reader, so that it is not opened twice."""
        stream = self.stream(name, seed)
        first = next(stream, None)
        if first is None:
            raise ValueError(f"The stream {name}({seed}) gave no batches.")
        add_to_digest(self.first_digest, first)
        self._opened[name, seed] = itertools.chain([first], stream)
        return first


def in_order(data: PyTree, size: int | None) -> Iterator[PyTree]:
    """All of `data` once, `size` examples at a time."""
    if size is None:
        yield data
        return
    for start in range(0, count_examples(data), size):
        yield jax.tree.map(lambda x, start=start: np.asarray(x)[start : start + size], data)


def add_to_digest(digest: Any, tree: PyTree) -> None:
    for leaf in jax.tree.leaves(tree):
        array = np.asarray(jax.random.key_data(leaf) if is_key(leaf) else leaf)
        digest.update(f"{array.dtype}{array.shape}".encode())
        digest.update(np.ascontiguousarray(array).reshape(-1).view(np.uint8))


def _capacity(step_bytes: int, most: int) -> int:
    return max(1, min(most, _BLOCK_BYTES // max(1, step_bytes)))


class _Shuffle:
    """Cuts batches from an endless chain of permutations, one an epoch."""

    def __init__(self, examples: int, shape: tuple[int, ...], seed: int, step: int) -> None:
        self.shape = shape
        epoch, offset = divmod(step * shape[1], examples)
        self.epochs = (
            np.random.default_rng([seed, number]).permutation(examples)
            for number in itertools.count(epoch)
        )
        self.left = next(self.epochs)[offset:]

    def __call__(self, most: int) -> Block:
        steps = min(most, self.shape[0])
        rows = np.zeros(self.shape, np.uint32)
        unfilled = rows[:steps].reshape(-1)
        while unfilled.size:
            if not self.left.size:
                self.left = next(self.epochs)
            count = min(unfilled.size, self.left.size)
            unfilled[:count] = self.left[:count]
            unfilled, self.left = unfilled[count:], self.left[count:]
        return Block(rows, steps)


class _Stream:
    """Stacks a stream's batches. A block ends where their shape changes."""

    def __init__(
        self, batches: Iterator[PyTree], marks: dict[int, str], step: int, needed: int
    ) -> None:
        self.batches, self.marks, self.needed = batches, marks, needed
        self.digest, self.count = hashlib.sha256(), 0
        self.waiting: PyTree = None
        for _ in range(step):
            self._take()

    def __call__(self, most: int) -> Block:
        first = self._look()
        capacity, kind = _capacity(count_bytes(first), 64), signature(first)
        rows = jax.tree.map(lambda x: np.zeros(x.shape, x.dtype), shapes(first, (capacity,)))
        steps = 0
        while steps < min(most, capacity) and signature(self._look()) == kind:
            # Copied before the next is read, since loaders may reuse their buffers.
            for stack, leaf in zip(*map(jax.tree.leaves, (rows, self._take())), strict=True):
                stack[steps] = leaf
            steps += 1
        return Block(rows, steps)

    def _look(self) -> PyTree:
        if self.waiting is None:
            self.waiting = next(self.batches, None)
        if self.waiting is None:
            raise ValueError(
                f"The stream data(seed) ended after {self.count} batches, but {self.needed} steps "
                "need one each. Make it repeat its epochs, or lower steps. Every call must return "
                "a fresh iterable."
            )
        return self.waiting

    def _take(self) -> PyTree:
        batch, self.waiting = self._look(), None
        add_to_digest(self.digest, batch)
        self.count += 1
        digest = self.digest.hexdigest()
        if self.marks.get(self.count, digest) != digest:
            raise ValueError(
                f"The stream data(seed) gave other data in its first {self.count} batches than "
                "was trained on before, so the runs cannot be compared. It must give the same "
                "batches for the same seed: seed its shuffling, and build it afresh in each call."
            )
        if self.count > (furthest := max(self.marks, default=0)):
            if furthest > 1:
                del self.marks[furthest]
            self.marks[self.count] = digest
        return batch
