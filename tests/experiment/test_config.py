import contextlib
import dataclasses

import pytest

from accel_opt.experiment import yaml_reader
from accel_opt.experiment.config import Config, ConfigError
from accel_opt.experiment.loading import load_config, shipped
from accel_opt.experiment.placing import place
from accel_opt.optim.strategies import Single
from accel_opt.rl import memory
from accel_opt.rl.envs.interface import Spaces
from accel_opt.rl.group import Group
from accel_opt.sync import world
from accel_opt.sync.stores import wire
from accel_opt.sync.stores.store import Schema

pytestmark = pytest.mark.graphless
SIZES = ["env.count", "env.workers", "agent.epochs", "agent.rollout_steps", "network.recurrent_size", "eval.episodes"]


def doubling(levels, pattern):
    return "\n".join(
        ["a0: &a0 {x: 1}", *(f"a{n + 1}: &a{n + 1} {pattern.format(n=n)}" for n in range(levels))]
    ).encode()


@pytest.mark.parametrize("name", sorted(shipped()))
def test_shipped_configs_are_valid_and_survive_being_written(name):
    config = load_config(name)
    assert config.env.count >= 4
    assert Config(**yaml_reader.parse(yaml_reader.dump(config.model_dump()), name)) == config


def test_scalars_mean_what_people_mean():
    text = "\ufeff[1e-4, 2.5e6, 1_000_000, 010, 12:00:00, no, True, null, 2024-01-01, '1e3']\r\n"
    expected = [1e-4, 2.5e6, 10**6, 10, "12:00:00", "no", True, None, "2024-01-01", "1e3"]
    assert yaml_reader.parse(text.encode(), "") == expected == yaml_reader.parse(yaml_reader.dump(expected), "")


def test_overrides_are_converted_by_the_schema():
    overrides = ["total_steps=2.5e4", "optimizer.learning_rate='3e-4'", "network.hidden=[8, 9]", "device=CPU"]
    config = load_config("ppo_cartpole", [*overrides, "env.kwargs.name=a=b", "network.shared=yes", "agent.name=PPO"])
    assert (config.total_steps, config.optimizer.learning_rate, config.network.hidden) == (25_000, 3e-4, [8, 9])
    assert (config.device, config.env.kwargs, config.network.shared) == ("cpu", {"name": "a=b"}, True)


@pytest.mark.parametrize(
    ("override", "message"),
    [
        ("optimizer.learning_rat=1", "key 'optimizer.learning_rat'. Did you mean 'optimizer.learning_rate'"),
        ("agent.epoch=1", "key 'agent.epoch'. Did you mean 'agent.epochs'"),
        ("sed=1", "key 'sed'. Did you mean 'seed'"),
        ("agent.name=trpo", "agent.name must be a2c, acktr, dqn, .*, not 'trpo'"),
        ("agent=5", "agent is 5"),
        ("agent.gamma=1.5", "agent.gamma is 1.5"),
        ("total_steps=true", "total_steps is True"),
        ("total_steps=1.5", "total_steps is 1.5"),
        ("env={}", "env.id is missing"),
        ("optimizer.update_method=adan", "update rule 'adan'"),
        ("agent.minibatch_size=999", "minibatch_size exceeds the batch"),
        ("seed", "must look like key=value"),
        ("total_steps.x=1", "looks inside 'total_steps'"),
        ("seed=[1", "override 'seed=\\[1': its value, line 1"),
        ("total_steps=100,000", "total_steps is '100,000': a comma could mark"),
        ("optimizer.learning_rate=0,001", "a comma could mark"),
        *((f"{key}=1e9", f"{key} is .*less than or equal to") for key in SIZES),
        ("network.hidden=[1e9]", "network.hidden.0 is"),
        ("total_steps=100.000", "the point in 100.000 could mark"),
    ],
)
def test_mistakes_are_named(override, message):
    with pytest.raises(ConfigError, match=message):
        load_config("ppo_cartpole", [override])


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (b"seed: 1\nseed: 2", "line 2: the key 'seed' is repeated"),
        (b"", "must hold keys"),
        (b"id: caf\xe9", "not UTF-8"),
        (b"seed: 1\nSeed: 2", "'Seed' is repeated in another spelling"),
        (b"env: {id: a}\nenv.id: b", "'env.id' is repeated"),
        (b"env:\n\tid: a", r"line 2.*'\\t'"),
        ("a:\xa01\nb: 2".encode(), "line 2"),
        (b"extends: mine.yaml", "extends itself"),
        (b"extends: ppo_cartpol", "Did you mean 'ppo_cartpole'"),
        (b"extends: [" + b"ppo_cartpole, " * 16 + b"]", "limit of 16 files"),
        (b"a: &a [*a]", "inside its own anchor"),
        pytest.param(b"#" * 200_000, "limit of 128 KiB", id="size"),
        pytest.param(b"a: " + b"[" * 50_000, "nested more than 32", id="nesting"),
        pytest.param(doubling(40, "[*a{n}]"), "nested more than 32", id="nested aliases"),
        pytest.param(doubling(20, "[*a{n}, *a{n}, *a{n}]"), "more than 100,000 values", id="aliases"),
        pytest.param(doubling(20, "{{<<: [*a{n}, *a{n}, *a{n}]}}"), "more than 100,000 values", id="merges"),
        (b"seed: !!python/name:os.getcwd", "python/name"),
    ],
)
def test_bad_files_are_named(content, message, tmp_path):
    (tmp_path / "mine.yaml").write_bytes(content)
    with pytest.raises(ConfigError, match=f"mine.yaml.*{message}"):
        load_config(tmp_path / "mine.yaml")


def test_an_unknown_config_suggests_a_shipped_one():
    with pytest.raises(ConfigError, match="Did you mean 'ppo_cartpole'"):
        load_config("ppo_cartpol")


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16"])
def test_a_file_as_people_save_it_is_the_same_run(encoding, tmp_path):
    text = """
        Extends: PPO_CartPole
        Total_Steps: "2.5e6"
        checkpoint.every_steps: 1_000_000
        Agent: {Name: PPO, Epochs: '3'}
        optimizer:
          learning_rate: 1e-4
          update_method: Adam
          update_method_args: {Epsilon: "1e-7"}
          grad_norm_clip: None
        log:
    """
    (tmp_path / "mine.yaml").write_text(text, encoding, newline="\r\n")
    overrides = ["total_steps=2500000", "checkpoint.every_steps=1000000", "agent.epochs=3"]
    overrides += [f"optimizer.{change}" for change in ("learning_rate=0.0001", "grad_norm_clip=null")]
    expected = load_config("ppo_cartpole", [*overrides, "optimizer.update_method_args.epsilon=0.0000001"])
    assert load_config(tmp_path / "mine.yaml") == expected


def test_extends_merges_sections_and_errors_name_the_file_that_set_the_key(tmp_path):
    (tmp_path / "bases").mkdir()
    (tmp_path / "bases/wide.yaml").write_text("extends: ppo_cartpole\nnetwork: {hidden: [9]}\nenv.kwargs: {Aa.b: 1}")
    (tmp_path / "bases/dqn.yaml").write_text("extends: wide.yaml\nagent: {name: dqn, double: true}")
    (tmp_path / "mine.yaml").write_text("extends: bases/dqn.yaml\nagent: {n_step: 2}\nenv: {count: 5}")
    config = load_config(tmp_path / "mine.yaml")
    assert (config.network.hidden, config.env.id, config.env.count) == ([9], "CartPole-v1", 5)
    assert config.env.kwargs == {"Aa.b": 1}
    assert config.agent.model_dump(exclude_defaults=True) == {"name": "dqn", "double": True, "n_step": 2}
    (tmp_path / "bases/wide.yaml").write_text("extends: ppo_cartpole\nenv: {cuont: 3}")
    with pytest.raises(ConfigError, match="wide.yaml: Unknown key 'env.cuont'. Did you mean 'env.count'"):
        load_config(tmp_path / "mine.yaml")


@pytest.mark.parametrize(
    ("overrides", "served", "idle"),
    [
        (["asynchronous.elastic_period=2"], False, "asynchronous.elastic_period"),
        (["asynchronous.elastic_period=2"], True, None),
        (["strategy=sync", "asynchronous.store=server"], False, "asynchronous.store"),
        (["strategy=async", "asynchronous.elastic_alpha=0.5"], False, "asynchronous.elastic_alpha"),
        (["strategy=async", "sync.wire_dtype=bfloat16"], False, "sync.wire_dtype"),
        (["strategy=single", "sync.sharded=true"], False, "sync.sharded"),
        (["sync.accumulate=2"], True, "sync.accumulate"),
        (["sync.transport=mpi"], False, None),
    ],
)
def test_keys_for_another_strategy_are_refused(overrides, served, idle):
    fault = load_config("a2c_cartpole", overrides).fault_on(1, served=served)
    assert (fault and fault.partition(" is set, but would have no effect")[0]) == idle


@pytest.mark.parametrize("setting", ["desired_kl=0.01", "normalize_values=true"])
def test_what_needs_ranks_in_step_is_refused_under_async(setting):
    with pytest.raises(ConfigError, match=f"agent.{setting.partition('=')[0]} needs ranks that step together"):
        load_config("async_ppo_cartpole", [f"agent.{setting}"])


def test_the_arguments_of_a_users_rule_keep_their_case(tmp_path):
    (tmp_path / "mine.yaml").write_text("extends: dqn_cartpole\noptimizer.Update_Method_Args: {L2: 1, l2: {A: 2}}")
    own = ["optimizer.update_method=mine:rule", "optimizer.update_method_args.Beta=3"]
    assert load_config(tmp_path / "mine.yaml", own).optimizer.update_method_args == {"L2": 1, "l2": {"A": 2}, "Beta": 3}
    spellings = [f"optimizer.update_method_args.{key}" for key in ("epsilon=1", "Epsilon=2", "epsilon=3")]
    assert load_config("dqn_cartpole", spellings).optimizer.update_method_args == {"epsilon": 3}


def test_an_atari_config_takes_another_environment(tmp_path):
    (tmp_path / "mine.yaml").write_text("extends: dqn_pong\nenv.id: CartPole-v1")
    assert load_config(tmp_path / "mine.yaml").env.kwargs == {}
    assert load_config("dqn_pong", ["env.id=CartPole-v1"]).env.kwargs == {}
    assert load_config("dqn_pong", ["env.id=ALE/Boxing-v5"]).env.kwargs == {"repeat_action_probability": 0}


@pytest.mark.parametrize(
    ("name", "overrides"),
    [
        ("a2c_cartpole", ["agent.rollout_steps=1e6", "env.count=1e4"]),
        ("ppo_cartpole", ["agent.epochs=4000", "agent.rollout_steps=1e5"]),
        ("dqn_cartpole", ["agent.updates=6e4", "agent.batch_size=1e5"]),
        ("dqn_cartpole", ["network.hidden=[6e4,6e4]"]),
    ],
)
def test_sizes_that_are_too_large_only_together_are_refused_before_anything_is_built(name, overrides, monkeypatch):
    monkeypatch.setattr(memory, "available_bytes", lambda: 8e9)
    with pytest.raises(MemoryError, match=f"which has 8.0 GB. Lower .*{overrides[0].partition('=')[0]}"):
        place(load_config(name, overrides), Single(), Group(world()), None, contextlib.ExitStack())


def test_a_worker_is_told_just_the_keys_in_which_it_differs_from_its_server():
    def schema(*overrides, **spaces):
        spaces = dataclasses.replace(Spaces((4,), "float32", ((4, 1.0),), False, 2), **spaces)
        return Schema(length=1, dtype="float32", meaning=load_config("a3c_cartpole", overrides).label(spaces))

    server = schema()
    assert server == schema("seed=3", "env.count=2", "env.workers=1", "log.every_steps=1", "env.rescale_actions=false")
    assert server != schema(rescales_actions=True) != schema("env.kwargs.a=1") != server
    told = wire.explained(f"{wire.OTHER_LAYOUT}{server.layout}.", schema("agent.gamma=0.5"))
    assert told.endswith("which has: agent.gamma=0.99. This worker has: agent.gamma=0.5.")
