"""Objects in S3, or in any store that speaks its protocol. Credentials and endpoint are boto3's own settings."""

import glob
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from fnmatch import fnmatchcase
from typing import IO, Any, Literal

from tuneloop.data.remote import open_ranged
from tuneloop.errors import DataError, TransientError

SCHEME = "s3://"


@dataclass(frozen=True)
class S3Object:
    bucket: str
    key: str
    etag: str
    size: int

    @property
    def name(self) -> str:
        return f"{SCHEME}{self.bucket}/{self.key}"

    def open(self, mode: Literal["rb"]) -> IO[bytes]:
        client = _client(self.name)

        def fetch(start: int, end: int) -> bytes:
            with _asking(self.name):
                wanted = {"Range": f"bytes={start}-{end - 1}", "IfMatch": self.etag}
                return bytes(client.get_object(Bucket=self.bucket, Key=self.key, **wanted)["Body"].read())

        return open_ranged(self.name, self.size, fetch)


def objects(url: str) -> list[S3Object]:
    """What a key, a folder or a glob names, less hidden files. In a glob, `*` also matches a slash."""
    bucket, _, pattern = url.removeprefix(SCHEME).partition("/")
    if "@" in bucket or ":" in bucket:
        raise DataError("An s3:// URL takes no credentials or endpoint. Set them as for boto3 or the AWS CLI.")
    prefix = pattern[: next((at for at, sign in enumerate(pattern) if glob.has_magic(sign)), None)]
    folder = f"{pattern.rstrip('/')}/".lstrip("/")

    def is_named(key: str) -> bool:
        hidden = any(part[:1] in (".", "") for part in key[prefix.rfind("/") + 1 :].split("/"))
        return key == pattern or (not hidden and (key.startswith(folder) or fnmatchcase(key, pattern)))

    with _asking(url):
        pages = _client(url).get_paginator("list_objects_v2").paginate(Bucket=bucket, Prefix=prefix)
        listed = (each for page in pages for each in page.get("Contents", ()) if is_named(each["Key"]))
        return [S3Object(bucket, each["Key"], each["ETag"], each["Size"]) for each in listed]


def _client(url: str) -> Any:
    import boto3
    from botocore.config import Config

    with _asking(url):
        return boto3.client("s3", config=Config(retries={"mode": "standard"}))


@contextmanager
def _asking(url: str) -> Iterator[None]:
    """Tell a refusal, which is the user's to mend, from a fault that may pass."""
    from botocore import exceptions

    try:
        yield
    except exceptions.ClientError as error:
        status, code = error.response["ResponseMetadata"]["HTTPStatusCode"], error.response["Error"].get("Code")
        if status >= 500 or status in (408, 429) or code == "RequestTimeout":
            raise TransientError(f"{url}: S3 answered {code}.") from error
        if status == 412 or code == "NoSuchKey":
            raise DataError(f"{url} changed while it was in use. Run again to train on the new data.") from error
        raise DataError(f"{url}: S3 answered {code}. Check the URL, your credentials and AWS_ENDPOINT_URL.") from error
    except (exceptions.ConnectionError, exceptions.HTTPClientError, exceptions.IncompleteReadError) as error:
        raise TransientError(f"{url}: the connection to S3 failed ({type(error).__name__}).") from error
    except (exceptions.BotoCoreError, ValueError) as error:
        reason = str(error).partition(": Bucket name must")[0].rstrip(".")
        raise DataError(f"{url}: {reason}. Check the URL, and your AWS settings.") from error
