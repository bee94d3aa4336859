"""What the ranks tell JAX when they join. The mesh itself runs in tests/optim/test_mesh.py."""

import contextlib
import os
import socket
import types

import jax
import pytest
from jax._src import xla_bridge
from jax._src.lib import _jax

from accel_opt.sync import World, mesh


@pytest.fixture
def world(monkeypatch):
    """One rank, whose JAX has not started and stays as it is."""
    monkeypatch.setattr(os, "environ", {"SLURM_JOB_ID": "77", "ACCEL_OPT_MESH": "1"})
    monkeypatch.setattr(jax.distributed, "initialize", lambda *_, **__: pytest.fail("It went on to join."))
    monkeypatch.setattr(xla_bridge, "backends_are_initialized", lambda: False)
    monkeypatch.setattr(xla_bridge, "register_backend_factory", lambda *_, **__: None)
    world = World()
    world._watch = types.SimpleNamespace(timeout=10)
    return world


def test_two_meshes_in_one_slurm_job_get_a_port_each(world, monkeypatch):
    addresses = []

    def coordinate(address, size, rank, *, cluster_detection_method, coordinator_bind_address, **_):
        host, port = address.split(":")
        assert (host, coordinator_bind_address, cluster_detection_method) == ("127.0.0.1", address, "deactivate")
        addresses.append(stack.enter_context(socket.create_server((host, int(port)))).getsockname())

    monkeypatch.setattr(jax.distributed, "initialize", coordinate)
    with contextlib.ExitStack() as stack:
        mesh.start(world)
        mesh.start(world)
    assert len(set(addresses)) == 2


@pytest.mark.parametrize(
    ("module", "name"), [(_jax, "make_gloo_tcp_collectives"), (xla_bridge, "backends_are_initialized")]
)
def test_a_jax_without_a_private_function_forms_no_mesh_and_says_so(world, module, name, monkeypatch):
    monkeypatch.delattr(module, name)
    assert mesh.start_if_suited(world).endswith(name)
    with pytest.raises(RuntimeError, match=f"this JAX has no .*{name}. .*transport='host'"):
        mesh.start(world)


def test_a_private_function_with_other_arguments_is_explained(world, monkeypatch):
    monkeypatch.setattr(_jax, "make_gloo_tcp_collectives", lambda: None)
    monkeypatch.setattr(xla_bridge, "register_backend_factory", lambda _, factory, **__: factory())
    with pytest.raises(RuntimeError, match="cannot keep XLA's collectives on loopback.*ACCEL_OPT_MESH=0"):
        mesh._keep_gloo_on_loopback()
