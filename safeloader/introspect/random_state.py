"""Note and restore every random stream that loading a batch may draw on."""

from __future__ import annotations

import contextlib
import pickle
import random
import threading
import zlib
from collections.abc import Callable, Iterable, Iterator
from typing import Any, NamedTuple

import numpy as np
import torch

from .._compat import random_memory
from .objects import objects_used_by

NotedState = tuple[Any, Any, torch.Tensor, dict[str, Any] | None]  # a RandomState in its raw form

_GLOBAL = ("random", "numpy.random", "torch")
_MOST_PRIVATE = 16
_WORDS_FOLLOWED = (1 << 12, 1 << 16)  # a short way first, since that is usually enough
_KINDS = {
    "Random": random.Random,
    "numpy": np.random.Generator,
    "RandomState": np.random.RandomState,
    "torch": torch.Generator,
}
_GENERATORS = tuple(_KINDS.values())

_NEVER_DRAW = (
    *("torch.", "tqdm.", "multiprocessing.queues.", "multiprocessing.resource_sharer."),
    *("IPython.", "ipykernel.", "debugpy.", "pydevd.", "_pydev", "tensorboard", "wandb.", "pytest_timeout."),
)


class RandomState(NamedTuple):
    python: Any
    numpy: Any
    torch: bytes
    private: dict[str, object]  # the dataset's own generators, by the expression that reaches each

    def is_same_as(self, other: RandomState) -> bool:
        return pickle.dumps(self) == pickle.dumps(other)

    def by_name(self) -> dict[str, object]:
        return {**dict(zip(_GLOBAL, self, strict=False)), **self.private}

    def drawn_on_before(self, later: RandomState) -> dict[str, object]:
        """These states, of only the generators that have moved on since."""
        now = later.by_name()
        return {name: it for name, it in self.by_name().items() if _content(it) != _content(now.get(name))}


class RandomStreams:
    """The global streams, and the private generators found in a dataset, as albumentations keeps."""

    def __init__(self, objects: Iterable[tuple[str, object]] = ()) -> None:
        self._is_left_alone = False
        self._private: dict[str, object] = {}
        for path, value in objects:
            if issubclass(type(value), _GENERATORS) and len(self._private) < _MOST_PRIVATE:
                with contextlib.suppress(Exception):  # one that has no state to give, such as SystemRandom
                    _state_of(value)
                    self._private[path] = value

    @classmethod
    def of(cls, dataset: object, collate_fn: object) -> RandomStreams:
        return cls(objects_used_by({"dataset": dataset, "collate_fn": collate_fn})[0])

    @property
    def has_private_ones(self) -> bool:
        return bool(self._private)

    def note(self) -> NotedState:
        """Runs before every batch, so it leaves all conversion to `settle`."""
        private = self.private_states() if self._private else None
        return (
            random_memory.note_python(),
            random_memory.note_numpy(np.random.mtrand._rand),
            torch.default_generator.get_state(),
            private,
        )

    def private_states(self) -> dict[str, object]:
        return {path: _state_of(value) for path, value in self._private.items()}

    def went_on(self, path: str, before: object, after: object) -> bool:
        """Whether a private generator got from one state to the other by drawing. It is not touched itself."""
        with contextlib.suppress(Exception):
            next_ones = _upcoming(self._private[path], after, 4)
            return any(next_ones in _upcoming(self._private[path], before, count) for count in _WORDS_FOLLOWED)
        return False

    def kind_of(self, path: str) -> str:
        return next(kind for kind, cls in _KINDS.items() if isinstance(self._private[path], cls))

    @staticmethod
    def settle(noted: NotedState) -> RandomState:
        python, numpy, torch_state, private = noted
        return RandomState(
            random_memory.settle_python(python),
            random_memory.settle_numpy(numpy),
            torch_state if isinstance(torch_state, bytes) else torch_state.numpy().tobytes(),
            private or {},
        )

    def current(self) -> RandomState:
        return self.settle(self.note())

    @property
    def generators(self) -> list[object]:
        everyones = [getattr(random.getstate, "__self__", None), np.random.mtrand._rand, torch.default_generator]
        return [*everyones, *self._private.values()]

    def left_alone(self) -> RandomStreams:
        """For when another thread may draw: restoring a stream would undo or repeat its draws."""
        streams = RandomStreams()
        streams._is_left_alone = True
        return streams

    def restore(self, state: RandomState) -> None:
        if self._is_left_alone:
            return
        random.setstate(state.python)
        with contextlib.suppress(ValueError):  # this process may use another kind of bit generator
            np.random.set_state(state.numpy)
        torch.default_generator.set_state(_byte_tensor(state.torch))
        for path, value in self._private.items():
            if path in state.private:
                with contextlib.suppress(Exception):  # a worker may have replaced it by another kind
                    _set_state(value, state.private[path])

    def restore_by_name(self, states: dict[str, object]) -> list[str]:
        """Returns the names of those that are not here, or that refuse their state."""
        known, refused = {**dict(zip(_GLOBAL, self.generators, strict=False)), **self._private}, []
        for name, state in states.items():
            try:
                _set_state(known[name], state)
            except Exception:
                refused.append(name)
        return refused

    def watch_for_draws(self) -> Callable[[], bool]:
        """A function that tells of draws since it was last called."""
        last = [self.current()]

        def has_drawn() -> bool:
            last.append(self.current())
            return not last.pop(0).is_same_as(last[0])

        return has_drawn

    def reseed(self, seed: int) -> None:
        for number, generator in enumerate(() if self._is_left_alone else self.generators):
            with contextlib.suppress(Exception):
                _seed(generator, 100 * seed + number)

    @contextlib.contextmanager
    def rewound(self, state: RandomState | None = None) -> Iterator[None]:
        """Run from `state`, and leave every stream as it was."""
        before = self.current()
        try:
            if state is not None:
                self.restore(state)
            yield
        finally:
            self.restore(before)


def another_thread_may_draw() -> bool:
    """A thread goes by the module of what it runs. Only those that are known to draw nothing are cleared."""
    others = [thread for thread in threading.enumerate() if thread is not threading.current_thread()]
    others = [thread for thread in others if not thread.name.startswith("safeloader-")]
    jobs = (vars(thread).get("_target") or vars(thread).get("function") or type(thread) for thread in others)
    return not all(f"{getattr(job, '__module__', '')}.".startswith(_NEVER_DRAW) for job in jobs)


def _content(state: object) -> object:
    """Pickles of equal states may differ, by which of their parts are one object."""
    if isinstance(state, dict):
        return {key: _content(part) for key, part in state.items()}
    if isinstance(state, tuple) and len(state) < 10:
        return tuple(map(_content, state))
    return state.tobytes() if isinstance(state, np.ndarray) else state


def fingerprint(state: object) -> int:
    """Of a private generator's state. Equal for equal states, in any process."""
    return zlib.crc32(
        state if isinstance(state, bytes) else pickle.dumps(state) if type(state) is tuple else _flat(state)
    )


def _flat(state: object) -> bytes:
    return b"".join(map(_flat, state.values())) if isinstance(state, dict) else str(np.asarray(state).tolist()).encode()


def _upcoming(generator: Any, state: Any, count: int) -> bytes:
    """The next raw words that a generator of this kind gives from `state`."""
    if isinstance(generator, torch.Generator):
        _set_state(twin := torch.Generator(), state)
        return torch.empty(count, dtype=torch.int32, device="cpu").random_(generator=twin).numpy().tobytes()
    if isinstance(generator, random.Random):
        state = {"bit_generator": "MT19937", "state": {"key": state[1][:-1], "pos": state[1][-1]}}
    elif isinstance(state, bytes):
        state = random_memory.settle_numpy(state)
        state = {"bit_generator": state[0], "state": {"key": state[1], "pos": state[2]}}
    bits = getattr(np.random, state["bit_generator"])(0)
    bits.state = state
    return bytes(bits.random_raw(count))


def _state_of(generator: Any) -> object:
    if isinstance(generator, random.Random):
        return generator.getstate()
    if isinstance(generator, np.random.Generator):
        return generator.bit_generator.state
    if isinstance(generator, np.random.RandomState):
        return random_memory.note_numpy(generator)
    return generator.get_state().numpy().tobytes()


def _set_state(generator: Any, state: Any) -> None:
    if isinstance(generator, random.Random):
        generator.setstate(state)
    elif isinstance(generator, np.random.Generator):
        generator.bit_generator.state = state
    elif isinstance(generator, np.random.RandomState):
        generator.set_state(random_memory.settle_numpy(state))
    else:
        generator.set_state(_byte_tensor(state))


def _seed(generator: Any, seed: int) -> None:
    if isinstance(generator, np.random.Generator):
        generator.bit_generator.state = type(generator.bit_generator)(seed).state
    elif isinstance(generator, torch.Generator):
        generator.manual_seed(seed)
    else:
        generator.seed(seed)


def _byte_tensor(data: bytes) -> torch.Tensor:
    return torch.frombuffer(bytearray(data), dtype=torch.uint8)
