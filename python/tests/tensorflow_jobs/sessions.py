"""Scripts in the style of TensorFlow 1: loss scaling, and several steps in a run."""

import numpy as np
import pytest
import tensorflow as tf

from npu_bridge import npu_init as npu
from npu_bridge.estimator.npu import util

from .harness import assert_same, job, v1

STEPS, BATCH = 12, 4
#: In each, one row overflows. It is rank 1's, or in the last step rank 0's.
BAD_ROWS = {2: 1, 4: 3, 9: 0}
ROWS = np.random.default_rng(0).normal(size=(STEPS * BATCH, 3)).astype(np.float32)
ROWS[[step * BATCH + row for step, row in BAD_ROWS.items()]] = 1e17


def regression(rows, batch, start):
    features = v1.data.make_one_shot_iterator(
        tf.data.Dataset.from_tensor_slices(rows).batch(batch)
    ).get_next()
    weights, table = v1.Variable([start] * 3), v1.Variable([start] * 2)
    v1.Variable(start, name="unused")
    outputs = tf.linalg.matvec(features, weights) + tf.gather(table, tf.zeros([batch], tf.int32))
    return tf.reduce_mean((outputs - 1) ** 2), [weights, table]


def train_alone():
    """With TensorFlow only, on the whole of each batch that does not overflow."""
    with tf.Graph().as_default(), v1.Session() as session:
        good = np.delete(ROWS.reshape(STEPS, BATCH, 3), list(BAD_ROWS), 0)
        loss, variables = regression(good.reshape(-1, 3), BATCH, 0.5)
        optimizer = v1.train.AdamOptimizer(0.1)
        step = optimizer.minimize(loss, v1.train.get_or_create_global_step())
        session.run(v1.global_variables_initializer())
        losses = [session.run([step, loss])[1] for _ in good]
        state = [*variables, optimizer.get_slot(variables[0], "m"), v1.train.get_global_step()]
        return np.hstack([*session.run(state), losses[-1]])


def train_together(rank, wrap):
    with tf.Graph().as_default():
        loss, variables = regression(ROWS[rank.index :: 2], BATCH // 2, 0.5 + rank.index)
        # The bad rows' gradients are finite unless they are scaled.
        manager = npu.ExponentialUpdateLossScaleManager(2**32, 3, 2, decr_ratio=0.25)
        optimizer = wrap(v1.train.AdamOptimizer(0.1), manager)
        loop = util.IterationPerLoop()
        step = optimizer.minimize(loss, v1.train.get_or_create_global_step())
        step, mean_loss = loop.create_iteration_per_loop_var(step), npu.allreduce(loss)
        state = [*variables, optimizer.get_slot(variables[0], "m"), v1.train.get_global_step()]
        scale, hooks, config = manager.get_loss_scale(), npu.npu_hooks_append(), v1.ConfigProto()
        config.graph_options.rewrite_options.custom_optimizers.add().name = "NpuOptimizer"
        config = npu.npu_config_proto(config_proto=config)
        with v1.train.MonitoredTrainingSession(hooks=hooks, config=config) as session:
            loop.load_iteration_per_loop_var(session, 4)
            scales = []
            for _ in range(STEPS // 4):
                last_loss = session.run([step, mean_loss])[1]
                scales.append(session.run(scale))
            assert scales == [2**32, 2**31, 2**31]
            return np.hstack([*session.run(state), last_loss])


@job(2)
def check_a_script_with_loss_scaling_trains_as_one_process_would(rank):
    def scaling_outside(optimizer, manager):
        return npu.NPULossScaleOptimizer(npu.npu_tf_optimizer(optimizer), manager, True)

    def scaling_inside(optimizer, manager):
        return npu.NPUDistributedOptimizer(npu.NPULossScaleOptimizer(optimizer, manager))

    def both_in_one(optimizer, manager):
        return npu.NPUOptimizer(optimizer, manager, is_distributed=True, is_loss_scale=True)

    # First with resource variables and functional conditions, and then with TensorFlow 1's own.
    v1.disable_eager_execution()
    expected = train_alone()
    np.testing.assert_allclose(train_together(rank, scaling_inside), expected, atol=1e-5)
    v1.disable_v2_behavior()
    for wrap in (scaling_outside, both_in_one):
        np.testing.assert_allclose(train_together(rank, wrap), expected, atol=1e-5)


@job(2)
def check_what_is_scaled_and_who_skips(rank):
    def step(manager, slope, **named):
        weight = v1.Variable(0.0)
        optimizer = npu.NPULossScaleOptimizer(
            v1.train.GradientDescentOptimizer(1), manager, **named
        )
        optimizer.minimize(
            lambda: tf.cast(tf.cast(weight, tf.half), tf.float32) * slope, None, [weight]
        )
        return float(weight)

    fixed, slope = npu.FixedLossScaleManager, [1.0, 2.0**20][rank.index]
    assert (step(fixed(1), 2.0**-30), step(fixed(2**20), 2.0**-30)) == (0, -(2.0**-30))
    assert step(fixed(2), slope) == [-1, 0][rank.index]
    assert step(fixed(2), slope, is_distributed=True) == 0
    assert step(fixed(2), 1.0 + rank.index, is_distributed=True) == -1 - rank.index
    assert step(fixed(2, False), slope, is_distributed=True) == [-1, -np.inf][rank.index]

    def scales(start, steps):
        manager, found = npu.ExponentialUpdateLossScaleManager(start, 2, decr_ratio=0.25), []
        for it in steps:
            manager.update_loss_scale(it == "+")
            found.append(float(manager.get_loss_scale()))
        return found

    assert scales(8, "+-+-+-++-+---") == [8, 8, 8, 2, 2, 2, 2, 4, 4, 4, 1, 1, 1]
    assert scales(2**127, "++") == [2**127] * 2

    descent = v1.train.GradientDescentOptimizer(1)
    for call, error, words in [
        (lambda: fixed(0.5), ValueError, "loss_scale is 0.5"),
        (lambda: npu.NPUOptimizer(descent, is_loss_scale=True), ValueError, "loss_scale_manager"),
        (lambda: npu.NPULossScaleOptimizer(descent, 8), TypeError, "loss_scale_manager is 8"),
        (lambda: npu.NPULossScaleOptimizer("sgd", fixed(1)), TypeError, "opt is 'sgd'"),
        (lambda: npu.npu_distributed_optimizer_wrapper("sgd"), TypeError, "optimizer is 'sgd'"),
        (lambda: npu.npu_ops.dropout([1.0], 0), ValueError, "keep_prob is 0"),
    ]:
        with pytest.raises(error, match=words):
            call()

    for keep in (0.8, tf.constant(0.8)):
        kept = npu.npu_ops.dropout(tf.ones(4000, tf.half), keep, seed=1).numpy()
        assert set(kept) == {0, 1.25}
        assert 0.75 < (kept > 0).mean() < 0.85
    assert npu.npu_unary_ops.gelu(1.0).numpy() == pytest.approx(0.841192, abs=1e-6)
    assert_same(npu.npu_allreduce([tf.constant(2.0), 3.0], "sum"), list(np.float32([4, 6])))


@job(1)
def check_what_a_run_repeats(rank):
    v1.disable_v2_behavior()
    number = v1.data.make_one_shot_iterator(tf.data.Dataset.range(1, 25)).get_next()
    total, counter = v1.Variable(np.int64(0)), v1.Variable(0)
    factors = v1.placeholder_with_default(np.int64([1]), [1])
    once, count = tf.group(total.assign_add(number * factors[0])), counter.assign_add(1)
    with npu.set_keras_session_npu_config() as session:
        session.run(v1.global_variables_initializer())
        assert util.set_iteration_per_loop(session, once, 1) is once
        thrice = util.set_iteration_per_loop(session, once, 3)
        assert session.run({"step": thrice, "rest": [number, count]})["rest"] == [3, 3]
        assert session.run([once, number]) == [None, 4]
        with pytest.warns(UserWarning, match="all 3 steps of a run get the same fed"):
            thrice.run({factors: [100]})
        assert session.run(total) == 10 + 100 * (5 + 6 + 7)

        options, metadata = v1.RunOptions(output_partition_graphs=True), v1.RunMetadata()
        assert session.run([tf.group(thrice, count).name, number], None, options, metadata)[1] == 10
        assert metadata.partition_graphs
        # The latest number replaces an earlier one.
        twice = util.set_iteration_per_loop(session, thrice, 2)
        assert session.run([twice, number])[1] == 12
        assert session.run([util.set_iteration_per_loop(session, twice, 1), number])[1] == 13
        with pytest.raises(ValueError, match=r"iterations_per_loop of \[2, 3\]"):
            session.run([twice, thrice])
        with pytest.raises(ValueError, match="iterations_per_loop is 0"):
            util.set_iteration_per_loop(session, once, 0)

        # The steps before the input's end count.
        session.run(total.initializer)
        with pytest.raises(tf.errors.OutOfRangeError):
            session.run(util.set_iteration_per_loop(session, once, 100))
        assert session.run(total) == sum(range(14, 25))

    with v1.train.MonitoredSession() as other:
        with pytest.raises(RuntimeError, match="create_iteration_per_loop_var"):
            util.set_iteration_per_loop(other, once, 2)
        with pytest.raises(tf.errors.InvalidArgumentError, match="not_set_or_loaded"):
            other.run(thrice)
