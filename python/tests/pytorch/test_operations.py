"""The values that every operation gives."""

import functools
import itertools

import pytest
import torch
import torch.distributed as dist
from torch.distributed import DistBackendError, ReduceOp

from .groups import needs_torch, on_ranks, run_group, same

pytestmark = pytest.mark.filterwarnings("ignore::FutureWarning", "ignore:ComplexHalf")

RANKS = range(3)
INTEGERS = [getattr(torch, f"{sign}int{bits}") for sign in ("", "u") for bits in (8, 16, 32, 64)]
FLOATS = [torch.float16, torch.bfloat16, torch.float32, torch.float64]
FLOATS += [torch.float8_e4m3fn, torch.float8_e5m2, torch.float8_e4m3fnuz, torch.float8_e5m2fnuz]
COMPLEX = [torch.complex32, torch.complex64, torch.complex128]
DTYPES = [torch.bool, *INTEGERS, *FLOATS, *COMPLEX]

LAYOUTS = {
    "plain": lambda tensor: tensor.clone(),
    "transposed": lambda tensor: tensor.t().clone(memory_format=torch.contiguous_format).t(),
    "with gaps": lambda tensor: torch.stack([tensor, tensor], -1)[..., 1],
}


def values(seed, shape, dtype=torch.float32):
    real, imaginary = torch.randint(3, (2, *shape), generator=torch.Generator().manual_seed(seed))
    return (real + 1j * imaginary if dtype.is_complex else real).to(dtype)


def widen(tensor):
    """To a type that has all arithmetic."""
    if tensor.is_complex():
        return tensor.to(torch.complex128)
    return tensor.double() if tensor.is_floating_point() else tensor.long()


def check_movement(rank, dtype, layout, rows, async_op):
    def part(sender, receiver, rows=rows):
        return values(3 * sender + receiver, (rows, 2), dtype)

    def blank(rows=rows):
        return layout(torch.ones(rows, 2).to(dtype))

    def call(function, *arguments, **options):
        work = function(*arguments, async_op=async_op, **options)
        assert work.wait() if async_op else work is None

    def check(got, want):
        got, want = ([it] if isinstance(it, torch.Tensor) else it for it in (got, want))
        same(torch.cat([*map(widen, got)]), torch.cat([*map(widen, want)]))

    mine, everyones = layout(part(rank, 0)), [part(sender, 0) for sender in RANKS]
    sent = [part(rank, receiver) for receiver in RANKS]
    received = [part(sender, rank) for sender in RANKS]

    call(dist.broadcast, out := mine if rank == 1 else blank(), 1)
    check(out, part(1, 0))
    call(dist.all_gather, outs := [blank() for _ in RANKS], mine)
    check(outs, everyones)
    call(dist.all_gather_into_tensor, out := blank(3 * rows), mine)
    check(out, everyones)
    call(dist.gather, mine, outs := [blank() for _ in RANKS] if rank == 2 else None, 2)
    if rank == 2:
        check(outs, everyones)
    call(dist.scatter, out := blank(), [*map(layout, sent)] if rank == 1 else None, 1)
    check(out, part(1, rank))
    call(dist.all_to_all, outs := [blank() for _ in RANKS], [*map(layout, sent)])
    check(outs, received)
    call(dist.all_to_all_single, out := blank(3 * rows), layout(torch.cat(sent)))
    check(out, received)

    sent = [part(rank, receiver, rows * (2 * rank + receiver)) for receiver in RANKS]
    received = [part(sender, rank, rows * (2 * sender + rank)) for sender in RANKS]
    call(dist.all_to_all, outs := [blank(len(it)) for it in received], [*map(layout, sent)])
    check(outs, received)
    splits = [[*map(len, side)] for side in (received, sent)]
    call(dist.all_to_all_single, out := blank(sum(splits[0])), layout(torch.cat(sent)), *splits)
    check(out, received)
    call(
        dist.all_gather,
        outs := [blank(rows * it) for it in RANKS],
        layout(part(rank, 0, rows * rank)),
    )
    check(outs, [part(sender, 0, rows * sender) for sender in RANKS])

    sending = dist.isend(mine, (rank + 1) % 3)
    dist.recv(out := blank(), (rank - 1) % 3)
    sending.wait()
    check(out, everyones[rank - 1])


def check_reduction(rank, dtype, layout, rows, op, combine):
    inputs = [values(sender, (3 * rows, 2), dtype) for sender in RANKS]
    total = functools.reduce(combine, map(widen, inputs))
    if op == ReduceOp.AVG:
        total = total // 3 if dtype in INTEGERS else total / 3
    total, mine = total.to(dtype), inputs[rank]

    def check(got, want):
        tolerance = 1e-3 if op == ReduceOp.AVG and dtype.is_complex else 0
        torch.testing.assert_close(widen(got), widen(want), rtol=tolerance, atol=0)

    dist.all_reduce(out := layout(mine), op)
    check(out, total)
    dist.reduce(out := layout(mine), 1, op, async_op=True).wait()
    check(out, total if rank == 1 else mine)
    dist.reduce_scatter_tensor(out := layout(mine[:rows]), layout(mine), op)
    check(out, total[rank * rows :][:rows])
    for splits in ([rows] * 3, [0, rows, 2 * rows]):
        parts = [layout(part) for part in mine.split(splits)]
        dist.reduce_scatter(out := layout(mine[: splits[rank]]), parts, op)
        check(out, total.split(splits)[rank])
    dist.all_reduce_coalesced(outs := [layout(mine), layout(mine[:rows])], op)
    check(outs[0], total)
    check(outs[1], total[:rows])


def reductions(dtype):
    yield ReduceOp.SUM, torch.add
    if dtype != torch.bool:
        yield ReduceOp.AVG, torch.add
    if not dtype.is_complex:
        yield ReduceOp.PRODUCT, torch.mul
        yield from ((ReduceOp.MIN, torch.minimum), (ReduceOp.MAX, torch.maximum))
    if dtype in (torch.bool, *INTEGERS):
        yield from ((ReduceOp.BAND, torch.bitwise_and), (ReduceOp.BOR, torch.bitwise_or))
        yield ReduceOp.BXOR, torch.bitwise_xor


@on_ranks(3)
def test_every_type_moves_and_reduces(rank):
    for dtype, layout in itertools.product(DTYPES, ("plain", "with gaps")):
        for async_op in (False, True):
            check_movement(rank, dtype, LAYOUTS[layout], 5, async_op)
        for op, combine in reductions(dtype):
            check_reduction(rank, dtype, LAYOUTS[layout], 5, op, combine)


@on_ranks(3)
def test_every_layout_and_size(rank):
    for layout, rows in itertools.product(LAYOUTS.values(), (0, 1, 20_001)):
        for async_op in (False, True):
            check_movement(rank, torch.float32, layout, rows, async_op)
        check_reduction(rank, torch.float32, layout, rows, ReduceOp.SUM, torch.add)


def test_a_group_of_one_rank():
    def body(_):
        dist.all_reduce(data := torch.ones(3), ReduceOp.AVG)
        dist.all_to_all_single(out := torch.zeros(3), data)
        dist.barrier()
        return out

    same(run_group(1, body), [torch.ones(3)])


@on_ranks(2)
def test_odd_tensors(rank):
    dist.all_reduce(scalar := torch.tensor(1.5))
    assert scalar == 3

    weight = torch.nn.Parameter(torch.ones(2, 3).t())
    dist.all_reduce(weight)
    assert (weight == 2).all()

    with torch.inference_mode():
        work = dist.all_reduce(inferred := torch.ones(2, 3).t(), async_op=True)
    work.get_future().wait()
    assert (inferred == 2).all()

    dist.all_gather_into_tensor(out := torch.empty(4), torch.tensor([1.0 + rank]).expand(2))
    assert out.tolist() == [1, 1, 2, 2]

    dist.reduce_scatter_tensor(out := torch.empty(1) * 1j, torch.tensor([1j, 2j]).conj())
    assert out == -2j * (rank + 1)

    dist.all_gather_into_tensor(out := torch.empty(2), torch.tensor([1j + rank * 1j]).conj().imag)
    assert out.tolist() == [-1, -2]

    with torch.device("meta"):
        dist.all_gather(outs := [scalar.clone(), scalar.clone()], scalar + rank)
    assert [out.item() for out in outs] == [3, 4]


@on_ranks(2)
def test_tensors_need_no_alignment(rank):
    def shifted(tensor):
        memory = torch.frombuffer(bytearray(2 + tensor.nbytes), dtype=tensor.dtype, offset=2)
        return memory.copy_(tensor)

    for count in (3, 100_000):
        mine = torch.arange(1.0 * count) + rank
        dist.all_reduce(data := shifted(mine))
        same(data, 2 * (mine - rank) + 1)
        dist.broadcast(data := shifted(mine), 1, async_op=True).wait()
        same(data, mine - rank + 1)
        dist.all_gather(outs := [shifted(mine), shifted(mine)], shifted(mine))
        same(outs, [mine - rank, mine - rank + 1])


@on_ranks(2)
def test_an_integer_average_does_not_wrap(rank):
    dist.all_reduce(data := torch.tensor([120 - 20 * rank], dtype=torch.int8), ReduceOp.AVG)
    assert data == 110


@on_ranks(2)
def test_tensors_that_share_memory_are_each_summed_once(rank):
    for rows, async_op in itertools.product((2, 400), (False, True)):
        for views in (
            lambda it: [it, it],
            lambda it: [it[1:], it.t(), it[0]],
            lambda it: [it[:1], it[1:], it[-1, 1:]],
        ):
            data = torch.full((rows, rows), 1.0 + rank)
            if work := dist.all_reduce_coalesced(views(data), async_op=async_op):
                work.wait()
            assert (data == 3).all()


def test_autograd_hears_of_the_same_writes_as_with_gloo():
    def body(rank):
        ones, heard = torch.ones, {}
        calls = {
            "all_reduce": dist.all_reduce,
            "coalesced": lambda it, **how: dist.all_reduce_coalesced([it], **how),
            "large": lambda it, **how: dist.all_reduce_coalesced([it, ones(100_000)], **how),
            "reduce": lambda it, **how: dist.reduce(it, 0, **how),
            "broadcast": lambda it, **how: dist.broadcast(it, 0, **how),
            "all_gather": lambda it, **how: dist.all_gather([it, ones(2)], ones(2), **how),
            "into_tensor": lambda it, **how: dist.all_gather_into_tensor(it, ones(1), **how),
            "gather": lambda it, **how: dist.gather(it, [it, +it] if rank else None, 1, **how),
            "scatter": lambda it, **how: dist.scatter(it, [+it] * 2 if rank else None, 1, **how),
            "reduce_scatter": lambda it, **how: dist.reduce_scatter(it, [ones(2)] * 2, **how),
            "from_tensor": lambda it, **how: dist.reduce_scatter_tensor(it, ones(4), **how),
            "all_to_all": lambda it, **how: dist.all_to_all([it, ones(2)], [ones(2)] * 2, **how),
            "single": lambda it, **how: dist.all_to_all_single(it, ones(2), **how),
        }
        for name, async_op in itertools.product(calls, (False, True)):
            saved = ones(2)
            loss = (ones(2, requires_grad=True) * saved).sum()
            if work := calls[name](saved, async_op=async_op):
                work.wait()
            try:
                loss.backward()
            except RuntimeError as error:
                heard[name, async_op] = "modified by an inplace operation" in str(error)
        return heard

    ours = run_group(2, body)
    assert ours[0]["into_tensor", False]
    assert ours == run_group(2, body, "gloo")


@on_ranks(2)
def test_types_without_arithmetic_move(rank):
    for dtype in (torch.float8_e8m0fnu, torch.float4_e2m1fn_x2, torch.uint4):
        mine, out = torch.full((2,), rank + 1).byte(), torch.zeros(4).byte()
        dist.all_gather_into_tensor(out.view(dtype), mine.view(dtype))
        assert out.tolist() == [1, 1, 2, 2]
        dist.broadcast(mine.view(dtype), 1)
        assert mine.tolist() == [2, 2]


@on_ranks(2)
def test_inputs_may_overlap_outputs(rank):
    for start in range(3):
        data = torch.arange(4.0) + rank
        dist.reduce_scatter_tensor(data[start : start + 2], data)
        assert data[start : start + 2].tolist() == [4 * rank + 1, 4 * rank + 3]
        data = torch.arange(4.0) + rank
        dist.all_gather_into_tensor(data, data[start : start + 2])
        assert (data - start).tolist() == [0, 1, 1, 2]
    data = torch.arange(4.0) + 10 * rank
    dist.all_to_all_single(data, data)
    assert (data - 2 * rank).tolist() == [0, 1, 10, 11]


@on_ranks(2)
def test_premultiplied_sums(rank):
    for factor in (0.5, torch.tensor([0.5])):
        op, data = dist._make_nccl_premul_sum(factor), torch.tensor([2.0, 4.0]) * (rank + 1)
        dist.reduce_scatter_tensor(out := torch.empty(1), data, op)
        assert out == 3 * (rank + 1)
        dist.all_reduce(data, op)
        assert data.tolist() == [3, 6]
        dist.all_reduce(data := torch.full((2,), 3.0).to(torch.float8_e4m3fn), op)
        assert data.tolist() == [3, 3]


@on_ranks(3)
def test_sparse_tensors_are_summed(rank):
    dense = [values(sender, (7, 4)) * sender for sender in RANKS]
    for sparse_dim in (1, 2):
        dist.all_reduce(data := dense[rank].to_sparse(sparse_dim))
        same(data.to_dense(), sum(dense))
    with pytest.raises(DistBackendError, match="use SUM"):
        dist.all_reduce(data, ReduceOp.MAX)
    with pytest.raises(DistBackendError, match="another shape"):
        dist.all_reduce(torch.ones(1 + rank).to_sparse())
    with pytest.raises(RuntimeError, match=r"(?i)sparse"):
        dist.broadcast(data, 0)


@on_ranks(3)
def test_objects(rank):
    dist.all_gather_object(outs := [None] * 3, "x" * rank)
    assert outs == ["", "x", "xx"]
    dist.gather_object({rank}, outs := [None] * 3 if rank == 1 else None, 1)
    assert outs == ([{0}, {1}, {2}] if rank == 1 else None)
    dist.broadcast_object_list(outs := [rank, [rank]], 2)
    assert outs == [2, [2]]
    dist.scatter_object_list(outs := [None], ["a", ["b"], 3], 0)
    assert outs == [["a", ["b"], 3][rank]]
    if rank == 0:
        dist.send_object_list([{"to": 2}], 2)
    elif rank == 2:
        assert dist.recv_object_list(outs := [None], 0) == 0
        assert outs == [{"to": 2}]


@on_ranks(2)
def test_coalescing(rank):
    for device, async_ops in itertools.product((None, torch.device("cpu")), (False, True)):
        data = [torch.full((2, 3), 1.0 + rank).t(), torch.full((100_000,), 1 + rank)]
        with dist._coalescing_manager(None, device, async_ops) as calls:
            for tensor in data:
                dist.all_reduce(tensor)
        calls.wait()
        assert all((tensor == 3).all() for tensor in data)

        wholes, parts = [torch.empty(2), torch.empty(4)], [torch.ones(1), torch.ones(2)]
        with dist._coalescing_manager(None, device, async_ops) as calls:
            for whole, part in zip(wholes, parts, strict=True):
                dist.all_gather_into_tensor(whole, part * rank)
        calls.wait()
        assert [whole.tolist() for whole in wholes] == [[0, 1], [0, 0, 1, 1]]
        with dist._coalescing_manager(None, device, async_ops) as calls:
            for whole, part in zip(wholes, parts, strict=True):
                dist.reduce_scatter_tensor(part, whole)
        calls.wait()
        assert [part.tolist() for part in parts] == [[2 * rank], [2 * rank] * 2]

    outs = [[torch.empty(1), torch.empty(2)] for _ in range(2)]
    dist.all_gather_coalesced(outs, [torch.full((1,), 1.0 * rank), torch.full((2,), 5.0 + rank)])
    assert [torch.cat(parts).tolist() for parts in outs] == [[0, 5, 5], [1, 6, 6]]


@needs_torch(2, 16)
@on_ranks(2)
def test_gathering_into_one_tensor(rank):
    for out in (torch.tensor([7, 7]), torch.full((4,), 7)[::2]):
        dist.gather_single(torch.tensor([rank]), out, 1)
        assert out.tolist() == ([0, 1] if rank == 1 else [7, 7])


@on_ranks(3)
def test_tags_match_out_of_order(rank):
    tags, peers = [3, -1, 0, 2**31 - 1], [peer for peer in RANKS if peer != rank]
    for count in (1, 300_000):
        outs = {(peer, tag): torch.empty(count).long() for peer in peers for tag in tags[::-1]}
        sends = [
            dist.P2POp(dist.isend, torch.full((count,), tag + rank), peer, tag=tag)
            for tag, peer in itertools.product(tags, peers)
        ]
        receives = [dist.P2POp(dist.irecv, out, peer, tag=tag) for (peer, tag), out in outs.items()]
        for work in dist.batch_isend_irecv(sends + receives):
            work.wait()
        assert all((out == peer + tag).all() for (peer, tag), out in outs.items())


@pytest.mark.skipif(
    torch.__version__.startswith(("2.14.", "2.15.")), reason="PyTorch never asks for the source"
)
@on_ranks(4)
def test_receiving_from_any_source_of_a_subgroup(rank):
    group, data = dist.new_group([1, 2, 3]), torch.tensor([rank])
    if rank == 2:
        assert {(dist.recv(data, group=group, tag=5), data.item()) for _ in range(2)} == {
            (1, 1),
            (3, 3),
        }
    elif rank > 0:
        dist.send(data, 2, group, tag=5)


@pytest.mark.parametrize("default", ["hccl", "cpu:hccl", "gloo"])
def test_subgroups(default):
    def body(rank):
        for members in ([0, 1], [1, 2], [0, 1], [2]):
            group = dist.new_group(members, backend="hccl")
            if rank in members:
                dist.all_reduce(data := torch.tensor([10**rank]), group=group)
                assert data == sum(10**member for member in members)
                dist.destroy_process_group(group)
        if rank > 0:
            group = dist.new_group([1, 2], backend="hccl", use_local_synchronization=True)
            dist.broadcast(data := torch.tensor([rank]), 2, group)
            assert data == 2
        dist.barrier()

    run_group(3, body, default)


@needs_torch(2, 16)
def test_splitting():
    def body(rank):
        group = dist.split_group(split_ranks=[[0, 2], [3]])
        if rank == 1:
            assert group == dist.GroupMember.NON_GROUP_MEMBER
        else:
            dist.all_reduce(data := torch.tensor([10**rank]), group=group)
            assert data == (1000 if rank == 3 else 101)
        dist.barrier(dist.new_group([0, 1]))

    for options in ({}, {"device_id": torch.device("cpu", 0)}):
        run_group(4, body, **options)


@on_ranks(2)
def test_a_bad_argument_is_named_and_costs_nothing(rank):
    ones = torch.ones
    for message, call in [
        ("band does not apply to float32", lambda: dist.all_reduce(ones(2), ReduceOp.BAND)),
        ("avg does not apply to bool", lambda: dist.all_reduce(ones(2).bool(), ReduceOp.AVG)),
        ("has 3 elements", lambda: dist.all_gather_into_tensor(ones(3), ones(2))),
        ("float32 but out int64", lambda: dist.all_gather_into_tensor(ones(2).long(), ones(1))),
        ("one for each of 2 ranks", lambda: dist.all_gather([ones(1)], ones(1))),
        ("one size", lambda: dist.gather(ones(1), [ones(1), ones(2)], 0)),
        ("cannot be split", lambda: dist.all_to_all_single(ones(2), ones(2), [1, 1], [1, 2])),
        ("3 rows cannot", lambda: dist.all_to_all_single(ones(3, 2), ones(3, 2))),
        ("(?i)bit types[^\n]*$", lambda: dist.broadcast(ones(1).half().view(torch.bits16), 0)),
        ("root is 5", lambda: dist.broadcast(ones(1), group_src=5)),
    ]:
        if rank == 0:
            with pytest.raises(DistBackendError, match=message) as caught:
                call()
            assert isinstance(caught.value, ValueError)
    dist.all_reduce(data := ones(1))
    assert data == 2
