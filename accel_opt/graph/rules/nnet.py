"""The fused ops of Aesara's ``nnet``: cross-entropy and batch normalization."""

import jax
import jax.numpy as jnp
from jax import Array

from accel_opt.graph.checks import Checked
from accel_opt.graph.library import Node
from accel_opt.graph.lowering import Precision, Rule, lowers
from accel_opt.graph.rules.indexing import out_of_range


def _one_hot(node: Node, labels: Array, like: Array, lowest: int = 0) -> tuple[Array, Array | None]:
    """And the fault of a label that is out of range."""
    if len(labels) != len(like):
        raise ValueError(f"there are {len(labels)} labels for {len(like)} rows")
    labels, classes = jnp.asarray(labels, int), like.shape[1]
    return labels[:, None] % classes == jnp.arange(classes), out_of_range(labels, node.inputs[2], lowest, classes)


@lowers("SoftmaxWithBias")
def _softmax(node: Node, _: Precision) -> Rule:
    return Rule(lambda logits, bias: jax.nn.softmax(logits + bias))


@lowers("CrossentropySoftmaxArgmax1HotWithBias")
def _cross_entropy(node: Node, _: Precision) -> Rule:
    def forward(logits: Array, bias: Array, labels: Array) -> Checked:
        (chosen, fault), logs = _one_hot(node, labels, logits), jax.nn.log_softmax(logits + bias)
        return Checked([-jnp.where(chosen, logs, 0).sum(1), jnp.exp(logs), logs.argmax(1)], fault)

    return Rule(forward)


@lowers("CrossentropySoftmax1HotWithBiasDx", "CrossentropyCategorical1HotGrad")
def _cross_entropy_gradient(node: Node, _: Precision) -> Rule:
    for_logits = type(node.op).__name__.endswith("Dx")

    def backward(top: Array, p: Array, labels: Array) -> Checked:
        (chosen, fault), top = _one_hot(node, labels, p, 0 if for_logits else -p.shape[1]), top.reshape(-1, 1)
        return Checked([top * (p - chosen) if for_logits else jnp.where(chosen, -top / p, 0)], fault)

    return Rule(backward)


@lowers("AbstractBatchNormInference")
def _normalize(node: Node, _: Precision) -> Rule:
    return Rule(lambda x, scale, bias, mean, var, epsilon: (x - mean) * scale * jax.lax.rsqrt(var + epsilon) + bias)


@lowers("AbstractBatchNormTrain")
def _normalize_by_batch(node: Node, _: Precision) -> Rule:
    def forward(x: Array, scale: Array, bias: Array, epsilon: Array, rate: Array, *running: Array) -> list[Array]:
        mean, var = x.mean(node.op.axes, keepdims=True), x.var(node.op.axes, keepdims=True)
        inverse_std = jax.lax.rsqrt(var + epsilon)
        latest = mean, x.var(node.op.axes, keepdims=True, ddof=1)
        moved = [old + rate * (new - old) for old, new in zip(running, latest, strict=False)]
        return [(x - mean) * inverse_std * scale + bias, mean, inverse_std, *moved]

    return Rule(forward)


@lowers("AbstractBatchNormTrainGrad")
def _normalization_gradient(node: Node, _: Precision) -> Rule:
    def backward(x: Array, top: Array, scale: Array, mean: Array, inverse_std: Array, _: Array) -> list[Array]:
        normalized, count = (x - mean) * inverse_std, x.size / mean.size
        for_scale, for_bias = (v.sum(node.op.axes, keepdims=True) for v in (top * normalized, top))
        return [scale * inverse_std * (top - (for_bias + normalized * for_scale) / count), for_scale, for_bias]

    return Rule(backward)
