"""A small conv net as a graph, and K-FAC on it in numpy, by dense solves with whole Kronecker products."""

import functools

import numpy as np

from accel_opt.graph import T, conv2d, lib
from accel_opt.graph.library import disconnected_grad
from accel_opt.optim.kfac import KfacLayer, KfacOptimizer
from tests.optim.problems import flat

SHAPES = {
    "wide": (3, 2, 3, 2),
    "wide.b": (3,),
    "full": (6, 3, 3, 3),
    "full.b": (6,),
    "dense": (6, 4),
    "dense.b": (4,),
    "last": (2, 4),  # Transposed, and without a bias.
    "scale": (2,),  # In no layer.
}
LAYERS = ["wide", "full", "dense", "last"]
STRIDE, PADDING = (2, 1), (1, 0)
RATE = 0.25
SETTINGS = {"momentum": 0.5, "clip_kl": 0.01, "damping": 0.05, "rho": 0.6, "kfac_update": 2, "cold_iter": 2}
ALL_LAYER_OPTIONS = {
    "wide": {"spatial_average": True, "separate_bias": True},
    "full": {"channel_factorization": True},
    "dense": {"channel_factorization": (2, 3)},
}


def initial(seed=0):
    rng = np.random.default_rng(seed)
    return {name: rng.normal(0, 0.5, shape).astype("float32") for name, shape in SHAPES.items()}


def batches(count, rows=12):
    """Images, targets and the sampled loss's noise."""
    rng = np.random.default_rng(1)
    shapes = [(rows, 2, 5, 4), (rows, 2), (rows, 2)]
    return [[rng.normal(size=shape).astype("float32") for shape in shapes] for _ in range(count)]


class Net:
    def __init__(self, seed=0, dtype="float32"):
        self.params = p = {name: lib.shared(value.astype(dtype), name) for name, value in initial(seed).items()}
        self.inputs = x, y, noise = T.tensor4("x", dtype=dtype), T.matrix("y", dtype=dtype), T.matrix(dtype=dtype)
        h = T.tanh(conv2d(x, p["wide"], stride=STRIDE, padding=PADDING) + p["wide.b"][None, :, None, None])
        h = T.tanh(conv2d(h, p["full"]) + p["full.b"].dimshuffle("x", 0, "x", "x")).reshape((x.shape[0], 6))
        out = T.dot(T.tanh(p["dense.b"] + h @ p["dense"]), p["last"].T) * p["scale"]
        self.loss = T.mean(T.sum((out - y) ** 2, axis=1)) / 2
        self.fisher_loss = -T.mean(T.sum((out - disconnected_grad(out + noise)) ** 2, axis=1)) / 2

    def optimizer(self, per_layer=None, layers=None, rate=RATE, **options):
        p = self.params
        if layers is None:
            layers = [KfacLayer(p[name], p.get(f"{name}.b"), **(per_layer or {}).get(name, {})) for name in LAYERS]
        optimizer = KfacOptimizer(rate, **SETTINGS | options)
        optimizer.initialize(
            self.inputs, self.loss, None, list(p.values()), fisher_loss=self.fisher_loss, layers=layers
        )
        return optimizer

    def values(self):
        return flat(param.get_value() for param in self.params.values())


def passes(p, images, top):
    """Each layer's inputs (B, T, in) and per-example output gradients (B, T, out), and the mean gradient.

    ``top`` maps the net's output to the per-example gradient there.
    """
    padded = np.pad(images.astype(float), [(0, 0), (0, 0), *((n, n) for n in PADDING)])
    x = {
        "wide": np.array(
            [[one[:, i : i + 3, j : j + 2].ravel() for i in (0, 2, 4) for j in range(3)] for one in padded]
        )
    }
    first = np.tanh(x["wide"] @ p["wide"].reshape(3, -1).T + p["wide.b"])
    x["full"] = first.swapaxes(1, 2).reshape(len(images), 1, 27)
    x["dense"] = np.tanh(x["full"] @ p["full"].reshape(6, -1).T + p["full.b"])
    x["last"] = np.tanh(x["dense"] @ p["dense"] + p["dense.b"])
    unscaled = (x["last"] @ p["last"].T)[:, 0]
    above = top(unscaled * p["scale"])
    d = {"last": (above * p["scale"])[:, None]}
    d["dense"] = d["last"] @ p["last"] * (1 - x["last"] ** 2)
    d["full"] = d["dense"] @ p["dense"].T * (1 - x["dense"] ** 2)
    d["wide"] = (d["full"] @ p["full"].reshape(6, -1)).reshape(-1, 3, 9).swapaxes(1, 2) * (1 - first**2)
    g = {"scale": np.mean(above * unscaled, axis=0)}
    for name in LAYERS:
        g[name] = as_stored(name, np.einsum("bti,bto->io", x[name], d[name]) / len(images))
        g[f"{name}.b"] = d[name].sum(axis=1).mean(axis=0)
    return x, d, {name: g[name] for name in p}


def as_stored(name, matrix):
    return matrix if name == "dense" else matrix.T.reshape(SHAPES[name])


def as_matrix(name, array):
    return array if name == "dense" else array.reshape(len(array), -1).T


def factors_of(name, x, d, spatial_average=False, separate_bias=False, channel_factorization=False):
    """The factors of the layer's blocks, by the names of each block's parameters."""
    if spatial_average:
        x, d = x.mean(axis=1, keepdims=True), d.sum(axis=1, keepdims=True)
    rows, positions, _ = x.shape
    big_g = positions / rows * np.einsum("bti,btj->ij", d, d)
    biases = (f"{name}.b",) * (f"{name}.b" in SHAPES)
    if channel_factorization:
        view = (3, 9) if channel_factorization is True else channel_factorization
        triples = [np.linalg.svd(one.reshape(view)) for one in x]
        left = sum(s[0] * np.outer(u[:, 0], u[:, 0]) for u, s, _ in triples) / rows
        right = sum(s[0] * np.outer(vt[0], vt[0]) for _, s, vt in triples) / rows
        return {(name,): [left, right, big_g], biases: [big_g]}
    if biases and not separate_bias:
        x = np.concatenate([x, np.ones((rows, positions, 1))], axis=2)
    big_a = np.einsum("bti,btj->ij", x, x) / (rows * positions**2)
    return {(name,): [big_a, big_g], biases: [big_g]} if separate_bias else {(name, *biases): [big_a, big_g]}


def damped(factors, damping, factored):
    if not factored:
        product = functools.reduce(np.kron, factors)
        return product + damping * np.eye(len(product))
    means = np.array([np.trace(factor) / len(factor) for factor in factors])
    shifts = means * (damping / means.prod()) ** (1 / len(factors))
    return functools.reduce(np.kron, [f + shift * np.eye(len(f)) for f, shift in zip(factors, shifts, strict=True)])


def train(data, per_layer=None, weight_decay=0.0, factored_damping=False, cold_clip=0.5, **settings):
    """The flat parameters after each batch, and each natural step's ν."""
    settings = SETTINGS | settings
    momentum, cold_iter = settings["momentum"], settings["cold_iter"]
    p = {name: value.astype(float) for name, value in initial().items()}
    velocity, history, trajectory, nus = dict.fromkeys(p, 0), [], [], []
    for step, (images, y, noise) in enumerate(data):
        x, d, _ = passes(p, images, lambda out, noise=noise: noise)
        g = passes(p, images, lambda out, y=y: out - y)[2]
        g = {name: g[name] + weight_decay * p[name] for name in p}
        new = {}
        for name in LAYERS:
            new |= factors_of(name, x[name], d[name], **(per_layer or {}).get(name, {}))
        history.append(new)
        if step < max(cold_iter, 1):
            factors = {key: [np.mean(f, axis=0) for f in zip(*(h[key] for h in history), strict=True)] for key in new}
        else:
            rho = settings["rho"]
            factors = {k: [rho * a + (1 - rho) * b for a, b in zip(factors[k], new[k], strict=True)] for k in new}

        u = dict(g)
        if step < cold_iter:
            nu = min(1, cold_clip / np.linalg.norm(flat(g.values())))
        else:
            if step == cold_iter:
                velocity = dict.fromkeys(p, 0)
            if (step - cold_iter) % settings["kfac_update"] == 0:
                fisher = {
                    key: damped(f, settings["damping"] + weight_decay, factored_damping) for key, f in factors.items()
                }
            for names, matrix in fisher.items():
                parts = [g[name][None] if name.endswith(".b") else as_matrix(name, g[name]) for name in names]
                solved = np.linalg.solve(matrix, np.concatenate(parts).ravel()).reshape(-1, parts[0].shape[1])
                for name, part in zip(names, np.split(solved, [len(parts[0])]), strict=False):
                    u[name] = part[0] if name.endswith(".b") else as_stored(name, part)
            nu = min(1, np.sqrt(settings["clip_kl"] / (RATE**2 * (flat(u.values()) @ flat(g.values())))))
            nus.append(nu)
        velocity = {name: momentum * velocity[name] + nu * u[name] for name in p}
        p = {name: p[name] - RATE * (1 - momentum) * velocity[name] for name in p}
        trajectory.append(flat(p.values()))
    return np.array(trajectory), nus
