"""A stand-in for the session of a study. Its results come from a function, and nothing runs."""

from contextlib import contextmanager

from dlexp.results.schema import Node
from tests.results.test_results import made_up


class ModelledSession:
    """`model(job, result)` returns a trial's rate, or None if it fails. It may edit the result."""

    def __init__(self, model):
        self.model, self.results, self.jobs = model, [], []

    def prepare(self, job):
        pass

    def publish(self, job, result):
        pass

    def run(self, jobs):
        (job,) = jobs
        self.jobs.append(job)
        result = made_up("trial", [100])
        result.config, result.options, result.ran = job.config, job.options, {}
        result.topology = [Node(node=0, host="h", ranks=1, cpus=2)]
        summary = result.summary
        summary.cpu_s_per_sample, summary.peak_memory_bytes = 1e-6, 10**6
        summary.stage_s_per_sample = {"transfer": 0, "step": None}
        summary.stage_blocked_s_per_sample = {}
        if (rate := self.model(job, result)) is None:
            result.status, result.error = "failed", "it broke"
        else:
            summary.samples_per_s = rate
        self.results.append(result)
        return [result]


def install(monkeypatch, model):
    """Make the studies run their trials on the model, and return the session."""
    session = ModelledSession(model)

    @contextmanager
    def open_session(command, screen, brief):
        command.folder.mkdir(parents=True, exist_ok=True)
        yield session

    monkeypatch.setattr("dlexp.studies.trials.open_session", open_session)
    return session
