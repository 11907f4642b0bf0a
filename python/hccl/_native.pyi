from collections.abc import Callable, Sequence
from typing import Any, Literal, Protocol, Self, TypeAlias, final, overload

from typing_extensions import Buffer, disjoint_base

from ._pickled import Pickled

__version__: str
NO_RANK: int
TF_MOST_FUSED_BYTES: int

class _DLPack(Protocol):
    def __dlpack__(self) -> object: ...

_Array: TypeAlias = Buffer | _DLPack
_Op: TypeAlias = Literal["sum", "prod", "min", "max", "avg", "band", "bor", "bxor"]

class Error(RuntimeError):
    kind: Literal["mismatch", "peer_lost", "timeout", "aborted", "system"]
    ranks: list[int]

@final
class Config:
    def __new__(
        cls,
        *,
        name: str | None = None,
        strict: bool | None = None,
        compress: Literal["none", "bf16", "int8"] | None = None,
        timeout: float | None = None,
        connect_timeout: float | None = None,
        variables: dict[str, str] | None = None,
    ) -> Self: ...

@disjoint_base
class Request:
    def wait(self, timeout: float | None = None) -> bool: ...
    def done(self) -> bool: ...
    @property
    def source(self) -> int | None: ...

@final
class ArrayRequest(Request):
    def result(self) -> Any: ...

@final
class Endings:
    def __new__(cls) -> Self: ...
    def watch(self, request: Request, token: int) -> None: ...
    def take(self) -> int | None: ...
    def wait(self) -> None: ...
    def wake(self) -> None: ...

@final
class Graph:
    def __enter__(self) -> Self: ...
    def __exit__(self, kind: object, *_details: object) -> None: ...
    def copy(self, data: _Array, out: _Array) -> None: ...
    def replay(self, *, wait: bool = True) -> Request: ...
    @property
    def steps(self) -> int | None: ...

@final
class Communicator:
    def __new__(
        cls, root_info: bytes, rank: int, size: int, config: Config | None = None
    ) -> Self: ...
    @staticmethod
    def from_env(config: Config | None = None) -> Communicator: ...
    @staticmethod
    def join(
        config: Config | None = None, *, invitation: bytes | None = None, rank: int | None = None
    ) -> Communicator: ...
    def subset(self, ranks: Sequence[int], config: Config | None = None) -> Communicator: ...
    def split(
        self, color: int | None, key: int = 0, config: Config | None = None
    ) -> Communicator | None: ...
    def with_timeout(self, timeout: float) -> Communicator: ...
    @property
    def rank(self) -> int: ...
    @property
    def size(self) -> int: ...
    @property
    def servers(self) -> list[int]: ...
    @property
    def pickled(self) -> Pickled: ...
    @overload
    def all_reduce(
        self, data: _Array, out: _Array | None = None, *, op: _Op = "sum", wait: bool = True
    ) -> Request: ...
    @overload
    def all_reduce(
        self,
        data: _Array,
        out: _Array | None = None,
        *,
        op: _Op = "sum",
        in_place: bool,
        wait: bool = True,
    ) -> Any: ...
    @overload
    def reduce(
        self,
        data: _Array,
        out: _Array | None = None,
        *,
        root: int,
        op: _Op = "sum",
        wait: bool = True,
    ) -> Request: ...
    @overload
    def reduce(
        self,
        data: _Array,
        out: _Array | None = None,
        *,
        root: int,
        op: _Op = "sum",
        in_place: bool,
        wait: bool = True,
    ) -> Any: ...
    @overload
    def scan(
        self,
        data: _Array,
        out: _Array,
        *,
        op: _Op = "sum",
        exclusive: bool = False,
        wait: bool = True,
    ) -> Request: ...
    @overload
    def scan(
        self,
        data: _Array,
        out: None = None,
        *,
        op: _Op = "sum",
        exclusive: bool = False,
        wait: bool = True,
    ) -> Any: ...
    def broadcast(self, data: _Array, *, root: int, wait: bool = True) -> Request: ...
    @overload
    def all_gather(
        self, data: _Array, out: _Array, *, counts: Sequence[int] | None = None, wait: bool = True
    ) -> Request: ...
    @overload
    def all_gather(
        self,
        data: _Array,
        out: None = None,
        *,
        counts: Sequence[int] | None = None,
        wait: bool = True,
    ) -> Any: ...
    @overload
    def reduce_scatter(
        self,
        data: _Array,
        out: _Array,
        *,
        op: _Op = "sum",
        counts: Sequence[int] | None = None,
        wait: bool = True,
    ) -> Request: ...
    @overload
    def reduce_scatter(
        self,
        data: _Array,
        out: None = None,
        *,
        op: _Op = "sum",
        counts: Sequence[int] | None = None,
        wait: bool = True,
    ) -> Any: ...
    @overload
    def gather(
        self, data: _Array, out: _Array | None, *, root: int, wait: bool = True
    ) -> Request: ...
    @overload
    def gather(self, data: _Array, *, root: int, wait: bool = True) -> Any: ...
    @overload
    def scatter(
        self, data: _Array | None, out: _Array, *, root: int, wait: bool = True
    ) -> Request: ...
    @overload
    def scatter(
        self, data: _Array | None, out: None = None, *, root: int, wait: bool = True
    ) -> Any: ...
    @overload
    def all_to_all(
        self,
        data: _Array,
        out: _Array,
        *,
        send_counts: Sequence[int] | None = None,
        recv_counts: Sequence[int] | None = None,
        wait: bool = True,
    ) -> Request: ...
    @overload
    def all_to_all(
        self,
        data: _Array,
        out: None = None,
        *,
        send_counts: Sequence[int] | None = None,
        recv_counts: Sequence[int] | None = None,
        wait: bool = True,
    ) -> Any: ...
    def barrier(self, *, wait: bool = True) -> Request: ...
    def send(
        self, data: _Array, destination: int, *, tag: int = 0, wait: bool = True
    ) -> Request: ...
    def recv(
        self, data: _Array, source: int | None = None, *, tag: int = 0, wait: bool = True
    ) -> Request: ...
    @overload
    def sendrecv(
        self,
        data: _Array,
        out: _Array,
        *,
        destination: int,
        source: int | None,
        tag: int = 0,
        recv_tag: int | None = None,
    ) -> Request: ...
    @overload
    def sendrecv(
        self,
        data: _Array,
        out: None = None,
        *,
        destination: int,
        source: int | None,
        tag: int = 0,
        recv_tag: int | None = None,
    ) -> Any: ...
    def capture(self, *others: Communicator) -> Graph: ...
    def _refuse_in_capture(self, what: str) -> None: ...
    def abort(self) -> None: ...
    def _was_interrupted(self) -> bool: ...
    def _accept_shorter_sends(self) -> None: ...
    def _set_global_ranks(self, numbers: Sequence[int]) -> None: ...
    def lost_ranks(self) -> list[int]: ...
    def shrink(self, excluded: Sequence[int]) -> Communicator: ...
    def waiting(self) -> int: ...
    def grow(self) -> Communicator | None: ...
    @property
    def newcomers(self) -> list[int]: ...
    def invite(self) -> bytes: ...
    def close(self) -> None: ...
    def __enter__(self) -> Self: ...
    def __exit__(self, kind: object, *_details: object) -> None: ...

@final
class ShareableBytes:
    def __new__(cls, len: int) -> Self: ...
    def __buffer__(self, flags: int, /) -> memoryview: ...

def root_info(config: Config | None = None) -> bytes: ...
def run_program(words: list[str], copy: list[str]) -> int: ...
def jax_is_loaded() -> bool: ...
def jax_is_on_one_server(world: Communicator) -> bool: ...
def jax_serve(world: Communicator) -> None: ...
def jax_abort() -> None: ...
def tf_register() -> list[str]: ...
def tf_add_pass(path: bytes, rewrite: Callable[[bytes, list[str], list[str]], bytes]) -> None: ...
def tf_is_initialized() -> bool: ...
def tf_finish_sends() -> None: ...
def tf_create_group(group: str, rank_ids: list[int]) -> None: ...
def tf_destroy_group(group: str) -> None: ...
def tf_rank(group: str) -> int: ...
def tf_members(group: str) -> list[int]: ...
def tf_local_ranks(group: str) -> list[int]: ...
def tf_split_by_index(group: str, indices: list[int]) -> None: ...
def tf_split_by_size(group: str, sizes: list[float]) -> None: ...
def tf_split(group: str) -> list[int] | list[float]: ...

@final
class Shortcuts:
    collectives: int
    def __new__(cls, reader: object, increment_version: object, tasks: dict[int, Any]) -> Self: ...
    @property
    def bypassed(self) -> int: ...
    def use_world(self, world: Communicator | None) -> None: ...
    def attempt(
        self, method: str, arguments: tuple[Any, ...]
    ) -> bool | tuple[Request, Any, int]: ...

@final
class Bypass:
    def __new__(cls, method: str, group: object, dispatch: object) -> Self: ...
    def call(self, *arguments: Any, **named: Any) -> Any: ...

@final
class Journal:
    def __new__(cls, capacity: int) -> Self: ...
    def entries(self) -> list[dict[str, Any]]: ...
    def clear(self) -> None: ...

# Only with the Cargo feature `cuda`.
@final
class GpuCommunicator:
    def __new__(cls, world: Communicator, device: int) -> Self: ...
    def call(
        self,
        operation: str,
        stream: int,
        like: object,
        input: tuple[int, int] | None,
        output: tuple[int, int],
        *,
        op: _Op | None = None,
        rank: int = 0,
        counts: Sequence[int] | None = None,
        recv_counts: Sequence[int] | None = None,
    ) -> None: ...
    def check(self) -> None: ...

def call_on_lists(
    world: Communicator,
    collective: str,
    inputs: Sequence[object],
    outputs: Sequence[object],
    *,
    op: _Op | None = None,
    root: int = 0,
    lane: int = 0,
    wait: bool,
) -> Request: ...
