"""Trains a small network whose batch and weights are sharded. It knows nothing of this library.

hccl run -n 4 --jax python examples/python/jax_training.py
"""

import jax
import jax.numpy as jnp
import numpy
from jax.sharding import Mesh, NamedSharding, PartitionSpec

Weights = tuple[jax.Array, jax.Array]


def loss_of(weights: Weights, inputs: jax.Array, targets: jax.Array) -> jax.Array:
    return jnp.mean((jnp.tanh(inputs @ weights[0]) @ weights[1] - targets) ** 2)


@jax.jit
def step(weights: Weights, inputs: jax.Array, targets: jax.Array) -> tuple[Weights, jax.Array]:
    loss, gradients = jax.value_and_grad(loss_of)(weights, inputs, targets)
    return jax.tree.map(lambda it, gradient: it - 0.1 * gradient, weights, gradients), loss


def train(mesh: Mesh, steps: int) -> list[float]:
    """The losses, with the batch split over the axis `data` and the hidden layer over `model`."""
    random = numpy.random.default_rng(0)

    def sharded(shape: tuple[int, int], *axes: str | None) -> jax.Array:
        whole = random.normal(0, 0.3, shape).astype("float32")
        sharding = NamedSharding(mesh, PartitionSpec(*axes))  # type: ignore[no-untyped-call]
        return jax.make_array_from_callback(shape, sharding, lambda part: whole[part or ()])

    weights = sharded((48, 96), "data", "model"), sharded((96, 24), "model", "data")
    inputs, targets = sharded((192, 48), "data"), sharded((192, 24), "data")
    losses = []
    for _ in range(steps):
        weights, loss = step(weights, inputs, targets)
        losses.append(float(loss))
    return losses


if __name__ == "__main__":
    devices = numpy.array(jax.devices())
    losses = train(Mesh(devices.reshape(-1, 2 - devices.size % 2), ("data", "model")), 20)
    if jax.process_index() == 0:
        print(f"{devices.size} processes: the loss went from {losses[0]:.4f} to {losses[-1]:.4f}")
