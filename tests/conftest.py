import os

import pytest
from hypothesis import settings

from tests.support import REPO, write_numbered

settings.register_profile(
    "seeded", derandomize=True, deadline=None, database=None, max_examples=150
)
settings.load_profile("seeded")


@pytest.fixture(scope="session", autouse=True)
def _isolated(tmp_path_factory):
    os.environ["DLEXP_CACHE_DIR"] = str(tmp_path_factory.mktemp("cache"))
    os.environ["MLFLOW_DISABLE_TELEMETRY"] = "true"
    os.environ["MLFLOW_MODEL_CATALOG_URI"] = ""
    os.environ["PYTHONPATH"] = str(REPO)  # commands that tests start find tests.fakes


@pytest.fixture(autouse=True)
def _in_empty_folder(tmp_path_factory, monkeypatch):
    monkeypatch.chdir(tmp_path_factory.mktemp("cwd"))


@pytest.fixture(scope="session")
def numbered(tmp_path_factory):
    """50 images whose pixels say their id. Shared: do not change it."""
    return write_numbered(tmp_path_factory.mktemp("numbered"), 50)


def pytest_sessionfinish(session):
    """CI has everything, so a skip there is a check that silently stopped running."""
    reporter = session.config.pluginmanager.get_plugin("terminalreporter")
    if os.environ.get("DLEXP_NO_SKIPS") and reporter.stats.get("skipped"):
        reporter.write_line("DLEXP_NO_SKIPS is set, and tests were skipped.")
        session.exitstatus = pytest.ExitCode.TESTS_FAILED
