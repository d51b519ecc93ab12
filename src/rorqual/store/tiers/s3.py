"""A bucket, or a prefix in one, on S3 or any service that speaks it. It is set up by the AWS_*
environment variables.
"""

import errno
import os
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from datetime import timedelta
from urllib.parse import urlsplit

from obstore import exceptions
from obstore.store import S3Store

from rorqual.errors import StartupError
from rorqual.store.tiers.tier import Bytes, Listed

# Left with none of these, the client would call the cloud's metadata address unasked.
_CREDENTIALS = (
    "AWS_ACCESS_KEY_ID",
    "AWS_WEB_IDENTITY_TOKEN_FILE",
    "AWS_CONTAINER_CREDENTIALS_RELATIVE_URI",
    "AWS_CONTAINER_CREDENTIALS_FULL_URI",
    "AWS_METADATA_ENDPOINT",
    "AWS_SKIP_SIGNATURE",
)


class S3Tier:
    kind = "s3"

    def __init__(self, url: str) -> None:
        bucket, _, prefix = url.removeprefix("s3://").partition("/")
        if not bucket or any(mark in bucket for mark in "@:?"):  # Not cited: it may hold a secret.
            raise StartupError("an S3 store is given as s3://BUCKET or s3://BUCKET/PREFIX")
        if not any(os.environ.get(name) for name in _CREDENTIALS):
            raise StartupError(
                f"{url} needs credentials: set AWS_ACCESS_KEY_ID and AWS_SECRET_ACCESS_KEY, "
                "or AWS_METADATA_ENDPOINT to use this machine's role"
            )
        endpoint = os.environ.get("AWS_ENDPOINT_URL") or os.environ.get("AWS_ENDPOINT") or ""
        try:
            address = urlsplit(endpoint)
            self._store = S3Store(
                bucket,
                prefix=prefix.strip("/") or None,
                client_options={"allow_http": address.scheme == "http", "connect_timeout": "3s"},
                # A miss costs only time, so failing soon is better than trying for minutes.
                retry_config={"max_retries": 2, "retry_timeout": timedelta(seconds=10)},
            )
        except (exceptions.BaseError, ValueError) as error:
            raise StartupError(f"cannot use {url}: {_first_line(error)}") from None
        host = address.netloc.rpartition("@")[2]
        self.location = f"s3://{bucket}/{prefix.strip('/')}".rstrip("/") + f" at {host}" * bool(
            host
        )

    def get(self, name: str, limit: int | None = None) -> Bytes | None:
        with suppress(FileNotFoundError), _as_os_error():
            if limit is None:
                return memoryview(self._store.get(name).bytes())
            try:
                return memoryview(self._store.get_range(name, start=0, end=limit))
            except exceptions.GenericError as error:
                if "416" in str(error) and self._store.head(name)["size"] == 0:
                    return b""  # An empty object has no range to give.
                raise
        return None

    def put(self, name: str, parts: Sequence[Bytes]) -> bool:
        with _as_os_error():
            try:
                self._store.put(name, b"".join(parts), mode="create", use_multipart=False)
            except exceptions.AlreadyExistsError:
                return False
        return True

    def delete(self, name: str) -> None:
        with suppress(FileNotFoundError), _as_os_error():
            self._store.delete(name)

    def list(self, prefix: str) -> Iterator[Listed]:
        with _as_os_error():
            for batch in self._store.list(prefix, chunk_size=1000):
                for found in batch:
                    yield Listed(found["path"], found["size"], found["last_modified"].timestamp())

    def space(self) -> None:
        return None


@contextmanager
def _as_os_error() -> Iterator[None]:
    try:
        yield
    except (exceptions.PermissionDeniedError, exceptions.UnauthenticatedError) as error:
        raise OSError(errno.EACCES, _first_line(error)) from None
    except exceptions.BaseError as error:
        raise OSError(_first_line(error)) from None


def _first_line(error: Exception) -> str:
    return str(error).partition("\n")[0]
