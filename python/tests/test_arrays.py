"""`hccl.Communicator`."""

import array
import ctypes
import gc
import itertools
import os
import sys
import threading
import time
import weakref

import numpy as np
import pytest

import hccl
from ranks import FORK, LONG_DEADLINE, ROOT, die, interrupt_soon, output_of, run_ranks

REDUCTIONS = {
    "sum": np.add,
    "prod": np.multiply,
    "min": np.minimum,
    "max": np.maximum,
    "band": np.bitwise_and,
    "bor": np.bitwise_or,
    "bxor": np.bitwise_xor,
}


def run(size, body, config=None, **options):
    roots = FORK.SimpleQueue()

    def rank_body(rank):
        if rank == 0:
            root = hccl.root_info()
            for _ in range(size):
                roots.put(root)
        with hccl.Communicator(roots.get(), rank, size, config) as world:
            return body(world)

    return run_ranks(size, rank_body, **options)


def values(rank, count, dtype):
    numbers = np.random.default_rng(rank).integers(0, 4, (2, count))
    return (numbers[0] + 1j * numbers[1] if np.dtype(dtype).kind == "c" else numbers[0]).astype(
        dtype
    )


def same(got, want):
    np.testing.assert_array_equal(got, want, strict=True)


class OnlyDLPack:
    def __init__(self, array):
        self.__dlpack__ = array.__dlpack__


class OldDLPack:
    def __init__(self, array):
        self.__dlpack__ = lambda: array.__dlpack__()


def test_every_type_takes_the_reductions_that_apply_to_it():
    def body(world):
        for dtype in map(np.dtype, "?bBhHiIlLqQefdFD"):
            inputs = np.stack([values(rank, 301, dtype) for rank in range(3)])
            for op, function in REDUCTIONS.items():
                data = inputs[world.rank].copy()
                if (dtype.kind == "c" and op != "sum") or (dtype.kind == "f" and op[0] == "b"):
                    with pytest.raises(TypeError, match=f"{op} does not apply to {dtype}"):
                        world.all_reduce(data, op=op)
                else:
                    world.all_reduce(data, op=op)
                    same(data, function.reduce(inputs, dtype=dtype))
            if dtype.kind != "b":
                data = inputs[world.rank] * 3
                world.all_reduce(data, op="avg")
                same(data, inputs.sum(0, dtype=dtype))

    run(3, body)


@pytest.mark.parametrize(("dtype", "count"), [("f", 0), ("F", 5), ("q", 100_003)])
def test_every_operation(dtype, count):
    def body(world):
        rank, counts = world.rank, [count, 0, 2 * count]
        inputs = np.stack([values(rank, 3 * count, dtype).reshape(3, count) for rank in range(3)])
        total, mine = inputs.sum(0), inputs[rank].copy()
        mine.flags.writeable = False

        def check(method, data, want, **options):
            out = np.full_like(want, -1)
            assert method(data, out, wait=False, **options).wait()
            same(out, want)

        check(world.all_reduce, mine, total)
        check(world.reduce, mine, total if rank == 1 else np.full_like(total, -1), root=1)
        check(world.all_gather, mine, inputs)
        check(world.reduce_scatter, mine, total[rank])
        check(world.scatter, mine if rank == 2 else None, inputs[2, rank], root=2)
        check(world.gather, mine, inputs if rank == 0 else np.full_like(inputs, -1), root=0)
        check(world.all_to_all, mine, inputs[:, rank].copy())
        data = mine if rank == 1 else np.empty_like(mine)
        world.broadcast(data, root=1)
        same(data, inputs[1])

        parts = [np.split(data.ravel(), [count, count]) for data in inputs]
        diagonal = np.concatenate([parts[rank][rank] for rank in range(3)])
        check(world.all_gather, parts[rank][rank], diagonal, counts=counts)
        check(world.reduce_scatter, mine, sum(part[rank] for part in parts), counts=counts)
        column = np.concatenate([part[rank] for part in parts])
        check(world.all_to_all, mine, column, send_counts=counts, recv_counts=[counts[rank]] * 3)

    run(3, body)


def test_any_kind_of_array_is_written_in_place():
    def body(world):
        behind = np.ones((2, 3), "f")
        for data, view in [
            (bytearray(b"\1\1"), list),
            (array.array("d", [1]), list),
            (memoryview(array.array("h", [1, 1])), list),
            ((ctypes.c_int64 * 2)(1, 1), list),
            (np.array(1.0), np.ravel),
            (OnlyDLPack(behind[0]), lambda _: behind[0]),
            (OldDLPack(behind[1:]), lambda _: behind[1]),
        ]:
            world.all_reduce(data)
            assert set(view(data)) == {2}, data

    run(2, body)


@pytest.mark.parametrize("link", ["auto", "tcp"])
def test_arrays_need_no_alignment(link, monkeypatch):
    if link == "tcp":
        monkeypatch.setenv("HCCL_LINK", link)

    def body(world):
        def shifted(array, offset):
            view = zeros(offset + array.nbytes, "B")[offset:].view(array.dtype)
            view[:] = array
            assert not view.flags.aligned
            return view

        cases = itertools.product((np.zeros, hccl.zeros), "efqD", (3, 3000, 300_000))
        for zeros, dtype, count in cases:  # noqa: B007
            inputs = np.stack([values(rank, count, dtype) for rank in range(3)])
            mine, total = inputs[world.rank], inputs.sum(0)
            data, out = shifted(mine, 1 + 2 * world.rank), shifted(mine, 7)
            world.all_reduce(data, out)
            same(out, total)
            world.all_to_all(data, out)
            same(out, inputs.reshape(3, 3, -1)[:, world.rank].ravel())
            world.all_reduce(OnlyDLPack(data))
            same(data, total)

    run(3, body)


def test_an_integer_average_does_not_wrap():
    def body(world):
        world.all_reduce(data := np.array([120 - 20 * world.rank], "b"), op="avg")
        assert data == 110

    run(2, body)


def test_a_bad_argument_is_named_and_costs_nothing():
    def body(world):
        good, frozen = np.ones(4), np.broadcast_to(np.ones(4), 4)
        for kind, message, call in [
            (ValueError, "data is read-only", lambda: world.all_reduce(frozen)),
            (ValueError, "data is read-only", lambda: world.all_reduce(OnlyDLPack(frozen))),
            (ValueError, "data is read-only", lambda: world.recv(b"1", 1)),
            (ValueError, "data is read-only", lambda: world.broadcast(frozen, root=1)),
            (ValueError, "out is read-only", lambda: world.all_gather(good[:2], frozen)),
            (ValueError, "lane", lambda: world.send(good, 1, tag=0x9E3779 << 40)),
            (ValueError, "lane", lambda: world.recv(good, tag=0xC2B2AE << 40)),
            (TypeError, "data is of type list", lambda: world.all_reduce([1.0])),
            (TypeError, "out is of type NoneType", lambda: world.gather(good, None, root=0)),
            (TypeError, 'format "O"', lambda: world.all_reduce(good.astype(object))),
            (TypeError, 'format ">d"', lambda: world.all_reduce(good.astype(">f8"))),
            (TypeError, "cannot use data", lambda: world.send(good.astype("M8[s]"), 1)),
            (TypeError, "float64 but out int64", lambda: world.all_reduce(good, np.ones(4, "q"))),
            (ValueError, "has 3 elements", lambda: world.all_reduce(good, np.ones(3))),
            (ValueError, "overlap", lambda: world.all_reduce(good[1:], good[:3])),
            (ValueError, 'op is "mean"', lambda: world.all_reduce(good, op="mean")),
            (ValueError, "root is 2", lambda: world.broadcast(good, root=2)),
            (ValueError, "has 1 counts", lambda: world.all_gather(good, +good, counts=[4])),
            (ValueError, "both", lambda: world.all_to_all(good, +good, send_counts=[2, 2])),
            (ValueError, "timeout is NaN", lambda: world.with_timeout(np.nan)),
            (ValueError, "root info", lambda: hccl.Communicator(b"", 0, 1)),
            (TypeError, "objects cannot be shared", lambda: hccl.zeros(1, object)),
            (ValueError, "negative", lambda: hccl.zeros(-1)),
            (MemoryError, "bytes", lambda: hccl.zeros(1 << 60, "b")),
        ]:
            if world.rank == 0:
                with pytest.raises(kind, match=message):
                    call()
        world.all_reduce(good)
        same(good, np.full(4, 2.0))

    run(2, body)


def test_shareable_arrays_are_in_shared_mappings():
    def body(world):
        data = hccl.zeros((300, 1000), np.float32)
        same(data, np.zeros((300, 1000), "f"))
        with open("/proc/self/maps") as maps:
            spans = [line.split()[0].split("-") for line in maps if "memfd" in line]
        assert any(int(start, 16) <= data.ctypes.data < int(end, 16) for start, end in spans)
        data += world.rank + 1
        world.all_reduce(data)
        assert (data == 3).all()
        assert hccl.zeros(0).shape == (0,)

    run(2, body)


def test_sends_match_by_tag_and_may_come_from_anyone():
    def body(world):
        large = np.full(500_000, world.rank)
        if world.rank > 0:
            for request in [world.send(large + tag, 0, tag=tag, wait=False) for tag in (10, 20)]:
                request.wait()
            return
        for tag in (20, 10):
            sources = set()
            for _ in range(2):
                source = world.recv(large, tag=tag).source
                assert (large == source + tag).all()
                sources.add(source)
            assert sources == {1, 2}

    run(3, body)


def test_a_dropped_request_keeps_its_array_until_it_is_over():
    def body(world):
        data = np.ones(1_000_000)
        if world.rank == 0:
            alive = weakref.ref(data)
            assert not world.all_reduce(data, wait=False).wait(0.01)
            del data
            gc.collect()
            assert alive() is not None
            world.send(b"", 1)
            world.barrier()
            assert alive() is None
        else:
            world.recv(bytearray(), 0)
            world.all_reduce(data)
            assert (data == 2).all()
            world.barrier()

    run(2, body)


def test_calls_of_many_tags_let_go_of_their_arrays_without_a_wait():
    def body(world):
        arrays = [np.ones(1) for _ in range(100)]
        alive = [*map(weakref.ref, arrays)]
        requests = [world.recv(arrays.pop(), 0, tag=tag, wait=False) for tag in range(100)]
        for tag in range(100):
            world.send(np.ones(1), 0, tag=tag)
        while not all(request.done() for request in requests):
            time.sleep(0.001)
        for _ in range(100):
            world.barrier()
        assert [array() for array in alive] == [None] * 100

    run(1, body)


def test_the_clock_of_a_receive_runs_only_during_a_wait(capfd):
    meeting = FORK.Barrier(2)

    def body(world):
        request = world.recv(bytearray(1), 1 - world.rank, wait=False)
        for _ in range(50):
            assert not request.done()
            time.sleep(0.05)
        meeting.wait()
        world.with_timeout(60).barrier()
        meeting.wait()
        if world.rank == 0:
            assert "stall warning" not in capfd.readouterr().err
            with pytest.raises(hccl.Error, match="rank 1") as caught:
                request.wait()
            assert (caught.value.kind, caught.value.ranks) == ("timeout", [1])
            assert "stall warning" in capfd.readouterr().err
        meeting.wait()

    run(2, body, hccl.Config(timeout=2, variables={"HCCL_STALL_WARNING": "1"}))


def test_a_closed_communicator_keeps_no_threads_or_descriptors():
    def body(_):
        def held():
            return sum(len(os.listdir(f"/proc/self/{kind}")) for kind in ("task", "fd"))

        def use():
            with hccl.Communicator.from_env() as world, world.subset([0]) as part:
                return world, part.with_timeout(1), part.barrier(wait=False)

        kept, before = [use()], held()
        kept += [use() for _ in range(10)]
        # Less than one each, since a thread may be listed for a moment after its end.
        assert held() - before < 10
        world, part, request = kept[-1]
        assert (world.rank, world.size, world.lost_ranks(), request.wait()) == (0, 1, [], True)
        with pytest.raises(hccl.Error, match="is closed"):
            part.barrier()
        with pytest.raises(ValueError, match="is closed"):
            world.shrink([])
        world.abort()
        world.close()

    run_ranks(1, body)


def test_a_wait_lets_other_threads_run():
    def body(world):
        if world.rank == 0:
            threading.Timer(0.1, world.send, (b"", 1)).start()
        else:
            world.recv(bytearray(), 0)
        world.barrier()

    run(2, body)


def test_an_interrupted_request_goes_on_but_an_interrupted_call_aborts():
    def body(world):
        if world.rank == 0:
            request = world.barrier(wait=False)
            interrupt_soon()
            with pytest.raises(KeyboardInterrupt):
                request.wait()
            world.send(b"", 1)
            request.wait()
            interrupt_soon()
            with pytest.raises(KeyboardInterrupt):
                world.barrier()
        else:
            world.recv(bytearray(), 0)
            world.barrier()
            with pytest.raises(hccl.Error, match="rank 0 aborted") as caught:
                world.recv(bytearray(), 0)
            assert (caught.value.kind, caught.value.ranks) == ("aborted", [0])

    run(2, body)


def test_joining_can_be_interrupted():
    def body(_):
        interrupt_soon()
        with pytest.raises(KeyboardInterrupt):
            hccl.Communicator(hccl.root_info(), 0, 2)

    run_ranks(1, body)


def test_compression_is_refused_with_strict_mode():
    config = hccl.Config(strict=True, compress="int8")
    with pytest.raises(ValueError, match="HCCL_COMPRESS is int8"):
        hccl.Communicator(hccl.root_info(), 0, 1, config)


def test_a_subset_fails_alone_and_its_error_says_how():
    meeting = FORK.Barrier(3)

    def body(world):
        pair = world.subset([2, 0], hccl.Config(timeout=1)) if world.rank != 1 else None
        if world.rank == 0:
            assert (pair.rank, pair.size) == (1, 2)
            with pytest.raises(hccl.Error, match="Barrier #0") as caught:
                pair.barrier()
            assert (caught.value.kind, caught.value.ranks) == ("timeout", [0])
        meeting.wait()
        world.barrier()
        meeting.wait()
        with pytest.raises(hccl.Error, match="count") as caught:
            world.all_reduce(np.ones(1 + world.rank))
        assert caught.value.kind == "mismatch"

    run(3, body)


def test_a_forked_child_is_refused_and_the_parent_goes_on():
    def body(world):
        request = world.recv(bytearray(1), 1 - world.rank, wait=False)

        def child(_):
            for use in (world.barrier, request.wait, world.close):
                with pytest.raises(ValueError, match="before a fork"):
                    use()

        run_ranks(1, child)
        world.barrier()
        world.send(b"1", 1 - world.rank)
        request.wait()

    run(2, body)


def test_the_survivors_shrink_and_go_on():
    def body(world):
        world.gather(b"1", bytearray(3), root=1)
        if world.rank == 1:
            die()
        with pytest.raises(hccl.Error) as caught:
            world.all_reduce(np.zeros(1))
        assert (caught.value.kind, caught.value.ranks) == ("peer_lost", [1])
        assert world.lost_ranks() == [1]
        with world.shrink([1]) as rest:
            old = np.empty(2, int)
            rest.all_gather(np.array(world.rank), old)
            return old.tolist()

    assert run(3, body, may_die=[1]) == [[0, 2], None, [0, 2]]


def test_the_example_runs():
    command = [sys.executable, "-m", "hccl", "run", "-n", "3", sys.executable]
    assert "mean of 3 ranks: 1.0" in output_of(*command, ROOT / "examples/python/arrays.py")


@pytest.mark.compiles
def test_the_stubs_describe_the_module(tmp_path):
    environment = os.environ | {"MYPYPATH": str(ROOT / "python")}
    # PyO3 lists every name, and only Python 3.12 gives the buffer protocol one.
    allowed = "__all__|ShareableBytes.__(release_)?buffer__"
    # The Cargo feature of this one is off.
    (tmp_path / "allowed").write_text(f"hccl._native.({allowed}|GpuCommunicator)")
    stubtest = [sys.executable, "-m", "mypy.stubtest", "--allowlist=allowed", "hccl._native"]
    output_of(*stubtest, cwd=tmp_path, env=environment, deadline=LONG_DEADLINE)
