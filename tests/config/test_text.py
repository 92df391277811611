"""Fields that declare themselves as text or as paths, in built-in parts and in a user's."""

from pathlib import Path

import pytest

from dlexp.config.jobs import expand
from dlexp.contracts.text import LocalPath, Text
from dlexp.steps.sleep import Sleep
from tests.support import experiment


class Labelled(Sleep):
    label: Text = "none"
    table: LocalPath | None = None


OWN = ["step=sleep", f"step._target_={__name__}.Labelled"]
TYPED = {
    "dataset=files storage=s3 sampler=weighted": {
        "dataset.list": "é=1.txt",
        "dataset.delimiter": ",",
        "dataset.manifest": "007",
        "sampler.weights": "w(1).npy",
        "storage.profile": "007",
        "storage.endpoint": "http://[::1]:9000",
        "tracking.experiment": "2024",
    },
    "dataset=volumes storage=gcs": {
        "dataset.image_pattern": "[a]*é.npy",
        "dataset.label_key": "1.10",
        "storage.project": "007",
    },
    "dataset=records": {"dataset.tokenizer": "é.json", "dataset.fields.a": "007"},
    "dataset=images": {"dataset.classes": "007"},
}


@pytest.mark.parametrize("options", TYPED)
def test_built_in_text_keys_are_taken_as_typed(options, monkeypatch):
    monkeypatch.setattr("dlexp.contracts.Experiment.check", lambda self: None)
    words = [f"{key}={value}" for key, value in TYPED[options].items()]
    (job,) = expand([*options.split(), *words]).jobs
    for key, typed in TYPED[options].items():
        value = job.config
        for name in key.split("."):
            value = value[name]
        assert value == typed


def test_a_field_that_also_takes_a_list_leaves_brackets_to_hydra():
    assert experiment("dataset.path=x", "dataset.classes=[a,b]").dataset.classes == ["a", "b"]


def test_a_users_field_is_text_also_if_only_a_later_option_of_a_sweep_has_it():
    assert experiment(*OWN, "step.label=a=é").step.label == "a=é"
    words = [OWN[0], f"step._target_={Sleep.__module__}.Sleep,{__name__}.Labelled"]
    jobs = expand([*words, "step.label=007,1.10"], sweep=True).jobs
    assert [job.config["step"].get("label") for job in jobs] == [None, "007", "1.10"]


def test_a_path_names_the_same_file_when_the_ranks_change_folder():
    Path("t.csv").touch()
    step = experiment(*OWN, "step.table=t.csv", "step.label=t.csv", "hydra.job.chdir=true").step
    assert (step.table, step.label) == (str(Path("t.csv").absolute()), "t.csv")
