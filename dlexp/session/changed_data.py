"""Check, before a sweep is resumed, that its data is still the same."""

from collections.abc import Callable, Sequence

from dlexp.config.command import Command, Job
from dlexp.display.console import Screen
from dlexp.errors import DlexpError
from dlexp.results.schema import Result
from dlexp.session import fingerprint
from dlexp.session.node import Listing


def refuse_if_changed(
    earlier: Sequence[tuple[Job, Result]],
    list_data: Callable[[Job], Listing],
    command: Command,
    screen: Screen,
) -> None:
    """Raise `UsageError` if a job's data differs from what its stored result was measured on.

    Args:
        earlier: The jobs that have stored figures, each with its stored result.
        list_data: Lists a job's data as it is now.
        command: The sweep. If a launcher runs it, this machine need not see the data.
        screen: Where to say what could not be compared.
    """
    for job, result in earlier:
        if job.refusal or not (result.data and result.data.fingerprint):
            continue
        try:
            now = list_data(job).fingerprint
        except DlexpError as error:
            if not command.launcher:
                raise fingerprint.refusal(result, f"it cannot be listed ({error})") from None
            screen.say(f"The data of {job.name} is not visible here. Its jobs check it.")
            continue
        if how := fingerprint.difference(result.data.fingerprint, now):
            raise fingerprint.refusal(result, how)
    if any(r.data and not (r.data.synthetic or r.data.fingerprint) for _, r in earlier):
        screen.say(
            "The sweep has no fingerprint of its data, so only the number of samples and "
            "their total size are compared."
        )
