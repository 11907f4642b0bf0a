"""Gradients, against TensorFlow's own of the same computation on all ranks' inputs in one place."""

import numpy as np
import pytest
import tensorflow as tf

from hccl.manage.api import create_group
from npu_bridge.hccl import hccl_ops

from .harness import MODES, eagerly, in_session, job, v1

#: A row for each rank. Columns have ties, and one, two or no zeroes.
INPUTS = np.float64([[1, 0, 0, 5, -2, 3], [2, 4, 0, 5, 7, -1], [3, -1, 6, 5, 7, -1]])
MATRIX = np.array([[1, 0, 3], [2, 2, 0], [0, 4, 1]])
#: Rank 0's blocks overlap, and leave some of its elements out.
STARTS = np.array([[2, 0, 1], [4, 0, 6], [0, 1, 5]])
REDUCTIONS = {
    "sum": tf.reduce_sum,
    "prod": tf.reduce_prod,
    "max": tf.reduce_max,
    "min": tf.reduce_min,
}
ROOT = 1


def distributed(ours, rank, group):
    """Each op's result on this rank."""
    results = {}
    for name in REDUCTIONS:
        results[f"allreduce {name}"] = hccl_ops.allreduce(ours, name, group=group)
        results[f"reduce {name}"] = hccl_ops.reduce(ours, name, ROOT, group=group)
        results[f"reduce_scatter {name}"] = hccl_ops.reduce_scatter(ours, name, 3, group)
    results["allgather"] = hccl_ops.allgather(ours, 3, group)
    results["sparse"] = tf.gather(hccl_ops.allreduce(ours, "sum", group=group), [rank, 4, 4])
    first, _, second, _ = hccl_ops.broadcast([ours, 7, ours**2, ours], ROOT, group=group)
    results["broadcast"] = first + second
    square = tf.reshape(ours, [2, 3])
    results["all_to_all_v"] = hccl_ops.all_to_all_v(
        square, MATRIX[rank], STARTS[rank], MATRIX[:, rank], [0, 5, 10], group
    )
    results["all_to_all_v_c"] = hccl_ops.all_to_all_v_c(square, MATRIX, rank, group=group)
    return results


def central(inputs, rank):
    """The same, without any communication."""
    results = {}
    for name, reduce in REDUCTIONS.items():
        whole = results[f"allreduce {name}"] = reduce(inputs, 0)
        results[f"reduce {name}"] = whole * float(rank == ROOT)
        results[f"reduce_scatter {name}"] = tf.split(whole, 3)[rank]
    results["allgather"] = tf.reshape(inputs, [-1])
    results["sparse"] = tf.gather(tf.reduce_sum(inputs, 0), [rank, 4, 4])
    results["broadcast"] = inputs[ROOT] + inputs[ROOT] ** 2

    def blocks(starts):
        return [inputs[peer, starts[peer, rank] :][: MATRIX[peer, rank]] for peer in range(3)]

    *padded, last = blocks(STARTS)
    padded = [tf.pad(block, [[0, 5 - len(block)]]) for block in padded]
    results["all_to_all_v"] = tf.concat([*padded, last], 0)
    results["all_to_all_v_c"] = tf.concat(blocks(MATRIX.cumsum(1) - MATRIX), 0)
    return results


def loss(result, rank):
    """Weighs each element of each rank differently."""
    return tf.reduce_sum(
        result * tf.sin(tf.cast(tf.range(tf.size(result)), tf.float64) + 10 * rank)
    )


def gradients(losses_of, values):
    source = tf.constant(values)
    with tf.GradientTape(persistent=True) as tape:
        tape.watch(source)
        losses = losses_of(source)
    return {name: tape.gradient(losses[name], source) for name in sorted(losses)}


def compare(rank, group, modes):
    def total_losses(inputs):
        results = [central(inputs, peer) for peer in range(3)]
        return {
            name: sum(loss(results[peer][name], peer) for peer in range(3)) for name in results[0]
        }

    def own_losses(ours):
        return {name: loss(it, rank) for name, it in distributed(ours, rank, group).items()}

    expected = gradients(total_losses, INPUTS)
    for mode in modes:
        found = mode(lambda: gradients(own_losses, INPUTS[rank]))
        assert found.keys() == expected.keys()
        for name, gradient in found.items():
            np.testing.assert_allclose(gradient, expected[name][rank], atol=1e-9, err_msg=name)


@job(3)
def check_every_op_in_every_mode(rank):
    compare(rank.index, "hccl_world_group", MODES)


@job(4)
def check_they_stay_within_their_group(rank):
    members = [3, 0, 2]
    hccl_ops.allreduce(0, "sum")
    if rank.index in members:
        create_group("three", 3, members)
        compare(members.index(rank.index), "three", [eagerly])


@job(2)
def check_second_derivatives(rank):
    def build():
        ours = tf.constant([rank.index + 1.0])
        with tf.GradientTape() as outer:
            outer.watch(ours)
            with tf.GradientTape() as inner:
                inner.watch(ours)
                cube = hccl_ops.allreduce(ours, "sum") ** 3
            first = inner.gradient(cube, ours)
        return first, outer.gradient(first, ours)

    # The losses add up to 2 s^3 at s = 3, and the first derivatives to 12 s^2.
    for mode in MODES:
        np.testing.assert_allclose(mode(build), [[54], [72]], rtol=1e-6)


@job(2)
def check_a_tape_around_nested_functions(rank):
    """The backward function makes its calls in any order."""
    total = tf.function(lambda tensor: hccl_ops.allreduce(tensor, "sum"), autograph=False)
    weights = np.arange(8, dtype=np.float32) + 10 * rank.index

    @tf.function(autograph=False)
    def weighted(tensors):
        return tf.add_n([total(it) * weight for it, weight in zip(tensors, weights, strict=True)])

    tensors = [tf.Variable(1.0) for _ in weights]
    for _ in range(30):
        with tf.GradientTape() as tape:
            result = weighted([tf.identity(it) for it in tensors])
        assert list(map(float, tape.gradient(result, tensors))) == list(range(10, 26, 2))


@job(2)
def check_sends_and_receives(rank):
    """Both ranks send first, under one tag, and then pass on what they have made of the other's."""
    peer = 1 - rank.index

    def own_loss(ours):
        first = hccl_ops.send(ours**2, 5, peer, differentiable=True)
        theirs = hccl_ops.receive([6], tf.float64, 5, peer, sources=[first])
        second = hccl_ops.send(theirs * ours, 6, peer, differentiable=True)
        returned = hccl_ops.receive([6], tf.float64, 6, peer, sources=[second])
        return loss(returned, rank.index)

    def total_loss(inputs):
        return {"all": sum(loss(inputs[it] ** 2 * inputs[1 - it], it) for it in range(2))}

    def with_tape(function=own_loss):
        return gradients(lambda ours: {"own": function(ours)}, INPUTS[rank.index])["own"]

    def without_tape():
        ours = v1.placeholder_with_default(INPUTS[rank.index], [6])
        return tf.gradients(own_loss(ours), ours)[0]

    found = [mode(with_tape) for mode in MODES]
    found += [with_tape(tf.function(own_loss, autograph=False)), in_session(without_tape)]
    expected = gradients(total_loss, INPUTS[:2])["all"][rank.index]
    np.testing.assert_allclose(found, [expected] * 5, atol=1e-9)

    def pipeline():
        """A session runs both directions, though no gradient needs what was sent."""
        weight = v1.get_variable("weight", initializer=[2.0, 3.0])
        if rank.index == 0:
            own = hccl_ops.send(weight, 0, 1, differentiable=True)
        else:
            own = tf.reduce_sum(
                7 * hccl_ops.receive([2], tf.float32, 0, 0, sources=[weight]) + weight
            )
        return weight, v1.train.GradientDescentOptimizer(1).minimize(own)

    with pytest.raises(TypeError, match="int32 has no gradient"):
        hccl_ops.send([1], 0, peer, differentiable=True)
    v1.disable_v2_behavior()
    with pytest.raises(ValueError, match="ensure_shape"):
        hccl_ops.send(v1.placeholder(tf.float32, [None]), 0, peer, differentiable=True)
    weight, step = pipeline()
    with v1.Session() as running:
        running.run(weight.initializer)
        running.run(step)
        assert running.run(weight).tolist() == [[-5, -4], [1, 2]][rank.index]
        # Nothing is left over for the same tag.
        if rank.index == 0:
            running.run(hccl_ops.send([8.0, 9.0], 0, 1))
        else:
            assert running.run(hccl_ops.receive([2], tf.float32, 0, 0)).tolist() == [8, 9]
