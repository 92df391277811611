"""A program that was written against a release keeps working. Only additions pass."""

import json
from pathlib import Path

import pytest

from dlexp import cli
from dlexp.session.resume import RELEASED_DEFAULTS
from tests.release import interface
from tests.support import experiment

RELEASED = json.loads((Path(__file__).parent / "6461776/interface.json").read_text())
NOW = json.loads(json.dumps(interface.describe()))


def takes_the_same_calls(then, now):
    """Each old parameter keeps its place and its default, and each new one is optional."""
    positional = [parameter for parameter in then if "POSITIONAL" in parameter]
    added = [parameter for parameter in now if parameter not in then]
    return (
        now[: len(positional)] == positional
        and set(then) <= set(now)
        and all(" =" in parameter or "VAR_" in parameter for parameter in added)
    )


@pytest.mark.parametrize(
    ("now", "compatible"),
    [
        (["a POSITIONAL", "b POSITIONAL =1", "c KEYWORD_ONLY =2"], True),
        (["a POSITIONAL", "b POSITIONAL =1", "c KEYWORD_ONLY"], False),
        (["a POSITIONAL", "c POSITIONAL =2", "b POSITIONAL =1"], False),
        (["a POSITIONAL", "b POSITIONAL =2"], False),
        (["a POSITIONAL"], False),
    ],
)
def test_the_check_of_signatures(now, compatible):
    assert takes_the_same_calls(["a POSITIONAL", "b POSITIONAL =1"], now) == compatible


def test_nothing_has_left_dunder_all():
    assert set(RELEASED["all"]) <= set(NOW["all"])


@pytest.mark.parametrize("name", RELEASED["names"])
def test_a_name(name):
    then, now = RELEASED["names"][name], interface.describe_name(name)
    for names in ("bases", "members"):
        assert set(then.get(names, ())) <= set(now.get(names, ()))
    assert set(now.get("required", ())) <= set(then.get("required", ()))
    assert now.get("tuple") == then.get("tuple")  # programs unpack them
    assert now.get("value") == then.get("value")
    for call, parameters in then.get("calls", {}).items():
        assert takes_the_same_calls(parameters, now["calls"][call]), call


@pytest.mark.parametrize("option", RELEASED["options"])
def test_an_options_keys_and_defaults(option):
    """A default that moves, and a key that is new, must tell --resume what the release did."""
    then, now = RELEASED["options"][option], NOW["options"][option]
    assert then.keys() <= now.keys()
    for key, value in now.items():
        if (key, value) == (
            "loader.readers",
            "auto",
        ):  # it starts there; `max_readers` is the change
            assert experiment("loader=pipeline").loader.readers == then[key]
        elif key in then:
            assert RELEASED_DEFAULTS.get(key, value) == then[key], key
        else:
            assert key in RELEASED_DEFAULTS


def test_flags_and_verbs():
    assert set(RELEASED["verbs"]) <= set(NOW["verbs"])
    values = {"-c": "job", "--cfg": "job", "--threshold": "0.1"}
    switches = ("-m", "--multirun", "--version", "-h", "--help", "--resolve")
    for flag in {*RELEASED["flags"], *switches}:
        words = [flag] if flag in switches else [flag, values.get(flag, "1")]
        assert cli._parse(words) != cli._parse([]), flag
