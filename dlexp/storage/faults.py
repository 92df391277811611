"""Why one request failed, in terms that are the same for every client."""

import errno
import socket
import ssl
from collections.abc import Iterator


class Fault(Exception):
    """Asking again would not help. The text is the cause; the caller knows the store and key."""

    attempts = 1


class Missing(Fault):
    """The key is gone, or of another length than when it was listed."""


class NoBucket(Fault):
    pass


class Denied(Fault):
    """The credentials are wrong, or do not allow this."""


class Transient(Fault):
    """Worth another try."""


class Unreachable(Transient):
    """No connection could be made."""


class Silent(Transient):
    """The server took the request, and then sent nothing for too long."""


class NoReply(Transient):
    """The server closed the connection in place of a reply."""


class Short(Transient):
    """A reply was complete, but held fewer bytes than were asked for."""


def from_status(status: int, code: str = "", message: str = "") -> Fault:
    """The fault that an HTTP error stands for. `code` is S3's name for it."""
    cause = f"HTTP {status} {code}".strip() + (f": {message.rstrip('.')}" if message else "")
    if code == "NoSuchBucket":
        return NoBucket(cause)
    if status == 404:
        return Missing(cause)
    if status == 416:
        return Missing("it is shorter than when listed")
    if status in (408, 429) or (status >= 500 and status != 501) or code == "RequestTimeout":
        return Transient(cause)
    if status in (401, 403):  # never skipped: expired credentials would skip all that is left
        return Denied(f"{cause}. Check the credentials, and that they allow this")
    if status in (301, 307) or code == "AuthorizationHeaderMalformed":
        return Fault(f"{cause}. Check storage.region and storage.endpoint")
    return Fault(cause)


def stored_gzipped() -> Fault:
    return Missing(
        "it is stored with Content-Encoding: gzip, so it arrives unpacked, and neither its size "
        "nor its ranges hold. Upload it without that encoding"
    )


def bad_certificate(detail: str) -> Fault:
    return Fault(
        f"its certificate is not trusted ({detail}). Set storage.verify to your CA's bundle"
    )


def from_network(error: BaseException) -> Fault:
    """The fault behind a client's error, found by looking through what it wraps."""
    causes = list(_causes(error))
    for cause in causes:
        if isinstance(cause, ssl.SSLCertVerificationError):
            return bad_certificate(getattr(cause, "verify_message", None) or str(cause))
    for cause in causes:
        name = type(cause).__name__
        if isinstance(cause, socket.gaierror):
            return Unreachable("its host name is unknown")
        if isinstance(cause, ssl.SSLError) and "WRONG_VERSION_NUMBER" in str(cause):
            return Fault("it does not speak https. Try http://")
        if isinstance(cause, OSError) and cause.errno in _NO_CONNECTION:
            return Unreachable(_NO_CONNECTION[cause.errno])
        if name in ("ConnectTimeoutError", "ConnectionTimeoutError"):  # botocore, aiohttp
            return Unreachable("connecting timed out")
    if any(isinstance(cause, TimeoutError) for cause in causes):
        return Silent("it stopped answering")
    return Transient(f"the reply broke off ({type(error).__name__}: {str(error)[:200]})")


_NO_CONNECTION: dict[int | None, str] = {
    errno.ECONNREFUSED: "the connection was refused",
    errno.EHOSTUNREACH: "there is no route to it",
    errno.ENETUNREACH: "there is no route to it",
}


def _causes(error: BaseException | None) -> Iterator[BaseException]:
    for _ in range(10):
        if error is None:
            return
        yield error
        error = error.__cause__ or error.__context__
