"""One step (squared TD error, gradient clipping, Adam) in each library: numpy arrays in, the loss out."""

import functools
import os
import socket
import types
from collections.abc import Callable
from typing import Any

import numpy as np

import accel_opt as ao
from benchmarks.models import CLIP, LEARNING_RATE, Model

Step = Callable[[list[np.ndarray]], float]


def _laid_out(convert: Callable[[list[np.ndarray]], Any]) -> Callable[[list[np.ndarray]], Any]:
    """A peer's images are put into its best layout once, and not in the steps that are timed."""
    kept: dict[int, Any] = {}

    def arrays(batch: list[np.ndarray]) -> Any:
        if id(batch) not in kept:
            kept[id(batch)] = batch, convert(batch)
        return kept[id(batch)][1]

    return arrays


def _channels_last(batch: list[np.ndarray]) -> list[np.ndarray]:
    return [np.ascontiguousarray(batch[0].transpose(0, 2, 3, 1)), *batch[1:]]


def ours(model: Model, mode: str, strategy: str | None = None) -> Step:
    from accel_opt.graph import T, conv2d, lib, pool2d

    params = [lib.shared(array) for array in model.weights()]
    observations = T.tensor4(dtype="uint8") if model.convs else T.fmatrix()
    actions, targets = T.lvector(), T.fvector()
    ops: Any = types.SimpleNamespace(
        conv=lambda x, w, b, stride, padding: conv2d(x, w, stride=stride, padding=padding) + b[None, :, None, None],
        pool=lambda x: pool2d(x, 3, stride=2, padding=1),
        flatten=lambda x: x.dimshuffle(0, 2, 3, 1).flatten(2),
        dense=lambda x, w, b: T.dot(x, w) + b,
        relu=lambda x: T.switch(x > 0, x, 0),
    )
    q = model(ops, params, observations.astype("float32") / 255 if model.convs else observations)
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

    def conv(x: Any, w: Any, b: Any, stride: int, padding: int) -> Any:
        geometry = (stride, stride), [(padding, padding)] * 2
        return jax.lax.conv_general_dilated(x, w, *geometry, dimension_numbers=("NHWC", "HWIO", "NHWC")) + b

    def pool(x: Any) -> Any:
        edges = [(0, 0), (1, 1), (1, 1), (0, 0)]
        return jax.lax.reduce_window(x, -np.inf, jax.lax.max, (1, 3, 3, 1), (1, 2, 2, 1), edges)

    ops: Any = types.SimpleNamespace(
        conv=conv, pool=pool, flatten=lambda x: x.reshape(len(x), -1), dense=lambda x, w, b: x @ w + b, relu=jax.nn.relu
    )

    def loss(params: list[Any], observations: Any, actions: Any, targets: Any) -> Any:
        q = model(ops, params, observations / 255 if model.convs else observations)
        return jnp.mean((q[jnp.arange(len(actions)), actions] - targets) ** 2)

    def update(held: Any, batch: Any) -> Any:
        value, grads = jax.value_and_grad(loss)(held[0], *batch)
        steps, state = rule.update(grads, held[1])
        return (optax.apply_updates(held[0], steps), state), value

    rule = optax.chain(optax.clip_by_global_norm(CLIP), optax.adam(LEARNING_RATE))
    params = [jnp.array(array.transpose(2, 3, 1, 0) if array.ndim == 4 else array) for array in model.weights()]
    held, compiled = (params, rule.init(params)), jax.jit(update, donate_argnums=0)
    arrays = _laid_out(_channels_last)

    def step(batch: list[np.ndarray]) -> float:
        nonlocal held
        held, value = compiled(held, arrays(batch) if model.convs else batch)
        return float(np.asarray(value))

    return step


def with_torch(model: Model, device: str, *, channels_last: bool = True, compiled: bool = False) -> Step:
    """Fused Adam; under several ranks, DistributedDataParallel over gloo."""
    import torch
    from torch.nn import functional

    channels_last &= bool(model.convs)
    ops: Any = types.SimpleNamespace(
        conv=functional.conv2d,
        pool=lambda x: functional.max_pool2d(x, 3, 2, 1),
        flatten=lambda x: (x.permute(0, 2, 3, 1) if channels_last else x).flatten(1),
        dense=functional.linear,
        relu=torch.relu,
    )
    weights = [array.T.copy() if array.ndim == 2 else array for array in model.weights()]
    if model.convs and not channels_last:
        first = -2 * len(model.widths)
        by_position = weights[first].reshape(model.widths[0], -1, model.convs[-1].filters)
        weights[first] = by_position.swapaxes(1, 2).reshape(model.widths[0], -1)

    class Loss(torch.nn.Module):
        def __init__(self) -> None:
            super().__init__()
            self.params = list(torch.nn.ParameterList(map(torch.tensor, weights)))
            for number, param in enumerate(self.params):
                self.register_parameter(f"p{number}", param)

        def forward(self, x: Any, actions: Any, targets: Any) -> Any:
            x = x.permute(0, 3, 1, 2) if channels_last else x
            q = model(ops, self.params, x / 255 if model.convs else x)
            return functional.mse_loss(q.gather(1, actions[:, None])[:, 0], targets)

    torch.set_num_threads(len(os.sched_getaffinity(0)))
    if device != "cpu":
        torch.backends.cuda.matmul.allow_tf32 = torch.backends.cudnn.benchmark = True  # As XLA does by default.
    network = Loss().to(device, memory_format=torch.channels_last if channels_last else torch.contiguous_format)
    params, arrays = list(network.parameters()), _laid_out(_channels_last)
    if ao.world().size > 1:
        _join_process_group(torch.distributed)
        network = torch.nn.parallel.DistributedDataParallel(network, gradient_as_bucket_view=True)
    if compiled:
        torch.compiler.reset()  # It would take another model for a change in this one, and compile for any shape.
        network = torch.compile(network, dynamic=False)
    optimizer = torch.optim.Adam(params, LEARNING_RATE, fused=True)

    def step(batch: list[np.ndarray]) -> float:
        loss = network(*(torch.from_numpy(array).to(device) for array in (arrays(batch) if channels_last else batch)))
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
