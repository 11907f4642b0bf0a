"""What `hccl.Communicator` makes of several calls or of copies."""

# Closures in loops are called at once.
# ruff: noqa: B023

import array
import itertools
import pickle
import threading
import time
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

import hccl
from ranks import FORK, interrupt_soon
from test_arrays import REDUCTIONS, OnlyDLPack, run, same, values

VIEWS = [
    lambda it: it[:, 1, 2],
    lambda it: it[::-1],
    lambda it: it[:, :, ::2],
    lambda it: it[:, 1:, :3],
    lambda it: it[::-1, ::-1, ::-1],
    lambda it: it[:, None, ::-2, 1:2],
    lambda it: it.transpose(0, 2, 1),
    lambda it: it.T[:3],
]


def refuses(cases):
    for kind, message, call in cases:
        with pytest.raises(kind, match=message):
            call()


def test_a_split_goes_by_color_then_key_then_rank():
    def body(world):
        def members(part):
            return part.all_gather(np.array(world.rank)).tolist()

        rank = world.rank
        assert members(world.split(rank % 2)) == [rank % 2, rank % 2 + 2]
        assert members(world.split(-7, key=np.int8([1, -1, 1, -1][rank]))) == [1, 3, 0, 2]
        assert members(world.split(world.servers[rank])) == [0, 1, 2, 3]
        assert world.split(None) is None
        rest = world.split(None if rank == 1 else 0, key=-rank)
        assert rest is None if rank == 1 else members(rest) == [3, 2, 0]
        if rest:
            assert members(rest.split(rest.rank > 0)) == ([3] if rank == 3 else [2, 0])
        # Equal splits are different communicators, whose calls may come in any order.
        twins = [*enumerate(world.split(0) for _ in range(2))][:: 1 if rank else -1]
        sums = {n: it.all_reduce(np.array(n + 1), in_place=False, wait=False) for n, it in twins}
        assert [sums[n].result() for n in range(2)] == [4, 8]

    run(4, body)


def test_without_out_a_call_returns_a_new_array():
    def body(world):
        rank, counts = world.rank, [8, 0, 16]
        inputs = np.stack([values(rank, 24, "F").reshape(6, 4) for rank in range(3)])
        mine, total, own = inputs[rank].copy(), inputs.sum(0), slice(2 * rank, 2 * rank + 2)
        mine.flags.writeable = False
        uneven = [slice(0, 2), slice(2, 2), slice(2, 6)]
        shares = {"send_counts": counts, "recv_counts": [counts[rank]] * 3}
        diagonal = np.concatenate([inputs[0, :2], inputs[2, 2:]])
        for method, data, options, want in [
            (world.all_reduce, mine, {"in_place": False}, total),
            (world.reduce, mine, {"in_place": False, "root": 1}, total if rank == 1 else None),
            (world.all_gather, mine, {}, inputs.reshape(18, 4)),
            (world.all_gather, mine[None], {}, inputs),
            (world.all_gather, mine.T, {}, inputs.transpose(0, 2, 1).reshape(12, 6)),
            (world.all_gather, mine[:0], {}, mine[:0]),
            (world.all_gather, mine[:, :0], {}, inputs.reshape(18, 4)[:, :0]),
            (world.all_gather, OnlyDLPack(mine), {}, inputs.reshape(18, 4)),
            (world.all_gather, np.int16(rank), {}, np.arange(3, dtype="h")),
            (world.all_gather, array.array("d", [rank]), {}, np.arange(3.0)),
            (world.all_gather, bytes([rank]), {}, np.arange(3, dtype="B")),
            (world.all_gather, mine[uneven[rank]], {"counts": counts}, diagonal),
            (world.gather, mine, {"root": 2}, inputs.reshape(18, 4) if rank == 2 else None),
            (world.reduce_scatter, mine, {}, total[own]),
            (world.reduce_scatter, mine, {"counts": counts}, total[uneven[rank]]),
            (world.all_to_all, mine, {}, inputs[:, own].reshape(6, 4)),
            (world.all_to_all, mine, shares, inputs[:, uneven[rank]].reshape(-1, 4)),
            (world.scan, mine, {}, inputs[: rank + 1].sum(0)),
        ]:
            for got in method(data, **options), method(data, wait=False, **options).result():
                assert type(got) is type(want)
                same(got, want)
        same(world.scatter(mine if rank == 1 else None, root=1), inputs[1, own])
        assert type(world.all_reduce(mine.copy())) is hccl.Request
        assert world.gather(b"1", bytearray(3) if rank == 0 else None, root=0).done()

        data = np.zeros(1)
        with world.capture() as graph:
            gathered = world.all_gather(data)
        data[0] = rank
        graph.replay()
        same(gathered, np.arange(3.0))

    run(3, body)


def test_strided_arrays_go_through_copies():
    def body(world):
        rank, after, before = world.rank, (world.rank + 1) % 3, (world.rank - 1) % 3
        small = itertools.product("?efdD", [(3, 4, 5)], VIEWS)
        # These take several polls, and have rows that are too long to copy whole.
        large = [("q", (3, 40, 700), view) for view in VIEWS[1:4]]
        for turn, (dtype, shape, view) in enumerate([*small, *large]):
            wholes = [values(it, np.prod(shape), dtype).reshape(shape) for it in range(3)]
            inputs, wait = np.stack([*map(view, wholes)]), turn % 2 == 0
            wrap = OnlyDLPack if turn % 3 == 0 else lambda it: it
            mine, total = wrap(view(wholes[rank])), inputs.sum(0, dtype=dtype)

            def check(want, call):
                """All of the array that the view leaves out must stay as it is."""
                got, expected = wholes[rank].copy(), wholes[rank].copy()
                view(expected)[:] = want
                call(wrap(view(got))).wait()
                same(got, expected)

            check(total, lambda out: world.all_reduce(out, wait=wait))
            check(total, lambda out: world.all_reduce(mine, out, wait=wait))
            check(inputs[2], lambda out: world.broadcast(out, root=2, wait=wait))
            check(inputs[:, rank], lambda out: world.all_to_all(mine, out, wait=wait))
            check(inputs[:, 1], lambda out: world.all_gather(inputs[rank, 1:2], out, wait=wait))
            check(inputs[: rank + 1].sum(0, dtype=dtype), lambda out: world.scan(out, out))
            same(world.scatter(mine, root=0), inputs[0, rank : rank + 1])
            sent = world.send(mine, after, wait=False)
            check(inputs[before], lambda out: world.recv(out, wait=wait))
            sent.wait()

        out = np.full(10, -1)
        world.all_gather(np.broadcast_to(rank, rank), out[::2], counts=[0, 1, 2])
        assert out.tolist() == [1, -1, 2, -1, 2, -1, -1, -1, -1, -1]
        world.scatter(np.arange(6) if rank == 1 else None, out[:4:2], root=1)
        assert out[:4].tolist() == [2 * rank, -1, 2 * rank + 1, -1]
        world.reduce(out[:4:2], root=0)
        assert out[:4:2].tolist() == ([6, 9] if rank == 0 else [2 * rank, 2 * rank + 1])

    run(3, body)


def test_copies_keep_their_place_among_calls_and_need_no_wait():
    meeting = FORK.Barrier(2)

    def body(world):
        data = np.ones(100_000)
        if world.rank == 1:
            meeting.wait()
        for part in data, data[::2], data[::-1], data[::4]:
            last = world.all_reduce(part, wait=False)
        if world.rank == 0:
            meeting.wait()
        while not last.done():
            time.sleep(0.001)
        same(data, np.tile([16.0, 4, 8, 4], 25_000))

        # The second receive stays posted past its timeout, behind the first one's copy.
        hasty, grid = world.with_timeout(0.1), np.zeros((2, 2))
        if world.rank == 0:
            requests = [hasty.recv(column, 1, wait=False) for column in grid.T]
            while not requests[0].done():
                time.sleep(0.001)
            time.sleep(0.6)
            assert not requests[1].done()
            meeting.wait()
            while not requests[1].done():
                time.sleep(0.001)
            assert grid.tolist() == [[0, 2], [1, 3]]
        else:
            world.send(np.array([0.0, 1]), 0)
            meeting.wait()
            world.send(np.array([2.0, 3]), 0)
        meeting.wait()

        # A call that fails copies nothing back.
        if world.rank == 0:
            interrupt_soon()
            with pytest.raises(KeyboardInterrupt):
                world.recv(grid[:, 0], 1)
            assert grid.tolist() == [[0, 2], [1, 3]]
        meeting.wait()

    run(2, body)


def test_peers_get_right_results_from_a_rank_whose_replay_has_failed():
    def body(world):
        data = np.arange(100_000)
        calls = [
            (lambda: world.all_reduce(data[::2], in_place=False), 2 * data[::2]),
            (lambda: world.scan(data), 2 * data),
        ]
        if world.rank == 0:
            with world.subset([0]) as alone:
                with world.capture(alone) as graph:
                    alone.recv(bytearray(1), 0)
                for call in graph.replay, *(call for call, _ in calls):
                    with pytest.raises(hccl.Error):
                        call()
        else:
            for call, want in calls:
                same(call(), want)

    run(2, body)


@pytest.mark.parametrize("link", ["auto", "tcp"])
def test_a_scan_reduces_from_left_to_right(link, monkeypatch):
    if link == "tcp":
        monkeypatch.setenv("HCCL_LINK", link)

    def identity(op, dtype):
        if dtype.kind in "bc":
            return op in ("prod", "min", "band")
        ends = np.iinfo(dtype) if dtype.kind in "iu" else None
        least, greatest = (ends.min, ends.max) if ends else (-np.inf, np.inf)
        return {
            "prod": 1,
            "min": greatest,
            "max": least,
            "band": least | greatest if ends else 0,
        }.get(op, 0)

    def body(world):
        def check(inputs, op):
            mine, dtype = inputs[world.rank], inputs.dtype
            first = np.full_like(mine, identity(op, dtype))
            prefixes = [first, *REDUCTIONS[op].accumulate(inputs, dtype=dtype)]
            same(world.scan(mine, op=op), prefixes[world.rank + 1])
            data = mine.copy()
            world.scan(data, data, op=op, exclusive=True, wait=False).wait()
            same(data, prefixes[world.rank])

        for dtype, op in itertools.product(map(np.dtype, "?bHiQefdF"), REDUCTIONS):
            if not ((dtype.kind == "c" and op != "sum") or (dtype.kind == "f" and op[0] == "b")):
                check(np.stack([values(rank, 37, dtype) for rank in range(4)]), op)
        # These sums differ in their last bits with any other order.
        for dtype, count in itertools.product("ef", (0, 1, 4096, 4097, 300_001)):
            check(np.random.default_rng(0).normal(size=(4, count)).astype(dtype), "sum")
        check(np.stack([values(rank, 30_001, "b") for rank in range(4)]), "max")

        odd, data = world.rank % 2, np.ones(30_000, "i")
        for words, call in [
            ("type", lambda part: part.scan(data.view("if"[odd]))),
            ("reduction", lambda part: part.scan(data, op=["sum", "max"][odd])),
            ("operation", lambda part: part.scan(data, exclusive=bool(odd))),
            ("count", lambda part: part.scan(data[odd:])),
        ]:
            with pytest.raises(hccl.Error, match=words) as caught:
                call(part := world.split(0))
            assert caught.value.kind == "mismatch"
            world.barrier()
            part.close()

    run(4, body)


def test_a_sendrecv_waits_for_neither_half_first():
    def body(world):
        rank, after, before = world.rank, (world.rank + 1) % 3, (world.rank - 1) % 3
        for count in 0, 5, 1_000_000:
            data, want = np.arange(count) + rank, np.arange(count) + before
            same(world.sendrecv(data, destination=after, source=before), want)
            same(world.sendrecv(data, destination=rank, source=rank), data)
            tags = {"tag": rank, "recv_tag": before}
            assert (
                world.sendrecv(data, data, destination=after, source=None, **tags).source == before
            )
            same(data, want)

        left, right = rank - 1 if rank else hccl.NO_RANK, rank + 1 if rank < 2 else hccl.NO_RANK
        grid = np.full((2, 4), rank)
        world.sendrecv(grid[:, 1], grid[:, 3], destination=left, source=right)
        world.sendrecv(grid[:, 2], grid[:, 0], destination=right, source=left)
        assert grid.tolist() == [[max(rank - 1, 0), rank, rank, min(rank + 1, 2)]] * 2
        assert world.sendrecv(grid, destination=hccl.NO_RANK, source=hccl.NO_RANK) is None

    run(3, body)


def test_a_refused_call_has_no_effect():
    def body(world):
        data, frozen = np.ones((3, 2)), np.broadcast_to(1.0, 6)
        repeated = np.lib.stride_tricks.as_strided(data, (2, 2), (8, 8))
        huge, reserved = np.broadcast_to(1.0, 1 << 59), 0x9E3779 << 40
        pair = {"destination": 1, "source": 1}
        bad = [
            (ValueError, "data may overlap", lambda: world.all_reduce(repeated)),
            (ValueError, "out is read-only", lambda: world.all_reduce(data.T, frozen)),
            (ValueError, "has 3 elements", lambda: world.all_reduce(data.T, data[:, 0])),
            (ValueError, "root is 2", lambda: world.reduce(np.ones(99_999)[::2], root=2)),
            (MemoryError, "bytes", lambda: world.send(huge, 1)),
            (ValueError, "has 3 rows", lambda: world.reduce_scatter(data)),
            (ValueError, "has 3 rows", lambda: world.all_to_all(data)),
            (ValueError, "has 3 rows", lambda: world.scatter(data, root=0)),
            (ValueError, "rows of 2", lambda: world.reduce_scatter(data, counts=[2, 3])),
            (ValueError, "has 0 counts", lambda: world.reduce_scatter(data, counts=[])),
            (ValueError, "learn its shape", lambda: world.scatter(None, root=1, wait=False)),
            (ValueError, "no avg", lambda: world.scan(data, op="avg")),
            (ValueError, "differ in length", lambda: world.scan(data, data[0])),
            (ValueError, "source is 2", lambda: world.sendrecv(data, destination=1, source=2)),
            (ValueError, "destination is 2", lambda: world.sendrecv(data, destination=2, source=1)),
            (ValueError, "reserved", lambda: world.sendrecv(data, **pair, recv_tag=reserved)),
            (ValueError, "read-only", lambda: world.sendrecv(data, frozen, **pair)),
            (TypeError, "integer", lambda: world.split("red")),
            (ValueError, "root is 2", lambda: world.pickled.gather(0, root=2)),
            (ValueError, "are 1 objects", lambda: world.pickled.scatter([0], root=0)),
            (ValueError, "are 3 objects", lambda: world.pickled.all_to_all("abc")),
            (ValueError, "op is 'mean'", lambda: world.pickled.all_reduce(0, op="mean")),
            (ValueError, "destination is 2", lambda: world.pickled.send(bytes(999), 2)),
            (ValueError, "source is 2", lambda: world.pickled.sendrecv(0, destination=1, source=2)),
        ]
        uncapturable = [
            ("not contiguous", lambda: world.all_reduce(data.T)),
            ("not contiguous", lambda: world.sendrecv(+data, data.T, **pair)),
            ("overlap", lambda: world.sendrecv(data, data, **pair)),
            ("any rank", lambda: world.sendrecv(data, destination=1, source=None)),
            ("a scan", lambda: world.scan(data)),
            ("a split", lambda: world.split(0)),
            ("a scatter", lambda: world.scatter(None, root=1)),
            ("objects", lambda: world.pickled.all_gather(0)),
        ]
        peer = 1 - world.rank
        with world.capture() as graph:
            if world.rank == 0:
                refuses((ValueError, f"cannot hold.*{words}", it) for words, it in uncapturable)
            theirs = world.sendrecv(data, destination=peer, source=peer)
        if world.rank == 0:
            refuses(bad)
        graph.replay()
        same(theirs, np.ones((3, 2)))
        assert world.pickled.sendrecv(world.rank, destination=peer, source=peer) == peer
        same(world.all_reduce(data, in_place=False), np.full((3, 2), 2.0))

    run(2, body)


class Unloadable:
    def __reduce__(self):
        return int, ("no number",)


@pytest.mark.parametrize("link", ["auto", "tcp"])
def test_objects(link, monkeypatch):
    if link == "tcp":
        monkeypatch.setenv("HCCL_LINK", link)

    def body(world):
        rank, after, before = world.rank, (world.rank + 1) % 3, (world.rank - 1) % 3
        pickled = world.pickled
        objects = [None, {"text": "é" * 400_000}, [1.5, (2,)]]
        mine = objects[rank]
        for root in range(3):
            assert pickled.broadcast(mine, root=root) == objects[root]
            assert pickled.gather(mine, root=root) == (objects if rank == root else None)
            assert pickled.scatter(iter(objects) if rank == root else None, root=root) == mine
        assert pickled.all_gather(mine) == objects
        assert pickled.all_to_all((rank, it) for it in objects) == [(it, mine) for it in range(3)]
        assert pickled.all_reduce([rank]) == [0, 1, 2]
        assert pickled.all_reduce((-abs(rank - 1), rank), op="max") == (0, 1)
        assert pickled.reduce(rank, root=2, op="({}{})".format) == [None, None, "((01)2)"][rank]
        assert pickled.scan(str(rank)) == "012"[: rank + 1]
        assert pickled.scan(rank + 2, op="prod", exclusive=True) == [None, 2, 6][rank]
        assert pickled.sendrecv(0, destination=hccl.NO_RANK, source=hccl.NO_RANK) is None
        # Pickles on both sides of what fits in the first message.
        for length in *range(475, 490), 3_000_000:
            got = pickled.sendrecv(bytes([rank]) * length, destination=after, source=before)
            assert got == bytes([before]) * length
        request = pickled.send(mine, 0, tag=7, wait=False)
        if rank == 0:
            got = dict(reversed(pickled.recv_from(tag=7)) for _ in range(3))
            assert got == dict(enumerate(objects))
        request.wait()

        bad = threading.Lock() if rank == 1 else rank
        calls = [
            lambda: pickled.broadcast(bad, root=1),
            lambda: pickled.gather(bad, root=0),
            lambda: pickled.all_gather(bad),
            lambda: pickled.scatter([0, 1, bad], root=1),
            lambda: pickled.all_to_all([bad, 1, 2]),
            lambda: pickled.scan(bad),
        ]
        if rank > 0:
            calls.append(lambda: pickled.send(bad, 2) if rank == 1 else pickled.recv(1))
            calls.append(lambda: pickled.sendrecv(bad, destination=3 - rank, source=3 - rank))
        refuses((pickle.PicklingError, "rank 1 cannot pickle.*_thread.lock", it) for it in calls)
        refuses([(ValueError, "no number", lambda: pickled.all_gather(Unloadable()))])
        # An array is not unpickled, even if it is as long as an object's first message.
        sent = world.send(pickle.dumps(Unloadable()).ljust(512), after, wait=False)
        refuses([(pickle.UnpicklingError, "sent an array", lambda: pickled.recv(before))])
        sent.wait()
        with pytest.raises(ValueError, match="reserved"):
            pickled.sendrecv("stale", destination=after, source=before, recv_tag=0x9E3779 << 40)
        assert pickled.sendrecv(rank, destination=after, source=before) == before

    run(3, body)


def test_the_rules_for_threads():
    def body(world):
        peer, parts = 1 - world.rank, [world.split(0) for _ in range(3)]

        def work(thread):
            for turn in range(30):
                data = np.full(1 + 999 * turn, thread + turn)
                same(parts[thread].all_reduce(data, in_place=False), 2 * data)
                same(world.sendrecv(data, destination=peer, source=peer, tag=1 + thread), data)
                assert (
                    world.pickled.sendrecv(turn, destination=peer, source=peer, tag=4 + thread)
                    == turn
                )
                world.pickled.send((thread, turn, bytes(1000 + thread)), peer)

        with ThreadPoolExecutor(4) as pool:
            workers = [pool.submit(work, thread) for thread in range(3)]
            got = [world.pickled.recv(peer)[:2] for _ in range(90)]
            assert sorted(got, key=lambda it: it[0]) == [*itertools.product(range(3), range(30))]
            for worker in workers:
                worker.result()

            request = world.all_gather(np.array(world.rank), wait=False)
            for waiter in [pool.submit(request.result) for _ in range(3)]:
                assert waiter.result().tolist() == [0, 1]

            data = np.ones(1)
            with world.capture() as graph:
                pool.submit(world.all_reduce, data).result()
            assert data == 1
            graph.replay()
            assert data == 2

            waiters = [pool.submit(part.recv, data, world.rank) for part in parts[:2]]
            time.sleep(0.05)
            parts[0].abort()
            parts[1].close()
            assert [type(waiter.exception()) for waiter in waiters] == [hccl.Error] * 2

    run(2, body)
