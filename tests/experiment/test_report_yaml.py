"""A report reads a config for every run, so the YAML reader has a quick way for those. It must change nothing."""

import random

import pytest
import yaml

from accel_opt.experiment import loading, yaml_reader

pytestmark = [pytest.mark.graphless, pytest.mark.skipif(not yaml.__with_libyaml__, reason="needs libyaml")]

WORDS = [
    "a",
    "b",
    "no",
    "None",
    "null",
    "true",
    "1",
    "01",
    "1.0",
    "100.000",
    "1e-4",
    "-3",
    "1_0",
    "m:f",
    "1:30",
    "a/b-v1",
]


def typed(value):
    if isinstance(value, dict):
        return [(typed(key), typed(item)) for key, item in value.items()]
    return (list, list(map(typed, value))) if isinstance(value, list) else (type(value), value)


def outcome(text):
    try:
        return typed(yaml_reader.parse(text, "it"))
    except ValueError as error:
        return str(error)


def test_a_runs_config_needs_none_of_the_slow_parser(monkeypatch):
    for name in ("ppo_cartpole", "rainbow_pong", "sac_pendulum"):
        text = yaml_reader.dump(loading.load_config(name).model_dump())
        expected = outcome(text)  # Text always goes the slow way, and only a file's bytes the quick one.
        with monkeypatch.context() as patch:
            patch.setattr(yaml, "load", None)
            assert outcome(text.encode()) == expected


def test_both_ways_give_the_same_values_types_and_messages():
    choose = random.Random(0).choice

    def line():
        value = choose([*WORDS, "[]", "{}", "''", "'no'", "'1'"])
        content = choose([f"{choose(WORDS)}: {value}"] * 3 + [f"{choose(WORDS)}:", value])
        return " " * choose([0, 0, 0, 1, 2, 2]) + "- " * choose([0, 0, 0, 1, 2]) + content + "\n"

    texts = ["".join(line() for _ in range(choose([1, 2, 3, 4]))) for _ in range(2000)]
    texts += ["".join(" " * level + "a:\n" for level in range(depth)) for depth in range(29, 36)]
    results = [outcome(text) for text in texts]
    assert 500 < sum(isinstance(result, str) for result in results) < 1500
    assert [outcome(text.encode()) for text in texts] == results
