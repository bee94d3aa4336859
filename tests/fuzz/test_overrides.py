"""Any override or config file gives a ConfigError, or a config that a run could write down and resume from."""

import collections

import pytest

from accel_opt.experiment import yaml_reader
from accel_opt.experiment.config import ConfigError, by_dotted_key
from accel_opt.experiment.loading import load_config, validate
from tests.fuzz import mutations

pytestmark = pytest.mark.graphless

BASE = "total_steps: 100\nenv: {id: CartPole-v1}\nagent:\n  name: ppo\noptimizer.learning_rate: 1e-3\n"
TAGS = ["int", "float", "bool", "null", "str", "binary", "timestamp", "set", "omap", "pairs", "seq", "map", "merge"]
WORDS = ["1", "0", "-1", "2.5e3", "1e999", "1e-999", "1_0", "9" * 400, "9" * 5000, "100.000", ".nan", "nan", "0x1f"]
WORDS += ["true", "null", "None", "~", "", "a", "adam", "ppo", "dqn", "2024-13-45", "2024-01-01", "é", "\x85", "\u2028"]
WORDS += [
    "\udc80",
    '"\\ud800"',
    '"\\U99999999"',
    '"\\0"',
    '"\\x85"',
    "'1e3'",
    "'<<'",
    "<<",
    "=",
    "*a",
    "&a 1",
    "~nobody0",
]
MARKS = [*"[]{}:,.=&*!|>'\"#%@`\\-? \n\t\0", "\r", "---", "<<: ", "\ufeff", "extends: ", "kwargs", "%YAML 1.1\n"]


def value(rng, depth=0):
    kind = rng.random() if depth < 3 else 1
    if kind < 0.12:
        return f"!!{rng.choice(TAGS)} {value(rng, depth + 1)}"
    if kind < 0.22:
        return f"[{', '.join(value(rng, depth + 1) for _ in range(rng.randint(0, 2)))}]"
    if kind < 0.4:
        keys = rng.sample([*WORDS, *["name", "kwargs", "a.b"] * 5], rng.randint(0, 2))
        return f"{{{', '.join(f'{key}: {value(rng, depth + 1)}' for key in keys)}}}"
    return rng.choice(WORDS)


@pytest.fixture
def file(tmp_path):
    (tmp_path / "config.yaml").write_text(BASE)
    return tmp_path / "config.yaml"


def outcome(file, *overrides):
    try:
        config = load_config(file, overrides)
    except ConfigError as error:
        assert "override" in str(error) or file.name in str(error)
        return "refused"
    written = yaml_reader.dump(config.model_dump(mode="json")).encode()
    again = validate(yaml_reader.parse(written, "config.yaml"), "config.yaml")
    assert again == config and again.fingerprint() == config.fingerprint() and not config.changes_from(again)
    return "taken"


def test_overrides(file):
    keys = list(by_dotted_key(load_config(file).model_dump()))
    free = ["env.kwargs", "env.kwargs.x", "env.kwargs.X.y", "env.wrappers", "optimizer.update_method_args.beta1"]
    free += ["agent", "agent.name", "env", "env.id", "env.kwargs" + ".a" * 40, "env.kwargs" + ".a" * 2000]
    outcomes = collections.Counter()
    for rng in mutations.cases(700):
        override = f"{rng.choice(rng.choice([keys, free]))}={value(rng)}"
        if rng.random() < 0.3:
            override = mutations.of_sequence(rng, override, MARKS + WORDS)
        print(ascii(override)[:200])
        outcomes[outcome(file, override)] += 1
    assert min(outcomes["taken"], outcomes["refused"]) > 30


def test_files(file):
    outcomes = collections.Counter()
    for rng in mutations.cases(400):
        key = rng.choice(["extends", "extends", "env.kwargs", "env.kwargs.x", "seed", "<<", "a" + ".a" * 400])
        text = f"{BASE}{key}: {value(rng)}\n"
        text = mutations.of_sequence(rng, text, MARKS + WORDS) if rng.random() < 0.3 else text
        data = text.encode(rng.choice(["utf-8", "utf-8", "utf-16"]), "replace")
        file.write_bytes(data := mutations.of_bytes(rng, data) if rng.random() < 0.2 else data)
        print(data[-200:])
        outcomes[outcome(file)] += 1
    assert min(outcomes["taken"], outcomes["refused"]) > 10


def test_a_config_too_large_to_read_back_is_refused(file):
    assert [outcome(file, f"env.kwargs.x=[&a {'x' * 1000}{', *a' * count}]") for count in (5, 140)] == [
        "taken",
        "refused",
    ]
