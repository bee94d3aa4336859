import pytest

from accel_opt.experiment import yaml_reader
from accel_opt.experiment.config import Config, ConfigError, load_config, shipped

pytestmark = pytest.mark.graphless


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
        ("agent.name=sac", "agent.name must be a2c, dqn or ppo, not 'sac'"),
        ("agent=5", "agent is 5"),
        ("agent.gamma=1.5", "agent.gamma is 1.5"),
        ("total_steps=true", "total_steps is True"),
        ("total_steps=1.5", "total_steps is 1.5"),
        ("env={}", "env.id is missing"),
        ("optimizer.update_method=adan", "update rule 'adan'"),
        ("agent.minibatch_size=999", "minibatch_size exceeds the batch"),
        ("seed", "must look like key=value"),
        ("total_steps.x=1", "looks inside 'total_steps'"),
        ("seed=[1", "override 'seed=\\[1', line 1"),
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
