"""One step (squared TD error, gradient clipping, Adam) in each library: numpy arrays in, the loss out."""

import functools
import os
import socket
from collections.abc import Callable
from typing import Any

import numpy as np

import accel_opt as ao
from benchmarks.models import CLIP, LEARNING_RATE, Model

Step = Callable[[list[np.ndarray]], float]


def forward(
    model: Model, params: list[Any], x: Any, conv: Callable[..., Any], dense: Callable[..., Any], relu: Any
) -> Any:
    layers = list(zip(params[::2], params[1::2], strict=True))
    for (w, b), (*_, stride) in zip(layers, model.convs, strict=False):
        x = relu(conv(x, w, b, stride))
    x = x.reshape((-1, model.widths[0])) if model.convs else x
    for w, b in layers[len(model.convs) : -1]:
        x = relu(dense(x, w, b))
    return dense(x, *layers[-1])


def ours(model: Model, mode: str, strategy: str | None = None) -> Step:
    from accel_opt.graph import T, conv2d, lib

    params = [lib.shared(array) for array in model.weights()]
    observations = T.tensor4(dtype="uint8") if model.convs else T.fmatrix()
    actions, targets = T.lvector(), T.fvector()
    q = forward(
        model,
        params,
        observations.astype("float32") / 255 if model.convs else observations,
        lambda x, w, b, stride: conv2d(x, w, stride=stride) + b.dimshuffle("x", 0, "x", "x"),
        lambda x, w, b: T.dot(x, w) + b,
        lambda x: T.switch(x > 0, x, 0),
    )
    ppo = functools.partial(ao.PpoOptimizer, epochs=model.epochs, minibatch_size=model.minibatch, seed=0)
    optimizer = (ppo if model.epochs else ao.A2cOptimizer)(
        LEARNING_RATE,
        update_method="adam",
        update_method_args={"epsilon_after_correction": True},
        grad_norm_clip=CLIP,
        shared_variables=mode,
        strategy=strategy,
    )
    loss = T.mean((q[T.arange(actions.shape[0]), actions] - targets) ** 2)
    optimizer.initialize([observations, actions, targets], loss, None, params)
    return lambda batch: optimizer.optimize(batch)[0].item(-1)


def with_optax(model: Model) -> Step:
    import jax
    import jax.numpy as jnp
    import optax

    def conv(x: Any, w: Any, b: Any, stride: int) -> Any:
        return jax.lax.conv(x, w, (stride, stride), "VALID") + b[:, None, None]

    def loss(params: list[Any], observations: Any, actions: Any, targets: Any) -> Any:
        x = observations / 255 if model.convs else observations
        q = forward(model, params, x, conv, lambda x, w, b: x @ w + b, jax.nn.relu)
        return jnp.mean((q[jnp.arange(len(actions)), actions] - targets) ** 2)

    def update(held: Any, batch: Any) -> Any:
        value, grads = jax.value_and_grad(loss)(held[0], *batch)
        steps, state = rule.update(grads, held[1])
        return (optax.apply_updates(held[0], steps), state), value

    rule = optax.chain(optax.clip_by_global_norm(CLIP), optax.adam(LEARNING_RATE))
    params = [jnp.array(array) for array in model.weights()]
    held, compiled = (params, rule.init(params)), jax.jit(update, donate_argnums=0)

    def step(batch: list[np.ndarray]) -> float:
        nonlocal held
        held, value = compiled(held, batch)
        return float(np.asarray(value))

    return step


def with_torch(model: Model, device: str) -> Step:
    """Fused Adam; under several ranks, DistributedDataParallel over gloo."""
    import torch
    from torch.nn import functional

    class Network(torch.nn.Module):
        def __init__(self) -> None:
            super().__init__()
            tensors = [torch.tensor(array.T.copy() if array.ndim == 2 else array) for array in model.weights()]
            self.params = list(torch.nn.ParameterList(tensors))
            for number, param in enumerate(self.params):
                self.register_parameter(f"p{number}", param)

        def forward(self, x: Any) -> Any:
            x = x / 255 if model.convs else x
            return forward(model, self.params, x, functional.conv2d, functional.linear, torch.relu)

    torch.set_num_threads(len(os.sched_getaffinity(0)))
    if device != "cpu":
        torch.backends.cuda.matmul.allow_tf32 = torch.backends.cudnn.benchmark = True  # As XLA does by default.
    network = Network().to(device)
    params = list(network.parameters())
    if ao.world().size > 1:
        _join_process_group(torch.distributed)
        network = torch.nn.parallel.DistributedDataParallel(network, gradient_as_bucket_view=True)
    optimizer = torch.optim.Adam(params, LEARNING_RATE, fused=True)

    def step(batch: list[np.ndarray]) -> float:
        observations, actions, targets = (torch.from_numpy(array).to(device) for array in batch)
        loss = functional.mse_loss(network(observations).gather(1, actions[:, None])[:, 0], targets)
        optimizer.zero_grad()
        loss.backward()
        torch.nn.utils.clip_grad_norm_(params, CLIP, foreach=True)
        optimizer.step()
        return loss.item()

    return _in_epochs(step, model) if model.epochs else step


def _in_epochs(step: Step, model: Model) -> Step:
    rng = np.random.default_rng(0)

    def epochs(batch: list[np.ndarray]) -> float:
        picks = np.reshape([rng.permutation(model.batch) for _ in range(model.epochs)], (-1, model.minibatch))
        return [step([array[rows] for array in batch]) for rows in picks][-1]

    return epochs


def _join_process_group(distributed: Any) -> None:
    if distributed.is_initialized():
        return
    os.environ["GLOO_SOCKET_IFNAME"] = "lo"
    world = ao.world()
    with socket.create_server(("127.0.0.1", 0)) as probe:
        port = probe.getsockname()[1]
    address = f"tcp://127.0.0.1:{world.gather(port)[0]}"
    distributed.init_process_group("gloo", init_method=address, rank=world.rank, world_size=world.size)
