"""What a training program gets into its process."""

import tomllib

import pytest

from tests.support import REPO, python


def test_training_loads_neither_mlflow_nor_a_second_openmp(numbered):
    code = f"""
import sys, threadpoolctl, torch, torchvision.transforms as T
def runtimes():
    return [i["filepath"] for i in threadpoolctl.threadpool_info() if i["user_api"] == "openmp"]
torchs = runtimes()
import dlexp
transform = dlexp.compile(T.Compose([T.RandomResizedCrop(8), T.ToTensor()]))
with dlexp.batches(["dataset.path={numbered}", "loader=pipeline"], transform=transform) as batches:
    assert sum(len(batch["id"]) for batch in dlexp.watch(batches, quiet=True)) == 50
print("mlflow" in sys.modules, runtimes() == torchs)"""
    assert python(code).split() == ["False", "True"]


@pytest.mark.slow  # it needs the checkout
def test_the_short_requirements_have_the_projects_bounds():
    lines = (REPO / "requirements-training.txt").read_text().splitlines()
    project = tomllib.loads((REPO / "pyproject.toml").read_text())["project"]
    assert {line for line in lines if line[0] != "#"} < set(project["dependencies"])
