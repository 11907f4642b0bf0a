"""Collectives on four processes, against what one process computes."""

import runpy
from pathlib import Path

import jax
import jax.numpy as jnp
import numpy
from jax import lax
from jax.sharding import Mesh, NamedSharding
from jax.sharding import PartitionSpec as P

EXAMPLE = Path(__file__).parents[3] / "examples/python/jax_training.py"
# The second is what a function raises that has run before.
FAILURES = jax.errors.JaxRuntimeError, ValueError


def line(devices=None):
    return Mesh(numpy.array(devices or jax.devices()), ("i",))


def square():
    return Mesh(numpy.array(jax.devices()).reshape(2, 2), ("data", "model"))


def spread(rows, mesh):
    sharding = NamedSharding(mesh, P(mesh.axis_names))
    return jax.make_array_from_callback(rows.shape, sharding, lambda part: rows[part])


def on_ranks(function, mesh):
    """Each rank applies `function` to its row of each array."""

    def on_row(rows):
        return jax.tree.map(lambda it: it[None], function(jax.tree.map(lambda it: it[0], rows)))

    whole = P(mesh.axis_names)
    return jax.jit(jax.shard_map(on_row, mesh=mesh, in_specs=whole, out_specs=whole))


def own_row(array):
    return numpy.asarray(array.addressable_data(0))[0]


def rows_of(dtype, length=8):
    """Small whole numbers, so that every order of summing gives the same."""
    real, imaginary = numpy.random.default_rng(length).integers(-2, 3, (2, 4, length))
    return (real + 1j * imaginary if "complex" in dtype else real).astype(jnp.dtype(dtype))


def blocks(row, axis):
    return row.reshape(lax.axis_size(axis), -1)


def ring(axis):
    return [(it, (it + 1) % lax.axis_size(axis)) for it in range(lax.axis_size(axis))]


def total(rows):
    return rows.sum(0, "int32" if rows.dtype == bool else rows.dtype)


# Each on a rank's row, and then for rank `me` in one process that has all rows.
OPERATIONS = {
    "psum": (lax.psum, lambda rows, me: total(rows)),
    "pmax": (lax.pmax, lambda rows, me: rows.max(0)),
    "pmin": (lax.pmin, lambda rows, me: rows.min(0)),
    "all_gather": (lax.all_gather, lambda rows, me: rows),
    "psum_scatter": (
        lambda row, axis: lax.psum_scatter(blocks(row, axis), axis),
        lambda rows, me: total(rows).reshape(len(rows), -1)[me],
    ),
    "all_to_all": (
        lambda row, axis: lax.all_to_all(blocks(row, axis), axis, 0, 0),
        lambda rows, me: rows.reshape(len(rows), len(rows), -1)[:, me],
    ),
    "ppermute": (
        lambda row, axis: lax.ppermute(row, axis, ring(axis)),
        lambda rows, me: rows[me - 1],
    ),
}


def collectives(names, mesh=None, length=8):
    """`names` has each dtype's operations. They run over each axis, in one computation."""
    mesh = mesh or line()
    cases = [(axis, it, name) for axis in mesh.axis_names for it in names for name in names[it]]

    def function(rows):
        return [OPERATIONS[name][0](rows[dtype], axis) for axis, dtype, name in cases]

    arrays = {dtype: rows_of(dtype, length) for dtype in names}
    results = on_ranks(function, mesh)({dtype: spread(arrays[dtype], mesh) for dtype in names})
    place = numpy.unravel_index(jax.process_index(), mesh.devices.shape)
    place = dict(zip(mesh.axis_names, place, strict=True))
    for (axis, dtype, name), result in zip(cases, results, strict=True):
        group = tuple(slice(None) if other == axis else at for other, at in place.items())
        rows = arrays[dtype].reshape(*mesh.devices.shape, -1)[group]
        own, expected = own_row(result), OPERATIONS[name][1](rows, place[axis])
        assert own.dtype == expected.dtype, (axis, dtype, name, own.dtype)
        assert numpy.array_equal(own, expected), (axis, dtype, name, own, expected)


def partial_permutation():
    """Place 0 only sends, 1 only receives, 2 keeps its own, and 3 does nothing."""
    mesh, rows = line(jax.devices()[::-1]), rows_of("int32")
    permute = on_ranks(lambda row: lax.ppermute(row, "i", [(0, 1), (2, 2)]), mesh)
    expected = [0 * rows[0], rows[0], rows[2], 0 * rows[0]][3 - jax.process_index()]
    assert numpy.array_equal(own_row(permute(spread(rows, mesh))), expected)


def products():
    arrays = [rows_of(dtype) for dtype in ("int32", "complex64", "complex128")]
    multiply = jax.jit(lambda arrays: [it.prod(0) for it in arrays])
    for result, rows in zip(multiply([spread(it, line()) for it in arrays]), arrays, strict=True):
        assert numpy.array_equal(result, rows.prod(0))


def training():
    train = runpy.run_path(EXAMPLE)["train"]
    one_device = Mesh(numpy.array([jax.local_devices()]), square().axis_names)
    sharded, alone = train(square(), 5), train(one_device, 5)
    assert numpy.allclose(sharded, alone, rtol=1e-5), (sharded, alone)
    assert sharded[-1] < sharded[0]
