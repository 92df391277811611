"""Endpoint, region and credentials. botocore finds them for every client, so that all agree."""

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from typing import Any

from dlexp.process_state import ignoring
from dlexp.storage.faults import Fault, Transient, from_network, from_status
from dlexp.storage.remote import RetryPolicy

_CONNECTIONS = 1024  # kept open; the default of 10 would make more threads connect for each read


@dataclass(frozen=True)
class Account:
    patience: RetryPolicy
    endpoint: str | None
    access_key: str | None = field(repr=False)
    secret_key: str | None = field(repr=False)
    verify: bool | str = True
    region: str | None = None
    profile: str | None = None
    anonymous: bool = False

    def client_config(self) -> dict[str, Any]:
        return {
            "retries": {"total_max_attempts": 1},
            "connect_timeout": self.patience.connect_s,
            "read_timeout": self.patience.timeout_s,
            "max_pool_connections": _CONNECTIONS,
            # Many S3-compatible servers store the checksum's framing as part of the object.
            "request_checksum_calculation": "when_required",
            "response_checksum_validation": "when_required",
        }

    @property
    def boto_verify(self) -> bool | str | None:
        """None lets AWS_CA_BUNDLE apply."""
        return None if self.verify is True else self.verify


class Session:
    """One process's botocore session and client."""

    def __init__(self, account: Account) -> None:
        import boto3
        import botocore.config
        import botocore.session

        self.account = account
        self.core = botocore.session.get_session()
        # Parsing each key's date takes most of a listing's time, and nothing here needs dates.
        self.core.get_component("response_parser_factory").set_parser_defaults(timestamp_parser=str)
        signing = {"signature_version": botocore.UNSIGNED if account.anonymous else "s3v4"}
        with boto_faults():
            self.client = boto3.Session(
                account.access_key,
                account.secret_key,
                region_name=account.region,
                botocore_session=self.core,
                profile_name=account.profile,
            ).client(
                "s3",
                endpoint_url=account.endpoint,
                verify=account.boto_verify,
                config=botocore.config.Config(**account.client_config(), **signing),
            )

    @property
    def custom_endpoint(self) -> str | None:
        """Also one that the environment or a profile sets. None for AWS's own."""
        url: str = self.client.meta.endpoint_url
        own = self.account.endpoint is None and url.endswith(
            (".amazonaws.com", ".amazonaws.com.cn")
        )
        return None if own else url

    def bucket_region(self, bucket: str) -> str | None:
        """Where the server says that the bucket is. It tells even those who may not read it."""
        from botocore.exceptions import ClientError

        with boto_faults():
            try:
                reply = self.client.head_bucket(Bucket=bucket)
            except ClientError as error:
                if isinstance(boto_fault(error), Transient):
                    raise
                reply = error.response
        region: str | None = reply["ResponseMetadata"]["HTTPHeaders"].get("x-amz-bucket-region")
        return region

    def region(self, bucket: str) -> str:
        default = self.client.meta.region_name
        found = self.account.region or self.bucket_region(bucket) or default
        return "us-east-1" if found in (None, "aws-global") else str(found)


@contextmanager
def boto_faults() -> Iterator[None]:
    try:
        with ignoring("Unverified HTTPS request", "urllib3"):  # storage.verify=false asked for it
            yield
    except Fault:
        raise
    except Exception as error:
        raise boto_fault(error) from None


def boto_fault(error: BaseException) -> Fault:
    from botocore import exceptions as boto
    from botocore.parsers import ResponseParserError

    if isinstance(error, boto.ClientError):
        status, said = error.response["ResponseMetadata"]["HTTPStatusCode"], error.response["Error"]
        code = said.get("Code") or ""
        return from_status(status, "" if code.isdigit() else code, said.get("Message") or "")
    if isinstance(error, boto.NoCredentialsError):
        return Fault(
            "there are no credentials. Set AWS_ACCESS_KEY_ID and AWS_SECRET_ACCESS_KEY, "
            "storage.profile, or storage.anonymous=true"
        )
    if isinstance(error, ResponseParserError):
        return Transient("its reply is not S3's XML. Check storage.endpoint")
    broken = (boto.ConnectionError, boto.HTTPClientError, boto.IncompleteReadError)
    if isinstance(error, boto.BotoCoreError) and not isinstance(error, broken):
        return Fault(str(error).rstrip("."))
    return from_network(error)
