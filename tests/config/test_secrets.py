"""Secrets show nowhere, and masking changes nothing that runs."""

import traceback
from pathlib import Path

import pytest
from hypothesis import given
from hypothesis import strategies as st

import dlexp
from dlexp.cli import main
from dlexp.config.jobs import expand
from dlexp.config.overrides import parse
from dlexp.runtime.secrets import redact, redact_override
from tests.datasets.test_custom import custom, epoch
from tests.support import experiment


@pytest.mark.parametrize(
    ("text", "masked"),
    [
        ("postgresql://me:p@ss/w@db/x", "postgresql://me:***@db/x"),
        ("storage.secret_key=abc seed=1", "storage.secret_key=*** seed=1"),
        ("https://h/x?token=abc&y=1", "https://h/x?token=***&y=1"),
        ("http://host:9000/bucket/a@2x.png", "http://host:9000/bucket/a@2x.png"),
        ("max_tokens=512 password=1234", "max_tokens=512 password=***"),
        ({"endpoint": "http://KEY:pw@host"}, {"endpoint": "http://***:***@host"}),
        (
            {"password": "x", "token": None, "tokenizer": "t", "tokens": 5, "token_id": [0, 1]},
            {"password": "***", "token": None, "tokenizer": "t", "tokens": 5, "token_id": [0, 1]},
        ),
    ],
)
def test_secrets_are_masked(text, masked):
    assert redact(text) == masked


@pytest.mark.parametrize(
    "typed",
    ["512,1024", "0", "-1", "1e3", "true,false", "null", "[1,2]", "range(1,3)", "a,b", "007"],
)
@pytest.mark.parametrize("name", ["max_tokens", "pad_token_id", "eos_token", "key"])
def test_a_name_changes_nothing_that_hydra_gets(name, typed):
    def settings(name):
        return parse(f"dataset.factory.{name}={typed}", True, lambda key: False)

    for ours, ordinary in zip(settings(name), settings("width"), strict=True):
        assert ours.override == ordinary.override.replace("width", name)
        shown = f"{ours.key}=***" if typed in ("a,b", "007") else ordinary.label
        assert ours.label == shown.replace("width", name)


def test_counts_of_tokens_are_swept_and_stored_and_masked_values_keep_their_jobs_apart():
    keys = ["max_tokens=512,1024", "pad_token_id=0", "eos_token=a,b"]
    jobs = expand(["dataset=custom", *(f"dataset.factory.{key}" for key in keys)], True).jobs
    assert jobs[3].experiment.dataset.factory == {
        "max_tokens": 1024,
        "pad_token_id": 0,
        "eos_token": "b",
    }
    assert redact(jobs[3].config)["dataset"]["factory"] == {
        "max_tokens": 1024,
        "pad_token_id": 0,
        "eos_token": "***",
    }
    assert redact(jobs[3].name) == "dataset.factory.max_tokens=1024 dataset.factory.eos_token=***#2"


@given(st.integers() | st.floats(allow_nan=False, allow_infinity=False) | st.booleans())
def test_no_count_is_taken_for_a_secret(value):
    word = f"dataset.factory.max_tokens={value}"
    assert redact_override(word) == redact(word) == word


@pytest.mark.parametrize("secret", ["12345678", "a,b", "p=(w)é", "007"])
def test_a_storages_secret_is_taken_as_typed(secret):
    words = ["storage=s3", "storage.access_key=me", f"storage.secret_key={secret}"]
    (job,) = expand([*words, "dataset.path=s3://b/d"], sweep=True).jobs
    assert job.experiment.storage.secret_key == secret
    assert "storage.secret_key=***" in job.overrides


def test_a_free_form_secret_that_hydra_cannot_read_is_text():
    factory = experiment("dataset=custom", "dataset.factory.api_key=a=(b,").dataset.factory
    assert factory == {"api_key": "a=(b,"}


def everything_written(capsys):
    files = [file.read_bytes() for file in Path().rglob("*") if file.is_file()]
    return "".join(capsys.readouterr()) + b"".join(files).decode(errors="replace")


def test_a_part_declares_a_secret_whose_name_tells_nothing(numbered, capsys):
    words = ["storage._target_=tests.fakes.Locked", "storage.pin=31415926", "epochs=1"]
    assert main(["-m", *words, f"dataset.path={numbered}", "tracking.enabled=false"]) == 1
    written = everything_written(capsys)
    assert "*** is not the PIN" in written and "31415926" not in written


@pytest.mark.slow
def test_a_known_value_is_masked_in_a_runs_errors(capsys, monkeypatch):
    monkeypatch.setenv("HF_TOKEN", "hf_from_the_environment")
    assert main(custom("Leaking", "tracking.enabled=true", api_key="hunter2")) == 1
    assert main(custom("leaking", password="swordfish", also="${oc.env:HF_TOKEN}")) == 2
    written = everything_written(capsys)
    assert "Bearer *** has expired" in written and "refused *** with {'also': '***'}" in written
    assert not any(text in written for text in ("hunter2", "swordfish", "hf_from_the"))


@pytest.mark.parametrize("mode", ["loader.workers=0", "loader.workers=1", "loader=pipeline"])
def test_and_in_an_exception_with_its_causes(mode):
    words = custom("Leaking", mode, api_key="hunter" + "2")
    with pytest.raises(dlexp.SampleError) as raised:
        epoch(words)
    shown = "".join(traceback.format_exception(raised.value))
    assert "Bearer *** has expired" in shown and "hunter2" not in shown


def test_a_password_that_is_a_word_of_ours_breaks_no_result():
    result = dlexp.run(custom("leaking", password="failed"))
    assert result.status == dlexp.load(result.folder).status == "failed"


def test_a_counter_called_tokens_is_stored(numbered):
    words = [f"dataset.path={numbered}", "storage._target_=tests.fakes.CountingTokens"]
    result = dlexp.run([*words, "dataset=files", "epochs=1", "tracking.enabled=false"])
    assert dlexp.load(result.folder).epochs[0].counts == {"tokens": 50}
