"""What JAX's MPI interface would get wrong is refused. These follow a use of `checks.square`."""

import checks
import jax
import numpy
import pytest
from jax import lax
from jax.sharding import Mesh, NamedSharding
from jax.sharding import PartitionSpec as P

from hccl.jax import _hlo


def notations():
    for text in (
        "{{0,2},{1,3}}",
        "[2,2]<=[2,2]T(1,0)",
        "mesh['a'=2,'b'=2] {'a'}",
        "mesh['a'=4] {'a':(1)2}",
        "mesh['a'=4], device_ids=(0,2,1,3) {'a':(2)2}",
        "mesh['a'=2,'b'=2], device_ids=([2,2]T(1,0)) {'b'}",
    ):
        assert _hlo.replica_groups(f"{text}, dimensions={{0}}") == ((0, 2), (1, 3)), text


def column_sums(order):
    mesh = Mesh(numpy.array(jax.devices())[order], ("data", "model"))
    rows = checks.rows_of("int32")
    sharding = NamedSharding(mesh, P("model"))
    array = jax.make_array_from_callback(rows.shape, sharding, lambda part: rows[part])
    assert numpy.array_equal(array.sum(0), rows.sum(0))


def other_orders():
    refusal = r"as \[\[0, 1\], \[3, 2\]\], and another collective as \[\[0, 1\], \[2, 3\]\]"
    with pytest.raises(NotImplementedError, match=refusal):
        column_sums(numpy.array([[0, 1], [3, 2]]))
    gather = checks.on_ranks(
        lambda row: lax.all_gather(row, "i", axis_index_groups=[[0, 1], [3, 2]]), checks.line()
    )
    with pytest.raises(NotImplementedError, match=refusal):
        gather(checks.spread(checks.rows_of("int32"), checks.line()))
    column_sums(numpy.array([[0, 2], [1, 3]]))
    column_sums(numpy.array([[3, 2], [1, 0]]))


def counts():
    def compile_for(name, length):
        rows = jax.ShapeDtypeStruct((4, length), "int32")
        function = checks.on_ranks(lambda row: checks.OPERATIONS[name][0](row, "i"), checks.line())
        function.lower(rows).compile()

    compile_for("all_gather", 2**31 - 1)
    with pytest.raises(NotImplementedError, match=f"all-reduce has {2**32 + 1} elements"):
        compile_for("psum", 2**32 + 1)
    with pytest.raises(NotImplementedError, match=f"all-to-all has {2**31} bytes"):
        compile_for("all_to_all", 2**31)
