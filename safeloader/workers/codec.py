"""Pickle what crosses a channel. Small tensors travel inline; large ones through shared memory."""

from __future__ import annotations

import contextlib
import contextvars
import ctypes
import io
import os
import pickle
from collections.abc import Iterable, Sequence
from typing import Any, NamedTuple

import torch

from .._torch import tensors
from ..evidence import exceptions
from ..evidence.failure import Failure
from ..evidence.unpicklable import standard_reducers
from .channel import Message

# Below this, a copy is cheaper than a shared-memory file, and it holds no descriptor.
INLINE_LIMIT = 256 * 1024


class Parcel(NamedTuple):
    body: bytes
    descriptors: Sequence[int] = ()
    owners: Any = None  # the storages whose descriptors those are


class _Arriving(NamedTuple):
    descriptors: dict[int, int]
    definitions: Sequence[Any]


_arriving: contextvars.ContextVar[_Arriving] = contextvars.ContextVar("arriving")


class Codec:
    """`definitions` are the classes and functions that cloudpickle sent by value, listed alike on both
    sides. They are named by number, so that each process keeps using its own."""

    def __init__(self, definitions: Sequence[Any] = (), inline_limit: float = INLINE_LIMIT) -> None:
        self.definitions = definitions
        self.inline_limit = inline_limit
        self.numbers = {id(definition): number for number, definition in enumerate(definitions)}
        self.kept_shared: dict[int, Any] = {}

    def keep_shared(self, objects: Iterable[Any]) -> None:
        """A dataset's shared tensors stay shared when a sample holds them, however small they are."""
        for value in objects:
            if tensors.is_ordinary(value) and value.is_shared():
                self.kept_shared[tensors.identity(value.untyped_storage())] = value

    def is_known_definition(self, value: Any) -> bool:
        return id(value) in self.numbers

    def encode(self, value: Any) -> Parcel:
        file = io.BytesIO()
        reducer = _TensorReducer(self)
        pickler = _NumberingPickler(file, self.numbers) if self.numbers else pickle.Pickler(file)
        # The default protocol, as DataLoader uses: it decides whether NumPy arrays arrive writable.
        pickler.dispatch_table = standard_reducers() | {
            torch.Tensor: reducer.reduce_tensor,
            torch.UntypedStorage: reducer.reduce_storage,
        }
        pickler.dump(value)
        return Parcel(file.getvalue(), reducer.descriptors, reducer.storages)

    def decode(self, message: Message) -> Any:
        arriving = _Arriving(dict(enumerate(message.descriptors)), self.definitions)
        token = _arriving.set(arriving)
        try:
            if not message.is_whole:
                raise OSError(24, "Too many open files to receive the batch's tensors")
            return pickle.loads(message.body)
        finally:
            _arriving.reset(token)
            for descriptor in arriving.descriptors.values():
                os.close(descriptor)

    def discard(self, message: Message) -> None:
        """On POSIX, shared memory that is passed by name counts as in use until its receiver has opened it."""
        if os.name == "posix" and b"rebuild_storage_filename" in message.body:
            with contextlib.suppress(Exception):
                self.decode(message)
        else:
            message.discard()

    def encode_outcome(self, outcome: Any) -> Parcel:
        for failure in _failures_in(outcome):
            if failure.live is not None:
                failure.packed, failure.live = exceptions.pack(failure.live, self.dumps), None
        return self.encode(outcome)

    def dumps(self, value: Any) -> bytes:
        """Self-contained bytes, which moves nothing to shared memory."""
        return Codec(self.definitions, float("inf")).encode(value).body

    def loads(self, data: bytes) -> Any:
        return self.decode(Message(0, data))


def _failures_in(outcome: Any) -> list[Failure]:
    own = [part for part in outcome if type(part) is Failure]
    return own + [setback.failure for setback in outcome.setbacks]


class _NumberingPickler(pickle.Pickler):
    def __init__(self, file: io.BytesIO, numbers: dict[int, int]) -> None:
        super().__init__(file)
        self._numbers = numbers

    def reducer_override(self, value: Any) -> Any:
        number = self._numbers.get(id(value))
        return NotImplemented if number is None else (_definition, (number,))


class _TensorReducer:
    def __init__(self, codec: Codec) -> None:
        self._codec = codec
        self.descriptors: list[int] = []
        self.storages: dict[int, torch.UntypedStorage] = {}

    def reduce_tensor(self, tensor: torch.Tensor) -> Any:
        if not tensors.is_ordinary(tensor):
            return tensors.reduce_tensor(tensor)
        storage = tensor.untyped_storage()
        # One object for each storage, so that pickle's memo keeps views of it as views.
        storage = self.storages.setdefault(tensors.identity(storage), storage)
        return _tensor, (storage, tensor.dtype, tensor.storage_offset(), tuple(tensor.shape), tensor.stride())

    def reduce_storage(self, storage: torch.UntypedStorage) -> Any:
        identity, size = tensors.identity(storage), storage.nbytes()
        if storage.device.type != "cpu":
            return tensors.reduce_storage(storage)
        if size <= self._codec.inline_limit and identity not in self._codec.kept_shared:
            return _storage_from_bytes, (bytes(memory_of(storage)) if size else b"",)
        self.storages.setdefault(identity, storage)
        if torch.multiprocessing.get_sharing_strategy() != "file_descriptor" or not size:
            return tensors.reduce_storage(storage)
        self.descriptors.append(tensors.share_by_descriptor(storage))
        return _storage_from_descriptor, (len(self.descriptors) - 1, size)


def memory_of(storage: torch.UntypedStorage) -> memoryview:
    """Valid for as long as the storage is."""
    return memoryview((ctypes.c_char * storage.nbytes()).from_address(storage.data_ptr())).cast("B")


def _definition(number: int) -> Any:
    return _arriving.get().definitions[number]


def _tensor(storage: Any, dtype: torch.dtype, offset: int, shape: tuple[int, ...], strides: tuple[int, ...]) -> Any:
    return torch.empty(0, dtype=dtype, device="cpu").set_(storage, offset, shape, strides)


def _storage_from_bytes(data: bytes) -> torch.UntypedStorage:
    storage = torch.UntypedStorage(len(data))
    if data:
        ctypes.memmove(storage.data_ptr(), data, len(data))
    return storage


def _storage_from_descriptor(number: int, size: int) -> Any:
    return tensors.storage_from_descriptor(_arriving.get().descriptors.pop(number), size)
