"""Data-parallel training in TensorFlow 2: each rank has its own data, and all share one model.

hccl run -n 2 python tensorflow_training.py
"""

import tensorflow as tf

from hccl.manage.api import get_rank_id, get_rank_size
from npu_bridge.hccl import hccl_ops

rank, ranks = get_rank_id(), get_rank_size()

tf.random.set_seed(rank)
features = tf.random.normal([256, 3])
targets = tf.linalg.matvec(features, [2.0, -3.0, 0.5])

# Every rank starts from rank 0's weights.
weights = tf.Variable(tf.random.normal([3]))
weights.assign(hccl_ops.broadcast([weights], root_rank=0)[0])


def step() -> None:
    with tf.GradientTape() as tape:
        loss = tf.reduce_mean((tf.linalg.matvec(features, weights) - targets) ** 2)
    gradient = hccl_ops.allreduce(tape.gradient(loss, weights), "sum") / ranks
    weights.assign_sub(0.1 * gradient)


compiled_step = tf.function(step)
for _ in range(100):
    compiled_step()
print(f"rank {rank} of {ranks} learned {[round(float(weight), 2) for weight in weights.numpy()]}")
