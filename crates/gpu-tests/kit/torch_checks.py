"""The PyTorch backend on a GPU's tensors, which stay there only with HCCL_DEVICE=cuda.

With --simulated, a device on the simulated driver stands in for `torch.cuda`.
"""

import contextlib
import copy
import faulthandler
import multiprocessing
import os
import signal
import sys
import tempfile
import threading
import time
from collections.abc import Callable, Iterator
from ctypes import c_void_p
from datetime import timedelta
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor
from torch.nn.parallel import DistributedDataParallel

import hccl.torch
from driver import Driver, Gate

RANKS = 2
IS_SIMULATED = "--simulated" in sys.argv
STAYS = os.getenv("HCCL_DEVICE") == "cuda"
# Only a call that waits for the GPU takes this many seconds.
PATIENCE = 10

Put = Callable[[Tensor], Tensor]


def calls(rank: int, put: Put) -> Iterator[tuple[Any, list[Any], dict[str, Any]]]:
    """Each call, with the arguments that are tensors or lists of them."""

    def one(count: int = 4, base: int = 0, dtype: torch.dtype = torch.float32) -> Tensor:
        return put((torch.arange(count) + 10 * rank + base).to(dtype))

    def several(base: int = 0, growth: int = 0) -> list[Tensor]:
        return [one(4 + growth * it, base + 100 * it) for it in range(RANKS)]

    yield dist.all_reduce, [one()], {}
    yield dist.all_reduce, [one(0)], {}
    yield dist.all_reduce, [one(8)[::2]], {"op": dist.ReduceOp.MAX}
    yield dist.all_reduce, [one(300_000)], {"op": dist.ReduceOp.AVG}
    for dtype in (torch.bfloat16, torch.int64, torch.bool, torch.complex64):
        yield dist.all_reduce, [one(dtype=dtype)], {}
    yield dist.reduce, [one()], {"dst": 1}
    yield dist.broadcast, [one(8)[::2]], {"src": 1}
    yield dist.all_gather, [several(growth=1), one(4 + rank, 5)], {}
    yield dist.all_gather_into_tensor, [one(8), one(4, 5)], {}
    for start in (4 * rank, 2):
        yield dist.all_gather_into_tensor, [whole := one(8), whole[start : start + 4]], {}
    yield dist.gather, [one(4, 5), several() if rank == 1 else None], {"dst": 1}
    yield dist.scatter, [one(4, 5), several() if rank == 1 else None], {"src": 1}
    yield dist.reduce_scatter, [one(4 + rank, 5), several(growth=1)], {}
    yield dist.reduce_scatter_tensor, [one(4, 5), one(8)], {}
    yield dist.all_to_all, [several(), several(5)], {}
    yield dist.all_to_all_single, [one(), one(4, 5)], {}
    splits = {"output_split_sizes": [1 + 2 * rank] * 2, "input_split_sizes": [1, 3]}
    yield dist.all_to_all_single, [one(2 + 4 * rank), one(4, 5)], splits


def flat(arguments: list[Any]) -> list[Tensor]:
    lists = [it if isinstance(it, list) else [it] for it in arguments if it is not None]
    return [tensor for tensors in lists for tensor in tensors]


def same(got: Any, want: Any) -> None:
    torch.testing.assert_close(got, want, rtol=0, atol=0)


def wait_for_future(work: dist.Work) -> None:
    result = work.get_future().wait()
    if IS_SIMULATED:
        sys.modules["simulated_device"].follow(result)


def refused(words: str, call: Callable[[], object]) -> list[int]:
    """Gives the ranks that are blamed."""
    try:
        call()
    except hccl.torch.BackendError as error:
        if words not in str(error):
            raise
        return error.ranks
    raise AssertionError(f"no error said {words!r}")


class Checks:
    def __init__(self, rank: int, device: torch.device, stacks: int) -> None:
        self.rank, self.device, self.streams = rank, device, getattr(torch, device.type)
        self.gate, self.stacks = Gate(Driver()), stacks
        # Until a call has waited for the GPU. The results are then still worth checking.
        self.may_hold = STAYS

    def put(self, tensor: Tensor) -> Tensor:
        return tensor.to(self.device)

    @contextlib.contextmanager
    def late(self, tensors: list[Tensor], is_held: bool) -> Iterator[None]:
        """The tensors get their values on the stream, and if it `is_held`, after the block."""
        values = [tensor.clone() for tensor in tensors]
        for tensor in tensors:
            tensor.copy_(torch.zeros(tensor.shape, dtype=tensor.dtype))
        timer = threading.Timer(PATIENCE, self.give_up_holding)
        try:
            if is_held and self.may_hold:
                timer.start()
                self.gate.hold(c_void_p(self.streams.current_stream().cuda_stream))
            for tensor, value in zip(tensors, values, strict=True):
                tensor.copy_(value)
            yield
        finally:
            timer.cancel()
            self.gate.open()

    def give_up_holding(self) -> None:
        os.write(self.stacks, b"The host waits for the GPU, here:\n")
        faulthandler.dump_traceback(self.stacks)
        self.may_hold = False
        self.gate.open()

    def check_every_call_gives_what_it_does_on_the_cpu(self) -> None:
        ways = [None, lambda it: it.wait(), wait_for_future]
        # The first rounds load PyTorch's kernels and fill its allocator, which may wait.
        for is_held, finish in [(held, way) for held in sorted({False, STAYS}) for way in ways]:
            both = zip(calls(self.rank, self.put), calls(self.rank, torch.clone), strict=True)
            for (call, ours, options), (_, cpus, _) in both:
                with self.late(flat(ours), is_held):
                    work = call(*ours, **options, async_op=finish is not None)
                    if finish is not None:
                        finish(work)
                    got = [tensor.clone() for tensor in flat(ours)]
                call(*cpus, **options)
                same([tensor.cpu() for tensor in got], flat(cpus))

    def check_both_ranks_may_send_first(self) -> None:
        peer, wanted = 1 - self.rank, torch.full((3,), 2.0 - self.rank)
        for tag, is_held in [(0, False), (0, STAYS), (5, False)]:
            sent, received = self.put(3 - wanted), self.put(torch.zeros(6))[::2]
            with self.late([sent], is_held):
                works = [dist.isend(sent, peer, tag=tag), dist.irecv(received, peer, tag=tag)]
                works[0].wait()
                wait_for_future(works[1])
            same(received.cpu(), wanted)
        received = self.put(torch.zeros(3))
        batch = [dist.P2POp(dist.irecv, received, peer), dist.P2POp(dist.isend, sent, peer)]
        for work in dist.batch_isend_irecv(batch):
            work.wait()
        same(received.cpu(), wanted)

    def check_a_blocking_call_follows_one_that_nobody_waits_for(self) -> None:
        tensor = self.put(torch.ones(6))[::2]
        with self.late([tensor], STAYS):
            work = dist.all_reduce(tensor, async_op=True)
            assert not (work.is_completed() and self.may_hold)
            with torch.inference_mode():
                dist.all_reduce(tensor)
        dist.barrier()
        assert work.is_completed()
        same(tensor.cpu(), torch.full((3,), 4.0))

    def check_the_allocator_keeps_what_a_call_is_using(self) -> None:
        if not STAYS:
            return
        data, out = self.put(torch.ones(1000)), self.put(torch.zeros(2000))
        address = data.data_ptr()
        with self.late([], True):
            dist.all_gather_into_tensor(out, data, async_op=True)
            del data
            others = [torch.empty(1000, device=self.device) for _ in range(8)]
            assert address not in [other.data_ptr() for other in others] or not self.may_hold
        if IS_SIMULATED:  # Its allocator reuses nothing.
            assert address in dict(sys.modules["simulated_device"].recorded)
        dist.barrier()
        same(out.cpu(), torch.ones(2000))

    def check_training_with_ddp(self) -> None:
        torch.manual_seed(0)
        device = torch.device("cpu") if IS_SIMULATED else self.device
        alone = torch.nn.Sequential(*(torch.nn.Linear(64, 64) for _ in range(4))).to(device)
        shared = DistributedDataParallel(copy.deepcopy(alone), bucket_cap_mb=0.01)
        for batch in torch.randn(3, RANKS, 8, 64).to(device):
            alone(batch).square().mean().backward()
            shared(batch[self.rank]).square().mean().backward()
        torch.testing.assert_close(
            *([it.grad for it in net.parameters()] for net in (shared, alone))
        )

    def check_failures(self) -> None:
        ones, group = self.put(torch.ones(2 + self.rank)), dist.new_group()
        refused("must have", lambda: dist.all_gather_into_tensor(ones, ones.clone()))
        refused("the count is", lambda: dist.all_reduce(ones, group=group))
        same(ones.cpu(), torch.ones(2 + self.rank))
        if STAYS:
            refused("source", lambda: dist.recv(ones))
        # As the sender, rank 1 is the first of its pair.
        if self.rank == 1:
            dist.new_group().abort()
        else:
            assert refused("aborted", lambda: dist.recv(ones, 1, dist.new_group())) == [1]
        # The groups' end must not wait for these, of which one is a pair's first.
        for group in (dist.new_group(), None):
            dist.irecv(ones, 1 - self.rank, group=group)


def run_rank(rank: int, store: str) -> None:
    # The kit ends a step that hangs, and the report should say where. In one file, the ranks'
    # stacks would be mixed letter by letter.
    stacks = os.open(f"rank-{rank}.log", os.O_WRONLY | os.O_CREAT | os.O_APPEND, 0o644)
    faulthandler.register(signal.SIGTERM, stacks, chain=True)
    torch.set_num_threads(1)
    if IS_SIMULATED:
        import simulated_device

        simulated_device.install()
        hccl.torch.register()
        device = torch.device(simulated_device.NAME, 0)
    else:
        # The gate is the first GPU's.
        device = torch.device("cuda", 0)
    timeout = timedelta(seconds=3 * PATIENCE)
    dist.init_process_group("hccl", f"file://{store}", timeout, RANKS, rank)
    checks = Checks(rank, device, stacks)
    for name in [name for name in vars(Checks) if name.startswith("check_")]:
        getattr(checks, name)()
        if rank == 0:
            print(name, "passed", flush=True)
    with checks.streams.stream(checks.streams.Stream()):
        checks.check_a_blocking_call_follows_one_that_nobody_waits_for()
    start = time.monotonic()
    dist.destroy_process_group()
    assert time.monotonic() - start < PATIENCE, "the groups' end has waited for a receive"
    assert checks.may_hold == STAYS, "the host has waited for the GPU"


def main() -> None:
    print("PyTorch", torch.__version__, flush=True)
    with tempfile.TemporaryDirectory() as folder:
        # A fork saves importing PyTorch again, but fails if any import has started a real driver.
        start = multiprocessing.get_context("fork" if IS_SIMULATED else "spawn")
        ranks = [
            start.Process(target=run_rank, args=(it, f"{folder}/store")) for it in range(RANKS)
        ]
        for rank in ranks:
            rank.start()
        for rank in ranks:
            rank.join()
    sys.exit(any(rank.exitcode for rank in ranks))


if __name__ == "__main__":
    main()
