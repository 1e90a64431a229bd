"""real_jax.py LOOP MODEL STEPS: the counterpart of real_loops.py in JAX, for the mesh and Llama.

The whole step is one function under jit, which updates its arguments in place.
"""

import functools
import sys
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy
from jax_loop import State, Weights, adam, linear, norm
from turns import Timer

HEADS = 4


def count_of(weights: Weights, layers: str) -> int:
    return len({name.removeprefix(layers).split(".")[0] for name in weights if name.startswith(layers)})


def mesh_loss(weights: Weights, nodes: Any, edges: Any, ends: Any, target: Any) -> Any:
    def mlp(layer: str, *parts: Any) -> Any:
        hidden = jax.nn.silu(linear(weights, f"{layer}.0", jnp.concatenate(parts, 1)))
        return norm(weights, f"{layer}.3", linear(weights, f"{layer}.2", hidden))

    nodes, edges = mlp("of_nodes", nodes), mlp("of_edges", edges)
    for i in range(count_of(weights, "messages.")):
        edges += mlp(f"messages.{i}", edges, nodes[ends[0]], nodes[ends[1]])
        nodes += mlp(f"updates.{i}", nodes, jax.ops.segment_sum(edges, ends[1], len(nodes)))
    return jnp.square(linear(weights, "last", nodes) - target).mean()


def llama_loss(weights: Weights, ids: Any, labels: Any) -> Any:
    def of(layer: str) -> Any:
        return weights[f"net.model.{layer}.weight"]

    def rms_norm(layer: str, x: Any) -> Any:
        return x * jax.lax.rsqrt(jnp.square(x).mean(-1, keepdims=True) + 1e-6) * of(layer)

    def rotated(x: Any) -> Any:
        first, second = jnp.split(x, 2, -1)
        half = first.shape[-1]
        angles = jnp.arange(x.shape[1])[:, None, None] * 10_000.0 ** (-jnp.arange(half) / half)
        cos, sin = jnp.cos(angles), jnp.sin(angles)
        return jnp.concatenate([first * cos - second * sin, second * cos + first * sin], -1)

    x = of("embed_tokens")[ids]
    for layer in (f"layers.{i}" for i in range(count_of(weights, "net.model.layers."))):
        y = rms_norm(f"{layer}.input_layernorm", x)
        q, k, v = ((y @ of(f"{layer}.self_attn.{n}_proj")).reshape(*ids.shape, HEADS, -1) for n in "qkv")
        mixed = jax.nn.dot_product_attention(rotated(q), rotated(k), v, is_causal=True)
        x += mixed.reshape(x.shape) @ of(f"{layer}.self_attn.o_proj")
        y = rms_norm(f"{layer}.post_attention_layernorm", x)
        gated = jax.nn.silu(y @ of(f"{layer}.mlp.gate_proj")) * (y @ of(f"{layer}.mlp.up_proj"))
        x += gated @ of(f"{layer}.mlp.down_proj")
    scores = jax.nn.log_softmax(rms_norm("norm", x)[:, :-1] @ weights["net.lm_head.weight"])
    return -jnp.take_along_axis(scores, labels[:, 1:, None], -1).mean()


@functools.partial(jax.jit, static_argnums=0, donate_argnums=1)
def train(loss_of: Callable[..., Any], state: State, batch: list[Any]) -> tuple[State, Any]:
    loss, gradients = jax.value_and_grad(loss_of)(state[1], *batch)
    return adam(state, gradients, decay=0.01), loss


def main(name: str, steps: str) -> None:
    saved = numpy.load(f"{name}.npz")
    batch = [jnp.array(saved[key]) for key in saved if key.startswith("arr_")]
    weights = {
        key: jnp.array(saved[key] if "embed" in key else saved[key].T)
        for key in saved
        if not key.startswith("arr_")
    }
    state = (jnp.int32(0), weights, *(jax.tree.map(jnp.zeros_like, weights) for _ in range(2)))
    timer, loss = Timer(int(steps)), jnp.zeros(())
    while True:
        timer.begin_step(loss.item)
        state, loss = jax.block_until_ready(train(mesh_loss if name == "mesh" else llama_loss, state, batch))


if __name__ == "__main__":
    main(*sys.argv[2:])
