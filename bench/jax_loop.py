"""jax_loop.py LOOP ACCELERATOR MODEL:STEPS:EPOCHS...: the counterpart of loops.py in JAX.

The whole step is one function under jit. It cuts its batch from data that is on the device already, and
updates its arguments in place.
"""

import functools
import resource
import sys
import time
from typing import Any

import jax
import jax.numpy as jnp
import numpy

BATCH_SIZE = 64
WARM_UP = 10
Weights = dict[str, Any]
# A step, the weights, and Adam's two moments.
State = tuple[Any, Weights, Weights, Weights]


def read_weights(model: str) -> Weights:
    """PyTorch's, in the layouts that JAX prefers: inputs before outputs, and channels last."""
    weights = dict(numpy.load(f"{model}.npz"))
    if model == "cnn":
        weights["7.weight"] = weights["7.weight"].reshape(128, 32, 49).swapaxes(1, 2).reshape(128, -1)
    return {name: jnp.array(w.transpose(2, 3, 1, 0) if w.ndim == 4 else w.T) for name, w in weights.items()}


def linear(weights: Weights, layer: object, x: Any) -> Any:
    return x @ weights[f"{layer}.weight"] + weights[f"{layer}.bias"]


def norm(weights: Weights, layer: str, x: Any) -> Any:
    return jax.nn.standardize(x, epsilon=1e-5) * weights[f"{layer}.weight"] + weights[f"{layer}.bias"]


def block(weights: Weights, layer: int, x: Any) -> Any:
    heads = linear(weights, f"{layer}.qkv", norm(weights, f"{layer}.norm1", x)).reshape(
        *x.shape[:2], 3, 4, 32
    )
    mixed = jax.nn.dot_product_attention(heads[:, :, 0], heads[:, :, 1], heads[:, :, 2]).reshape(x.shape)
    x = x + linear(weights, f"{layer}.mix", mixed)
    wide = linear(weights, f"{layer}.up", norm(weights, f"{layer}.norm2", x))
    return x + linear(weights, f"{layer}.down", jax.nn.gelu(wide, approximate=False))


def forward(model: str, weights: Weights, x: Any) -> Any:
    if model == "attention":
        x = block(weights, 3, block(weights, 2, linear(weights, 1, x[:, 0])))
    if model == "cnn":
        x = x.reshape(-1, 28, 28, 1)
        for layer in (0, 3):
            x = jax.lax.conv_general_dilated(
                x, weights[f"{layer}.weight"], (1, 1), "SAME", dimension_numbers=("NHWC", "HWIO", "NHWC")
            )
            x = jax.nn.relu(x + weights[f"{layer}.bias"])
            half = x.shape[1] // 2
            x = x.reshape(len(x), half, 2, half, 2, -1).max((2, 4))  # Far faster here than reduce_window.
    *hidden, head = {
        "tiny": [1, 3],
        "deep": [1, 3, 5, 7, 9],
        "mlp": [1, 3, 5],
        "cnn": [7, 9],
        "attention": [5],
    }[model]
    x = x.reshape(len(x), -1)
    for layer in hidden:
        x = (jnp.tanh if model == "deep" else jax.nn.relu)(linear(weights, layer, x))
    return linear(weights, head, x)


def loss_of(weights: Weights, model: str, data: list[Any], batch: Any) -> Any:
    images, labels = (jax.lax.dynamic_slice_in_dim(part, batch * BATCH_SIZE, BATCH_SIZE) for part in data)
    return -jnp.take_along_axis(
        jax.nn.log_softmax(forward(model, weights, images)), labels[:, None], 1
    ).mean()


def adam(state: State, gradients: Weights, decay: float = 0) -> State:
    step, weights, means, squares = state
    step += 1
    means = jax.tree.map(lambda m, g: 0.9 * m + 0.1 * g, means, gradients)
    squares = jax.tree.map(lambda s, g: 0.999 * s + 0.001 * g * g, squares, gradients)
    rate, scale, kept = 1e-4 / (1 - 0.9**step), 1 / (1 - 0.999**step), 1 - 1e-4 * decay
    weights = jax.tree.map(
        lambda w, m, s: kept * w - rate * m / (jnp.sqrt(s * scale) + 1e-8), weights, means, squares
    )
    return step, weights, means, squares


@functools.partial(jax.jit, static_argnums=(0, 1), donate_argnums=2)
def train(model: str, batches: int, state: State, data: list[Any]) -> tuple[State, Any]:
    loss, gradients = jax.value_and_grad(loss_of)(state[1], model, data, state[0] % batches)
    return adam(state, gradients), loss


def perform(task: str, data: list[Any]) -> None:
    model, batches, epochs = task.split(":")
    weights = read_weights(model)
    state = (
        jnp.int32(0),
        weights,
        jax.tree.map(jnp.zeros_like, weights),
        jax.tree.map(jnp.zeros_like, weights),
    )
    input()
    start = 0.0
    for step in range(int(batches) * int(epochs)):
        if step == WARM_UP:
            jax.block_until_ready(state)
            start = time.perf_counter()
        state, _ = train(model, int(batches), state, data)
    jax.block_until_ready(state)
    rate = (int(batches) * int(epochs) - WARM_UP) / (time.perf_counter() - start)
    evaluate = jax.jit(loss_of, static_argnums=1)
    loss = sum(float(evaluate(state[1], model, data, batch)) for batch in range(16)) / 16
    print(f"RESULT {rate} {loss} {resource.getrusage(resource.RUSAGE_SELF).ru_maxrss}", flush=True)


if __name__ == "__main__":
    images_and_labels = [jnp.array(part) for part in numpy.load("data.npz").values()]
    for next_task in sys.argv[3:]:
        perform(next_task, images_and_labels)
