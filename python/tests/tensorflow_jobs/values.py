"""What each op returns, and what is known of that while a graph is built."""

import numpy as np
import tensorflow as tf

from hccl.manage.api import create_group
from npu_bridge.hccl import hccl_ops

from .harness import MODES, assert_same, eagerly, in_function, in_session, job, session, v1

REDUCTIONS = {"sum": np.add, "prod": np.multiply, "max": np.maximum, "min": np.minimum}
INTEGERS = [tf.int8, tf.int16, tf.int32, tf.int64, tf.uint8, tf.uint16, tf.uint32, tf.uint64]
FLOAT8 = [tf.dtypes.experimental.float8_e4m3fn, tf.dtypes.experimental.float8_e5m2]
NUMBERS = [*INTEGERS, *FLOAT8, tf.float16, tf.bfloat16, tf.float32, tf.float64]


def sample(rank, shape, dtype=tf.float32):
    """So small that every type holds three ranks' product."""
    least = 0 if dtype.is_unsigned or dtype.is_bool else -4
    return np.random.default_rng(rank).integers(least, 5, shape).astype(dtype.as_numpy_dtype)


def compare_reductions(rank, mode, shape, dtype):
    inputs = np.stack([sample(peer, shape, dtype) for peer in range(rank.size)])
    ours = inputs[rank.index]

    def each(name):
        return (
            hccl_ops.allreduce(ours, name),
            hccl_ops.reduce(ours, name, 1),
            hccl_ops.reduce_scatter(ours, name, rank.size),
        )

    def expected(function):
        terms = inputs.astype(np.float32) if dtype in FLOAT8 else inputs
        whole = function.reduce(terms).astype(ours.dtype)
        at_root = whole if rank.index == 1 else np.zeros_like(whole)
        return whole, at_root, np.split(whole, rank.size)[rank.index]

    found = mode(lambda: [each(name) for name in REDUCTIONS])
    assert_same(found, list(map(expected, REDUCTIONS.values())), f"{mode} {shape} {dtype}")


def compare_moves(rank, mode, shape, dtype):
    inputs = [sample(peer, shape, dtype) for peer in range(rank.size)]
    ours, previous = inputs[rank.index], (rank.index - 1) % rank.size
    matrix = np.full((rank.size, rank.size), ours.size // rank.size)

    def build():
        sent = hccl_ops.send(ours, 5, (rank.index + 1) % rank.size)
        with tf.control_dependencies([sent] if sent else []):
            received = hccl_ops.receive(shape, dtype, 5, previous)
        others = [np.int8(rank.index), [rank.index + 0.5]]
        return [
            hccl_ops.allgather(ours, rank.size),
            hccl_ops.broadcast([ours, *others], 2),
            hccl_ops.all_to_all_v_c(ours, matrix, rank.index),
            received,
        ]

    expected = [
        np.concatenate(inputs),
        [inputs[2], np.int8(2), np.float32([2.5])],
        np.concatenate([np.split(each.ravel(), rank.size)[rank.index] for each in inputs]),
        inputs[previous],
    ]
    assert_same(mode(build), expected, f"{mode} {shape} {dtype}")


@job(3)
def check_every_type_and_reduction(rank):
    for dtype in NUMBERS:
        compare_reductions(rank, eagerly, (6, 5), dtype)
    for dtype in [*NUMBERS, tf.bool]:
        compare_moves(rank, eagerly, (6, 5), dtype)


@job(3)
def check_every_op_in_every_mode(rank):
    for mode in MODES:
        for shape in [(3, 2, 7), (0, 4), (3, 0)]:
            compare_reductions(rank, mode, shape, tf.float32)
            compare_moves(rank, mode, shape, tf.int64)
        assert_same(mode(lambda: hccl_ops.allreduce(rank.index, "sum")), np.int32(3))


@job(3)
def check_large_tensors(rank):
    compare_reductions(rank, eagerly, (3, 400_001), tf.float32)
    compare_moves(rank, eagerly, (3, 400_001), tf.float32)


@job(3)
def check_uneven_all_to_alls(rank):
    me, matrix = rank.index, np.array([[1, 0, 3], [2, 2, 0], [0, 4, 1]])

    def block(source, target):
        return np.arange(matrix[source, target], dtype=np.int32) + 100 * source + 10 * target + 1

    # Blocks are sent from the rows of a matrix, and arrive in reverse order with gaps between.
    rows, spread = np.full((3, 4), -1, np.int32), np.zeros(10 + matrix[0, me], np.int32)
    for peer, start in enumerate([10, 5, 0]):
        rows[peer, : matrix[me, peer]] = block(me, peer)
        spread[start : start + matrix[peer, me]] = block(peer, me)
    packed = np.concatenate([block(me, peer) for peer in range(3)])

    def build():
        counts = tf.constant(matrix[:, me], tf.int32)
        return [
            hccl_ops.all_to_all_v(rows, matrix[me], [0, 4, 8], counts, [10, 5, 0]),
            hccl_ops.all_to_all_v_c(packed, matrix, me),
        ]

    for mode in MODES:
        assert_same(mode(build), [spread, np.concatenate([block(peer, me) for peer in range(3)])])


@job(2)
def check_the_manuals_examples(rank):
    tf = v1
    tf.disable_v2_behavior()
    random = tf.random_uniform((1, 3), minval=1, maxval=10, dtype=tf.float32)
    total, both = hccl_ops.allreduce(random, "sum"), hccl_ops.allgather(random, 2)
    gathered = hccl_ops.allgather(tf.constant([1.0, 2.0, 3.0]), 2)
    spread = hccl_ops.broadcast([tf.Variable([1.0, 2.0, 3.0])], 0)
    part = hccl_ops.reduce_scatter(tf.constant([1.0, 2.0, 3.0, 4.0]), "sum", 2)
    if rank.index == 0:
        passed = hccl_ops.send(random, 0, 1)
    else:
        passed = hccl_ops.receive(random.shape, random.dtype, 0, 0)
    with tf.Session() as running:
        running.run(tf.global_variables_initializer())
        assert running.run(gathered).tolist() == [1.0, 2.0, 3.0, 1.0, 2.0, 3.0]
        assert_same(running.run(spread), [np.float32([1, 2, 3])])
        assert running.run(part).tolist() == [[2.0, 4.0], [6.0, 8.0]][rank.index]
        ours, total, both, passed = running.run([random, total, both, passed])
    assert_same([both[rank.index], total[0]], [ours[0], both[0] + both[1]])
    assert passed is None if rank.index == 0 else (passed == both[:1]).all()


@job(2)
def check_inputs_are_left_as_they_were(rank):
    def build(tensor):
        copy = tensor + 0
        return [hccl_ops.allreduce(copy, "sum"), hccl_ops.broadcast([copy, tensor], 1), copy]

    ours, roots = np.float32([rank.index + 1] * 4), np.float32([2] * 4)
    expected, variable = [np.float32([3] * 4), [roots, roots], ours], tf.Variable(ours)
    for mode in (eagerly, in_function):
        assert_same(mode(lambda: build(variable)), expected)
    assert_same(variable.numpy(), ours)
    assert_same(in_session(lambda: build(tf.constant(ours))), expected)


@job(1)
def check_static_shapes(rank):
    v1.disable_eager_execution()
    for given, gathered, scattered in [
        ([8, 3], [32, 3], [2, 3]),
        ([None, 3], [None, 3], [None, 3]),
        ([4, None], [16, None], [1, None]),
        (None, None, None),
    ]:
        tensor, flag = v1.placeholder(tf.float16, given), tf.constant([True])
        for result, expected in [
            (hccl_ops.allreduce(tensor, "sum"), given),
            (hccl_ops.reduce(tensor, "max", 0), given),
            (hccl_ops.broadcast([flag, tensor], 0)[1], given),
            (hccl_ops.allgather(tensor, 4), gathered),
            (hccl_ops.reduce_scatter(tensor, "sum", 4), scattered),
            (hccl_ops.all_to_all_v(tensor, [1], [0], [1], [0]), [None]),
            (hccl_ops.all_to_all_v_c(tensor, [[1]], 0), [None]),
            (hccl_ops.receive([2, 5], tf.float16, 0, 0), [2, 5]),
        ]:
            assert (result.shape, result.dtype) == (tf.TensorShape(expected), tf.float16), result
            assert result.op.op_def.is_stateful


@job(2)
def check_fusion_arguments_in_either_order(rank):
    v1.disable_eager_execution()
    create_group("pair", 2, [1, 0])
    ours, world = tf.constant([1.0, 2.0]), b"hccl_world_group"
    results = [
        (hccl_ops.allreduce(ours, "sum"), [1, -1, world]),
        (hccl_ops.allreduce(ours, "max", 2, 7, "pair"), [2, 7, b"pair"]),
        (hccl_ops.broadcast([ours], 0)[0], [2, 0, world]),
        (hccl_ops.reduce(ours, "sum", 0, fusion=2, fusion_id=3), [2, 3, world]),
        (hccl_ops.all_to_all_v_c(ours, [[1, 1], [1, 1]], rank.index, 2, 4), [2, 4, world]),
        (hccl_ops.allgather(ours, 2), [0, -1, world]),
        (hccl_ops.allgather(ours, 2, "pair", 2, 5), [2, 5, b"pair"]),
        (hccl_ops.allgather(ours, 2, 2, 5, "pair"), [2, 5, b"pair"]),
        (hccl_ops.allgather(ours, 2, 0, group="pair"), [0, -1, b"pair"]),
        (hccl_ops.reduce_scatter(ours, "sum", 2, "pair"), [0, -1, b"pair"]),
        (hccl_ops.reduce_scatter(ours, "sum", 2, 2, 6), [2, 6, world]),
    ]
    for result, expected in results:
        assert [result.op.get_attr(name) for name in ("fusion", "fusion_id", "group")] == expected
    values = session().run([result for result, _ in results])
    assert_same(values[:2], [np.float32([2, 4]), np.float32([1, 2])])


@job(2)
def check_a_saved_model(rank):
    module, path = tf.Module(), str(rank.folder / f"model-{rank.index}")
    module.gather = tf.function(
        lambda tensor: hccl_ops.allgather(hccl_ops.allreduce(tensor, "sum"), 2),
        input_signature=[tf.TensorSpec([1, None])],
        autograph=False,
    )
    tf.saved_model.save(module, path)
    loaded, ours = tf.saved_model.load(path), tf.constant([[rank.index + 1.0]])
    with tf.GradientTape() as tape:
        tape.watch(ours)
        result = loaded.gather(ours)
    assert result.numpy().tolist() == [[3.0], [3.0]]
    assert tape.gradient(result, ours).numpy().tolist() == [[4.0]]
