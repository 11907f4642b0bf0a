"""Scripts in the style of TensorFlow 2, through `npu_device`."""

import os

import keras
import numpy as np
import pytest
import tensorflow as tf

import npu_device as npu
from npu_bridge.npu_init import npu_callbacks_append

from .harness import assert_same, eagerly, in_function, job

distributed = npu.distribute.npu_distributed_keras_optimizer_wrapper
Scaling = npu.train.optimizer.NpuLossScaleOptimizer

STEPS, BATCH, BAD_STEP = 5, 4, 2
FEATURES = np.random.default_rng(0).normal(size=(STEPS * BATCH, 3)).astype(np.float32)
TARGETS = FEATURES @ np.float32([[2], [-3], [0.5]])
# It is rank 1's, and its gradient is finite unless it is scaled.
TARGETS[BAD_STEP * BATCH + 1] = 1e36


def fit(dataset, optimizer, seed, callbacks=None):
    # With no `Input`, it has no weights before its first step.
    start = keras.initializers.RandomNormal(stddev=0.5, seed=seed)
    model = keras.Sequential([keras.layers.Dense(it, kernel_initializer=start) for it in (2, 1)])
    model.compile(optimizer, "mse")
    model.fit(dataset, verbose=0, shuffle=False, callbacks=callbacks)
    return model


@job(2)
def check_fit_trains_as_one_process_would(rank):
    def momentum():
        return keras.optimizers.SGD(0.1, momentum=0.5, global_clipnorm=2.0)

    npu.global_options().precision_mode = "allow_mix_precision"
    npu.open().as_default()
    rows = tf.data.Dataset.from_tensor_slices((FEATURES, TARGETS))
    good = rows.take(BAD_STEP * BATCH).concatenate(rows.skip((BAD_STEP + 1) * BATCH))
    expected = fit(good.batch(BATCH), momentum(), seed=0).get_weights()

    shard, batch = npu.distribute.shard_and_rebatch_dataset(rows, BATCH)
    optimizer = distributed(Scaling(momentum(), dynamic_growth_steps=100))
    model = fit(shard.batch(batch), optimizer, rank.index, npu_callbacks_append())
    for found, weights in zip(model.get_weights(), expected, strict=True):
        np.testing.assert_allclose(found, weights, atol=1e-5)
    assert (int(optimizer.iterations), float(optimizer.loss_scale)) == (STEPS - 1, 2**14)


@job(2)
def check_steps_of_a_script_s_own(rank):
    def descend(optimizer, slopes, as_keras_2=False, mode=eagerly):
        """Each step has a slope for each rank, and passes it through 16 bits."""
        weight = keras.Variable(0.0)

        def step(slope):
            with tf.GradientTape() as tape:
                loss = tf.cast(tf.cast(weight, tf.half), tf.float32) * slope
                loss = (optimizer.get_scaled_loss if as_keras_2 else optimizer.scale_loss)(loss)
            gradients = tape.gradient(loss, [weight])
            if as_keras_2:
                gradients = optimizer.get_unscaled_gradients(gradients)
            optimizer.apply_gradients(zip(gradients, [weight], strict=True))

        step = tf.function(step) if mode is in_function else step
        for pair in slopes:
            step(tf.constant(pair[rank.index], tf.float32))
        return float(weight)

    def sgd():
        return keras.optimizers.SGD(1.0)

    tiny, slopes = 2.0**-30, [(1, 3), (1, 2**20), (5, 7)]
    assert descend(distributed(distributed(sgd(), "sum"), "sum"), [(1, 3)]) == -4
    for as_keras_2 in (False, True):
        assert descend(Scaling(distributed(sgd()), True, 8), slopes, as_keras_2) == -8
        fixed = distributed(Scaling(sgd(), False, 2**20))
        assert descend(fixed, [(tiny, 3 * tiny)], as_keras_2) == -2 * tiny
        # The second step is finite only if the function sees the scale that the first has halved.
        halving = Scaling(distributed(sgd()), True, 2**15)
        assert descend(halving, [(1, 3)] * 2, as_keras_2, in_function) == -2
    # As `compile` wraps it for mixed_float16.
    assert descend(keras.optimizers.LossScaleOptimizer(distributed(sgd()), 8.0), slopes) == -8
    apart = Scaling(sgd(), initial_scale=2, dynamic_growth_steps=2)
    assert descend(apart, [(1, 2**20)] * 3 + [(1, 3)] * 2) == [-2, -6][rank.index]
    assert float(apart.loss_scale) == 2
    copy = keras.optimizers.deserialize(keras.optimizers.serialize(fixed))
    assert (type(copy), copy.dynamic, float(copy.loss_scale)) == (Scaling, False, 2**20)


@job(2)
def check_collections_and_settings(rank):
    ours = tf.constant([1.0, 4.0]) + rank.index
    sparse = tf.IndexedSlices(ours[:1], tf.constant([rank.index]), tf.constant([2]))
    values = {"list": [ours, sparse], "narrow": (np.int8([120, -3]) - np.int8(rank.index),)}
    means = {"list": list(np.float32([[1.5, 4.5], [0.5, 1]])), "narrow": (np.int8([119, -3]),)}
    for mode in (eagerly, in_function):
        assert_same(mode(lambda: npu.distribute.all_reduce(values)), means)
    assert npu.distribute.all_reduce([None, ours], "max")[0] is None
    assert npu.distribute.all_reduce(ours, "prod").numpy().tolist() == [2, 20]

    one, others = tf.Variable(ours), [keras.Variable(ours), tf.Variable(rank.index)]
    assert npu.distribute.broadcast(one) is None
    tf.function(lambda: npu.distribute.broadcast(others, 1))()
    assert [it.numpy().tolist() for it in (one, *others)] == [[1, 4], [2, 5], 1]

    npu.global_options().dump_config.enable_dump = True
    assert npu.global_options().dump_config.enable_dump is True
    os.environ["ASCEND_DEVICE_ID"] = "5"
    assert [npu.open(it).as_default().device_id for it in (None, 0)] == [5, 0]
    npu.set_npu_loop_size(100)
    with npu.keep_dtype_scope():
        assert npu.ops.gelu(1.0).numpy() == pytest.approx(0.841192, abs=1e-6)

    shard = npu.distribute.shard_and_rebatch_dataset
    with pytest.warns(UserWarning, match="batch of 5, so it is 4"):
        assert shard(tf.data.Dataset.range(4), 5)[1] == 2
    for call, error, words in [
        (lambda: shard(tf.data.Dataset.range(4), 1), ValueError, "global_bs is 1"),
        (lambda: npu.distribute.all_reduce(ours, "avg"), ValueError, "'avg'.*'mean'"),
        (lambda: npu.distribute.broadcast([one, ours]), TypeError, "pass variables"),
        (lambda: npu.open(-1), ValueError, "device_id is -1"),
        (lambda: npu.set_npu_loop_size(0), ValueError, "loop_size is 0"),
        (lambda: Scaling(keras.optimizers.SGD(), False), ValueError, "give an initial_scale"),
        (lambda: Scaling("sgd"), TypeError, "inner_optimizer is 'sgd'"),
    ]:
        with pytest.raises(error, match=words):
            call()
