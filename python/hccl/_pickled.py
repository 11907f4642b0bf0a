"""Calls on Python objects.

Each first sends its pickles' lengths, and then the pickles. A rank that cannot pickle its object
says so in place of a length, so that the others raise too instead of waiting for it.
"""

import contextlib
import functools
import itertools
import operator
import os
import pickle
import struct
import threading
from array import array
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any

from ._native import NO_RANK, Communicator, Request

_Operator = Callable[[Any, Any], Any]

_OPERATORS: dict[str, _Operator] = {
    "sum": operator.add,
    "prod": operator.mul,
    "min": min,
    "max": max,
    "band": operator.and_,
    "bor": operator.or_,
    "bxor": operator.xor,
}

# The length of a pickle that could not be made.
_FAILED = -1
# What fits in one cell of shared memory, with the rest of a header.
_INLINE_BYTES = 500
# A send's first message: `_MAGIC`, the length, and the pickle if it is short, or why there is none.
_HEADER = struct.Struct(f"<4sq{_INLINE_BYTES}s")
_MAGIC = b"hpkl"

# Keeps another thread's send from coming between a header and its pickle.
_sending = threading.RLock()
os.register_at_fork(
    before=_sending.acquire, after_in_parent=_sending.release, after_in_child=_sending.release
)


class _Pickles:
    """This rank's objects as bytes, or the error that prevented that."""

    def __init__(self, objects: Sequence[object]) -> None:
        self.parts: list[bytes] = []
        self.error: Exception | None = None
        try:
            self.parts = [pickle.dumps(it, pickle.HIGHEST_PROTOCOL) for it in objects]
        except Exception as error:
            self.error = error
        self.lengths = array("q", [*map(len, self.parts)] or [_FAILED] * len(objects))

    def reason(self) -> bytes:
        text = repr(self.error).encode(errors="backslashreplace")
        return text[:_INLINE_BYTES].ljust(_INLINE_BYTES)


class Pickled:
    """A communicator's calls on Python objects, as `world.pickled` gives them.

    They unpickle what peers send, which lets those peers run any code in this process. If a rank
    cannot pickle its object, all ranks of the call raise `pickle.PicklingError`, and the
    communicator stays usable.
    """

    def __init__(self, world: Communicator) -> None:
        self._world = world

    def broadcast(self, obj: object = None, *, root: int) -> Any:
        """Returns `root`'s object. The others' are ignored."""
        is_root = self._begin(root)
        own = _Pickles([obj] if is_root else [])
        (length,) = self._lengths_from(root, own, 1)
        with self._or_abort():
            data = own.parts[0] if is_root else bytearray(length)
            self._world.broadcast(data, root=root)
        return obj if is_root else pickle.loads(data)

    def all_gather(self, obj: object) -> list[Any]:
        """Returns all ranks' objects, in rank order."""
        return [*map(pickle.loads, self._all_gather(obj))]

    def gather(self, obj: object, *, root: int) -> list[Any] | None:
        """As `all_gather` on `root`. The others get `None`."""
        is_root = self._begin(root)
        own = _Pickles([obj])
        lengths = self._lengths_of_all(own)
        received = lengths if is_root else self._only(root, 0)
        parts = self._exchange(own, self._only(root, own.lengths[0]), received)
        return [*map(pickle.loads, parts)] if is_root else None

    def scatter(self, objects: Iterable[object] | None = None, *, root: int) -> Any:
        """Returns object `r` of `root`'s on rank `r`. The others' are ignored."""
        world, is_root = self._world, self._begin(root)
        own = _Pickles(self._one_for_each(objects) if is_root else [])
        lengths = self._lengths_from(root, own, world.size)
        sent = lengths if is_root else self._only(root, 0)
        return pickle.loads(self._exchange(own, sent, self._only(root, lengths[world.rank]))[root])

    def all_to_all(self, objects: Iterable[object]) -> list[Any]:
        """Makes object `j` of rank `i` item `i` of rank `j`'s result."""
        self._begin()
        own = _Pickles(self._one_for_each(objects))
        lengths = own.lengths[:]
        self._world.all_to_all(own.lengths, lengths)
        self._raise_if_failed(own, enumerate(lengths))
        return [*map(pickle.loads, self._exchange(own, own.lengths, lengths))]

    def all_reduce(self, obj: object, *, op: str | _Operator = "sum") -> Any:
        """Returns the reduction of all ranks' objects, from left to right.

        `op` is the name of a reduction other than `avg`, or a function of two objects.
        """
        return functools.reduce(_operator(op), self.all_gather(obj))

    def reduce(self, obj: object, *, root: int, op: str | _Operator = "sum") -> Any:
        """As `all_reduce` on `root`. The others get `None`."""
        function, objects = _operator(op), self.gather(obj, root=root)
        return None if objects is None else functools.reduce(function, objects)

    def scan(self, obj: object, *, op: str | _Operator = "sum", exclusive: bool = False) -> Any:
        """As `all_reduce`, of the ranks up to this one.

        An `exclusive` scan stops before it, and gives rank 0 `None`.
        """
        function = _operator(op)
        parts = self._all_gather(obj)[: self._world.rank + (not exclusive)]
        return functools.reduce(function, map(pickle.loads, parts)) if parts else None

    def send(self, obj: object, destination: int, *, tag: int = 0, wait: bool = True) -> Request:
        """Sends `obj`, as it is now, to the next `recv` of `destination` with the same `tag`."""
        self._begin()
        own = _Pickles([obj])
        request = self._post(own, destination, tag)
        if wait:
            with self._or_abort():
                request.wait()
        if own.error is not None:
            raise _failure(self._world.rank, own.reason()) from own.error
        return request

    def recv(self, source: int | None = None, *, tag: int = 0) -> Any:
        """Returns the next object that `source`, or else any rank, sends with this `tag`."""
        return self.recv_from(source, tag=tag)[0]

    def recv_from(self, source: int | None = None, *, tag: int = 0) -> tuple[Any, int]:
        """As `recv`, but returns the object and the rank that sent it."""
        self._begin()
        header = bytearray(_HEADER.size)
        sender = self._world.recv(header, source, tag=tag).source
        if sender is None or sender == NO_RANK:
            return None, NO_RANK
        magic, length, data = _HEADER.unpack(header)
        if magic != _MAGIC:
            raise pickle.UnpicklingError(f"rank {sender} has sent an array; use pickled.send there")
        if length == _FAILED:
            raise _failure(sender, data)
        if length > _INLINE_BYTES:
            with self._or_abort():
                self._world.recv(data := bytearray(length), sender, tag=tag)
        return pickle.loads(data), sender

    def sendrecv(
        self,
        obj: object,
        *,
        destination: int,
        source: int | None,
        tag: int = 0,
        recv_tag: int | None = None,
    ) -> Any:
        """Makes a `send` and a `recv` together, so that neither waits for the other."""
        self._begin()
        if source is not None and source != NO_RANK:
            self._check_rank("source", source)
        recv_tag = tag if recv_tag is None else recv_tag
        # This moves nothing, and refuses a bad tag before the send has gone.
        self._world.sendrecv(b"", bytearray(), destination=NO_RANK, source=NO_RANK, tag=recv_tag)
        own = _Pickles([obj])
        request = self._post(own, destination, tag)
        try:
            received = self.recv(source, tag=recv_tag)
        except Exception:
            request.wait()
            raise
        request.wait()
        if own.error is not None:
            raise _failure(self._world.rank, own.reason()) from own.error
        return received

    def _begin(self, root: int | None = None) -> bool:
        """Whether this rank is the `root`."""
        self._world._refuse_in_capture("a call on objects; end the capture first")
        if root is not None:
            self._check_rank("root", root)
        return root == self._world.rank

    def _check_rank(self, name: str, rank: int) -> None:
        if operator.index(rank) not in range(size := self._world.size):
            raise ValueError(f"{name} is {rank}; it must be a rank from 0 to {size - 1}")

    def _one_for_each(self, objects: Iterable[object] | None) -> list[object]:
        listed, size = [] if objects is None else list(objects), self._world.size
        if len(listed) != size:
            raise ValueError(f"there are {len(listed)} objects; give one for each of {size} ranks")
        return listed

    def _only(self, rank: int, length: int) -> list[int]:
        return [length if it == rank else 0 for it in range(self._world.size)]

    def _lengths_from(self, root: int, own: _Pickles, count: int) -> Sequence[int]:
        lengths = own.lengths or array("q", [0] * count)
        self._world.broadcast(lengths, root=root)
        self._raise_if_failed(own, [(root, lengths[0])])
        return lengths

    def _lengths_of_all(self, own: _Pickles) -> Sequence[int]:
        lengths = own.lengths * self._world.size
        self._world.all_gather(own.lengths, lengths)
        self._raise_if_failed(own, enumerate(lengths))
        return lengths

    def _raise_if_failed(self, own: _Pickles, lengths: Iterable[tuple[int, int]]) -> None:
        """All ranks know which have failed, and the first of those tells them why."""
        for rank, length in lengths:
            if length == _FAILED:
                self._world.broadcast(reason := bytearray(own.reason()), root=rank)
                raise _failure(rank, reason) from own.error

    def _all_gather(self, obj: object) -> list[memoryview]:
        self._begin()
        own = _Pickles([obj])
        lengths = self._lengths_of_all(own)
        with self._or_abort():
            self._world.all_gather(own.parts[0], data := bytearray(sum(lengths)), counts=lengths)
        return _cut(data, lengths)

    def _exchange(
        self, own: _Pickles, sent: Sequence[int], received: Sequence[int]
    ) -> list[memoryview]:
        with self._or_abort():
            data, out = b"".join(own.parts), bytearray(sum(received))
            self._world.all_to_all(data, out, send_counts=sent, recv_counts=received)
        return _cut(out, received)

    def _post(self, own: _Pickles, destination: int, tag: int) -> Request:
        """Queues the messages of a send, and returns the request of the last."""
        (length,), world = own.lengths, self._world
        data = own.parts[0] if own.parts else own.reason()
        header = _HEADER.pack(_MAGIC, length, data if length <= _INLINE_BYTES else b"")
        with _sending:
            request = world.send(header, destination, tag=tag, wait=False)
            if length > _INLINE_BYTES:
                with self._or_abort():
                    request = world.send(data, destination, tag=tag, wait=False)
        return request

    @contextlib.contextmanager
    def _or_abort(self) -> Iterator[None]:
        """For the rest of a call that has begun, on which the peers now count."""
        try:
            yield
        except BaseException:
            self._world.abort()
            raise


def _failure(rank: int, reason: bytes | bytearray) -> pickle.PicklingError:
    text = reason.decode(errors="replace").rstrip()
    return pickle.PicklingError(f"rank {rank} cannot pickle its object: {text}")


def _cut(data: bytearray, lengths: Sequence[int]) -> list[memoryview]:
    bounds = itertools.pairwise(itertools.accumulate(lengths, initial=0))
    return [memoryview(data)[start:end] for start, end in bounds]


def _operator(op: str | _Operator) -> _Operator:
    if callable(op):
        return op
    if op not in _OPERATORS:
        raise ValueError(f"op is {op!r}; use a function, or one of {', '.join(_OPERATORS)}")
    return _OPERATORS[op]
