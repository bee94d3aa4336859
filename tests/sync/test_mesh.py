"""What the ranks tell JAX when they join. The mesh itself runs in tests/optim/test_mesh.py."""

import contextlib
import math
import os
import socket
import stat
import tempfile
from pathlib import Path

import jax
import pytest
from jax._src import distributed, xla_bridge
from jax._src.lib import _jax

from accel_opt.sync import World, mesh, placement
from tests import ranks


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


@pytest.mark.parametrize(("timeout", "expected"), [(0.5, 30), (600, 630), (math.inf, 10**6)])
def test_jax_gives_up_on_a_silent_rank_only_after_we_do(world, monkeypatch, timeout, expected):
    given = {}
    monkeypatch.setattr(jax.distributed, "initialize", lambda *_, **options: given.update(options))
    mesh.start(world, timeout=timeout)
    assert given["heartbeat_timeout_seconds"] == expected


def test_nccl_is_ruled_out_on_mig_instances_even_if_a_mesh_is_asked_for(world, monkeypatch):
    monkeypatch.setattr(mesh, "_can_use_gpus", lambda: True)
    for names, expected in [(["GPU-a", "GPU-b"], None), (["GPU-a", "MIG-b"], "a rank's GPU is a MIG instance")]:
        facts = [mesh.own_facts(placement.gpu_for(rank, [names] * 2)) for rank in range(2)]
        assert (mesh.obstacle(facts), mesh.nccl_obstacle(facts)) == (None, expected)


@pytest.mark.graphless
def test_xla_takes_the_flags_in_a_file_and_shares_no_autotuning(tmp_path):
    """XLA's own record of a user's function shows both."""
    (tmp_path / "flags").write_text(f"\n--xla_dump_to={tmp_path}\n")
    code = """
        import jax
        from accel_opt.sync import World, mesh

        mesh.start(World(), timeout=float("inf"))
        jax.jit(lambda users: users + 1)(1)
    """
    status, output = ranks.run_code(None, code, XLA_FLAGS=tmp_path / "flags", JAX_PLATFORMS="cpu")
    assert status == 0, output
    assert "xla_gpu_shard_autotuning: false" in next(tmp_path.glob("*lambda*.debug_options")).read_text()


def test_a_users_own_choice_of_autotuning_stays_and_a_missing_file_is_named(world, monkeypatch, tmp_path):
    monkeypatch.setattr(jax.distributed, "initialize", lambda *_, **__: None)
    file = tmp_path / "flags"
    os.environ["XLA_FLAGS"] = str(file)
    with pytest.raises(ValueError, match="XLA_FLAGS names the file .*flags', which cannot be read"):
        mesh.start(world, timeout=10)
    file.write_text("--xla_gpu_shard_autotuning=true")
    mesh.start(world, timeout=10)
    assert os.environ["XLA_FLAGS"] == str(file)
