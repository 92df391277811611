"""Parse the paths, URLs and server addresses that users give, and work with keys."""

import os
import re
from collections.abc import Callable
from typing import Annotated, NamedTuple
from urllib.parse import unquote, urlsplit

from pydantic import AfterValidator

from dlexp.contracts.text import TEXT
from dlexp.errors import UsageError

_READ_BY = {"s3": "s3", "s3a": "s3", "gs": "gcs", "gcs": "gcs", "file": "posix"}


def scheme(path: str) -> str | None:
    """Return the URL's scheme in lower case, such as "s3", or None if `path` is not a URL."""
    found = re.match(r"([A-Za-z][\w+.:-]*)://", path)
    return found[1].lower() if found else None


def wrong_url(url: str, storage: str) -> UsageError:
    """Return the error for a URL that `storage` cannot read. It names the storage that can."""
    if scheme(url) == "alluxio":
        inside = "/" + url.partition("://")[2].partition("/")[2]
        fix = f"Use storage=alluxio with its address, and dataset.path={inside}."
    else:
        fix = f"Use storage={_READ_BY.get(scheme(url) or '', 'fsspec')}."
    return UsageError(f"{url} is a URL that storage={storage} does not read. {fix}")


def components(path: str) -> list[str]:
    """Split a remote path into its components. Empty ones and "." are dropped, and ".." refused."""
    found = [name for name in path.split("/") if name not in ("", ".")]
    if ".." in found:
        raise UsageError(f"{path} holds '..', which means nothing on this storage.")
    return found


def not_remote(path: str, wanted: str) -> UsageError:
    """Return the error for a local path given to a remote storage, which `wanted` another kind."""
    return UsageError(
        f"dataset.path={path} is not {wanted}. To copy a folder of this machine into a local "
        "server, set storage.local=true and give no address."
    )


def bucket_path(root: str | None, path: str, storage: str, addressed: bool) -> tuple[str, str]:
    """Split `dataset.path` into a bucket and a key prefix, which is empty or ends in a slash.

    Args:
        root: `storage.root`, where a path without a scheme starts.
        path: `dataset.path`.
        storage: The storage's name, "s3" or "gcs". A URL of another storage is refused.
        addressed: Whether `storage.endpoint` is set, which allows a plain `BUCKET/FOLDER`.
    """
    whole = path if scheme(path) or root is None else f"{root}/{path}"
    if kind := scheme(whole):
        if _READ_BY.get(kind) != storage:
            raise wrong_url(whole, storage)
        whole = whole.partition("://")[2]
    elif root is None and (not addressed or os.path.exists(os.path.expanduser(path))):
        example = next(kind for kind, reader in _READ_BY.items() if reader == storage)
        raise not_remote(path, f"a URL such as {example}://BUCKET/FOLDER")
    bucket, *folders = components(whole) or [""]
    if not re.fullmatch(r"[\w.-]+", bucket, re.ASCII):
        raise UsageError(
            f"dataset.path={path} does not start with a bucket's name. An address goes in "
            "storage.endpoint, and keys in the environment."
        )
    return bucket, "".join(f"{name}/" for name in folders)


def join_key(folder: str, key: str) -> str:
    """Return a key's full name under `folder`, a prefix that is empty or ends in a slash.

    The empty key stands for the folder's own path.
    """
    return folder + key if key else folder.removesuffix("/")


def is_listed_file(key: str, ignore: Callable[[str], bool]) -> bool:
    """Return whether a listed key is a file that is not ignored. `dir/` only marks a folder."""
    return bool(key) and not key.endswith("/") and not any(map(ignore, key.split("/")))


class Address(NamedTuple):
    """The address of an HTTP server, with the login that its URL contained, if any."""

    scheme: str
    host: str
    port: int | None = None
    path: str = ""
    user: str | None = None
    password: str | None = None

    @classmethod
    def parse(cls, text: str, port: int | None = None) -> "Address":
        """Parse `[http[s]://][USER:PASSWORD@]HOST[:PORT][/PATH]`, or raise `ValueError`.

        Args:
            text: The address. Its password may contain `/` and `@`.
            port: The port to use if a plain HTTP address names none.
        """
        kind = scheme(text)
        login, _, rest = (text.partition("://")[2] if kind else text).rpartition("@")
        url = urlsplit(f"//{rest}")
        if kind not in (None, "http", "https") or not url.hostname or re.search(r"[\s?#]", rest):
            raise ValueError("it should look like http://HOST:PORT")
        # `url.hostname` is lower-cased, but Alluxio hashes a worker's name as it is written.
        host = re.sub(r":\d*$", "", url.netloc).strip("[]")
        user, _, password = map(unquote, login.partition(":"))
        return cls(
            kind or "http",
            host,
            url.port or (port if kind != "https" else None),
            url.path.rstrip("/"),
            user or None,
            password or None,
        )

    @property
    def url(self) -> str:
        """The address as a URL without the login, which is safe to show."""
        host = f"[{self.host}]" if ":" in self.host else self.host
        return f"{self.scheme}://{host}{f':{self.port}' if self.port else ''}{self.path}"


def _host(text: str) -> str:
    Address.parse(text)
    return text


def _url(text: str) -> str:
    if not scheme(text):
        raise ValueError("it should start with http:// or https://")
    return _host(text)


Host = Annotated[str, AfterValidator(_host), TEXT]
"""The type of a config key that holds a server's address. The scheme defaults to http."""
Url = Annotated[str, AfterValidator(_url), TEXT]
