"""What the ranks tell JAX when they join. The mesh itself runs in tests/optim/test_mesh.py."""

import contextlib
import os
import socket
import stat
import tempfile
from pathlib import Path

import jax
import pytest
from jax._src import distributed, xla_bridge
from jax._src.lib import _jax

from accel_opt.sync import World, mesh


@pytest.fixture
def world(monkeypatch):
    """One rank, whose JAX has not started and stays as it is."""
    monkeypatch.setattr(os, "environ", {"SLURM_JOB_ID": "77", "ACCEL_OPT_MESH": "1"})
    monkeypatch.setattr(jax.distributed, "initialize", lambda *_, **__: pytest.fail("It went on to join."))
    monkeypatch.setattr(xla_bridge, "backends_are_initialized", lambda: False)
    monkeypatch.setattr(xla_bridge, "register_backend_factory", lambda *_, **__: None)
    return World()


def test_on_one_host_only_the_owner_can_reach_the_coordinator(world, monkeypatch):
    calls = []
    monkeypatch.setattr(jax.distributed, "initialize", lambda address, *_, **options: calls.append((address, options)))
    monkeypatch.setattr(tempfile, "tempdir", "/tmp")
    mesh.start(world, timeout=10)
    ((address, options),) = calls
    scheme, path = address.split(":")
    assert (scheme, options["coordinator_bind_address"]) == ("unix", address)
    assert stat.S_IMODE(Path(path).parent.stat().st_mode) == 0o700


def test_without_a_common_folder_two_meshes_in_one_slurm_job_get_a_port_each(world, monkeypatch, tmp_path):
    addresses = []
    monkeypatch.setattr(tempfile, "tempdir", str(tmp_path / "missing"))

    def coordinate(address, size, rank, *, cluster_detection_method, coordinator_bind_address, **_):
        host, port = address.split(":")
        assert (host, coordinator_bind_address, cluster_detection_method) == ("127.0.0.1", address, "deactivate")
        addresses.append(stack.enter_context(socket.create_server((host, int(port)))).getsockname())

    monkeypatch.setattr(jax.distributed, "initialize", coordinate)
    with contextlib.ExitStack() as stack:
        mesh.start(world, timeout=10)
        mesh.start(world, timeout=10)
    assert len(set(addresses)) == 2


def test_on_one_host_gloo_listens_on_loopback(world, monkeypatch):
    factories = {}
    monkeypatch.setattr(jax.distributed, "initialize", lambda *_, **__: None)
    monkeypatch.setattr(distributed.global_state, "client", "coordinator")
    monkeypatch.setattr(xla_bridge, "register_backend_factory", lambda name, make, **_: factories.update({name: make}))
    monkeypatch.setattr(xla_bridge, "make_cpu_client", lambda collectives: collectives)
    monkeypatch.setattr(_jax, "make_gloo_tcp_collectives", lambda *arguments: arguments)
    mesh.start(world, timeout=10)
    assert factories["cpu"]() == ("coordinator", "127.0.0.1")
