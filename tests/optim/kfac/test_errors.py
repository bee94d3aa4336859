"""Mistakes in setting K-FAC up are named."""

import pytest

import accel_opt as ao
from accel_opt import nn
from accel_opt.graph import T, lib
from accel_opt.optim.kfac import KfacLayer, KfacOptimizer
from tests.optim.kfac.reference import Net, batches


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"strategy": "async"}, "K-FAC cannot run under the async strategy"),
        ({"strategy": ao.Async(n_update_chunks=2)}, "K-FAC cannot run under the async strategy"),
        ({"strategy": ao.Sync(sharded=True)}, "K-FAC cannot run under sync with sharded"),
        ({"strategy": ao.Sync(wire_dtype="bfloat16")}, "K-FAC cannot run under sync with wire_dtype"),
        ({"strategy": ao.Sync(accumulate=2)}, "K-FAC cannot run under sync with accumulate"),
        ({"compute_dtype": "bfloat16"}, "K-FAC cannot run with compute_dtype"),
        ({"update_method": "adam"}, "takes no update_method"),
        ({"damping": 0}, "damping must be a number above 0"),
        ({"momentum": 1}, "momentum must be .* below 1"),
        ({"kfac_update": 0}, "kfac_update must be an integer"),
        ({"factored_damping": "no"}, "factored_damping must be True or False"),
    ],
)
def test_options(options, message):
    with pytest.raises((TypeError, ValueError), match=message):
        KfacOptimizer(0.25, **options)


@pytest.mark.parametrize(
    ("layers", "message"),
    [
        (lambda p: [], "layers is empty"),
        (lambda p: KfacLayer(p["dense"]), "layers must be a list"),
        (lambda p: [p["dense"]], "must be a KfacLayer"),
        (lambda p: [KfacLayer(p["dense"] * 2)], "as shared variables"),
        (lambda p: [KfacLayer(p["dense"])] * 2, "dense is in layers twice"),
        (lambda p: [KfacLayer(lib.shared(1.0, "stray"))], "stray is in layers, but not among the target's"),
        (lambda p: [KfacLayer(p["scale"])], "does not apply 7:scale"),
        (lambda p: [KfacLayer(p["dense"], p["full.b"])], r"4 outputs, but its bias 3:full.b has shape \(6,\)"),
        (lambda p: [KfacLayer(p["last"], p["scale"])], "7:scale is given as the bias of 6:last, but is not added"),
        (lambda p: [KfacLayer(p["dense"], spatial_average=True)], "4:dense is a dense layer"),
        (lambda p: [KfacLayer(p["dense"], channel_factorization=True)], "whose product is 6"),
        (lambda p: [KfacLayer(p["dense"], channel_factorization=(2, 2))], "whose product is 6"),
        (lambda p: [KfacLayer(p["full"], channel_factorization=(3, 9))], "is True or False"),
    ],
)
def test_layers(layers, message):
    net = Net()
    with pytest.raises((TypeError, ValueError), match=message):
        net.optimizer(layers=layers(net.params))


def test_a_layer_that_is_applied_twice(rng):
    layer, x = nn.Dense(2, 2, rng=rng), T.fmatrix()
    loss = layer(layer(x)).mean()
    with pytest.raises(ValueError, match="applies 0:dense.W 2 times"):
        KfacOptimizer(1).initialize([x], loss, None, layer, fisher_loss=loss, layers=[layer])


def test_channel_factorization_needs_outputs_of_one_pixel():
    optimizer = Net().optimizer({"wide": {"channel_factorization": True}})
    with pytest.raises(ValueError, match="those of 0:wide are 3 x 3"):
        optimizer.optimize(batches(1)[0])
    assert optimizer.steps == 0
