"""PyTorch's tensors as the arrays of `hccl.Communicator`."""

import itertools

import pytest
import torch

import hccl
from test_arrays import run

FLOAT8 = {
    torch.float8_e4m3fn: "f8e4m3",
    torch.float8_e4m3fnuz: "f8e4m3fnuz",
    torch.float8_e5m2: "f8e5m2",
    torch.float8_e5m2fnuz: "f8e5m2fnuz",
    torch.float8_e8m0fnu: "f8e8m0",
    torch.uint8: "u8",
}


class Wrapper(torch.Tensor):
    @classmethod
    def __torch_dispatch__(cls, *_, **__):
        raise NotImplementedError


def test_a_tensor_whose_memory_is_not_its_values_is_refused():
    def body(world):
        freed = torch.ones(9)[3:]
        freed.untyped_storage().resize_(0)
        for message, tensor in [
            ("resolve_conj", torch.tensor([1j]).conj()),
            ("resolve_neg", torch.tensor([1j]).conj().imag),
            ("no memory", torch.Tensor._make_wrapper_subclass(Wrapper, (4,), (1,), 0)),
            ("no memory", torch.Tensor._make_wrapper_subclass(Wrapper, (4,), (1,), 3)),
            ("no memory", freed),
        ]:
            with pytest.raises(TypeError, match=f"cannot use data.*{message}"):
                world.all_reduce(tensor)
        world.all_reduce(torch.ones(0))
        world.all_reduce(data := torch.ones(9)[3:])
        assert (data == 2).all()

    run(2, body)


def test_8_bit_floats_keep_their_type():
    def body(world):
        for pair in itertools.combinations(FLOAT8, 2):
            first, second = (torch.ones(1).to(dtype) for dtype in pair)
            with pytest.raises(TypeError, match="give both one type"):
                world.all_gather(first, second)
            message = f"{FLOAT8[pair[0]]} on rank 0"
            data = (first, second)[world.rank]
            with pytest.raises(hccl.Error, match=message) as caught:
                world.subset([0, 1]).all_gather(data, data.new_empty(2))
            assert caught.value.kind == "mismatch"

    run(2, body)


def test_tensors_may_be_strided_and_give_tensors():
    def body(world):
        def same(got, want):
            assert type(got) is torch.Tensor
            torch.testing.assert_close(got, want, rtol=0, atol=0)

        grid = torch.arange(8, dtype=torch.bfloat16).view(2, 4)
        weights = torch.nn.Parameter(grid.clone())
        with torch.device("meta"):
            same(world.all_gather(grid.T), torch.cat([grid.T, grid.T]))
        same(world.all_reduce(weights, in_place=False), 2 * grid)
        same(world.scatter(None if world.rank else grid.T, root=0), grid.T.chunk(2)[world.rank])
        lowest = torch.full_like(grid, -torch.inf)
        same(world.scan(grid, op="max", exclusive=True), grid if world.rank else lowest)
        same(world.scan(grid, op="prod", exclusive=True), grid**world.rank)
        world.all_reduce(grid[:, 1], wait=False).wait()
        assert grid.tolist() == [[0, 2, 2, 3], [4, 10, 6, 7]]
        with pytest.raises(ValueError, match="may overlap"):
            world.all_reduce(torch.ones(1).expand(2))

    run(2, body)


def test_every_pair_of_8_bit_floats_reduces_as_in_pytorch():
    pairs = torch.cartesian_prod(*[torch.arange(256).byte()] * 2).t().contiguous()
    ops = {"sum": torch.add, "prod": torch.mul, "min": torch.minimum, "max": torch.maximum}
    ops["avg"] = lambda first, second: (first + second) / 2

    def body(world):
        for dtype, op in itertools.product([torch.float8_e4m3fn, torch.float8_e5m2], ops):
            exact = ops[op](*pairs.view(dtype).float())
            # Not every version of PyTorch saturates.
            exact = exact.clamp(-448, 448) if dtype == torch.float8_e4m3fn else exact
            world.all_reduce(data := pairs[world.rank].clone().view(dtype), op=op)
            found, expected = data.float(), exact.to(dtype).float()
            torch.testing.assert_close(found, expected, rtol=0, atol=0, equal_nan=True)
            if op != "avg":
                # Rank 0 gets the identity, which leaves any number as it is.
                data = torch.tensor([-448.0, 3, 448]).to(dtype)
                before = world.scan(data.clone(), op=op, exclusive=True).float()
                assert world.rank or ops[op](before, data.float()).equal(data.float())

    run(2, body)


def test_a_scan_of_8_bit_floats_rounds_once():
    def body(world):
        data = torch.tensor([1.0 if world.rank else 16.0]).to(torch.float8_e4m3fn)
        assert world.scan(data).item() == [16, 16, 18][world.rank]

    run(3, body)
