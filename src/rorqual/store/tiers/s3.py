"""A bucket, or a prefix in one, on S3 or any service that speaks it. It is set up by the AWS_*
environment variables.
"""

import errno
import os
import time
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from datetime import timedelta
from urllib.parse import urlsplit

from obstore import exceptions
from obstore.store import S3Store

from rorqual.core.errors import StartupError
from rorqual.store.tiers.tier import Bytes, Listed

# The client takes the first source that has all its variables. With none, it asks the cloud's
# metadata address for the machine's role, whatever else is set.
_CREDENTIAL_SOURCES = (
    ("AWS_ACCESS_KEY_ID", "AWS_SECRET_ACCESS_KEY"),
    ("AWS_WEB_IDENTITY_TOKEN_FILE", "AWS_ROLE_ARN"),
    ("AWS_CONTAINER_CREDENTIALS_RELATIVE_URI",),
    ("AWS_CONTAINER_CREDENTIALS_FULL_URI", "AWS_CONTAINER_AUTHORIZATION_TOKEN_FILE"),
)
_ENDPOINTS = ("AWS_ENDPOINT_URL_S3", "AWS_ENDPOINT_URL", "AWS_ENDPOINT")  # The first counts.
_TRUE = ("1", "true", "on", "yes", "y")  # As the client reads them.
_CONFLICT_PAUSES = (0.05, 0.2, 0.8)  # Seconds.


class S3Tier:
    kind = "s3"

    def __init__(self, url: str) -> None:
        bucket, _, prefix = url.removeprefix("s3://").partition("/")
        if not bucket or any(mark in bucket for mark in "@:?"):  # Not cited: it may hold a secret.
            raise StartupError("an S3 store is given as s3://BUCKET or s3://BUCKET/PREFIX")
        _check_credentials(url)
        endpoint = _endpoint()
        try:
            address = urlsplit(endpoint)
            self._store = S3Store(
                bucket,
                prefix=prefix.strip("/") or None,
                config={"endpoint": endpoint} if endpoint else None,
                client_options={"allow_http": address.scheme == "http", "connect_timeout": "3s"},
                # A miss costs only time, so failing soon is better than trying for minutes.
                retry_config={"max_retries": 2, "retry_timeout": timedelta(seconds=10)},
            )
        except (exceptions.BaseError, ValueError) as error:
            raise StartupError(f"cannot use {url}: {_first_line(error)}") from None
        host = address.netloc.rpartition("@")[2]
        place = f"s3://{bucket}/{prefix.strip('/')}".rstrip("/")
        self.location = f"{place} at {host}" if host else place

    def get(self, name: str, limit: int | None = None, start: int = 0) -> Bytes | None:
        with suppress(FileNotFoundError), _as_os_error():
            if limit is None:
                return memoryview(self._store.get(name).bytes())
            try:
                return memoryview(self._store.get_range(name, start=start, end=start + limit))
            except exceptions.GenericError as error:
                if "416" in str(error) and self._store.head(name)["size"] <= start:
                    return b""  # It has no such range to give.
                raise
        return None

    def put(self, name: str, parts: Sequence[Bytes]) -> bool:
        data = b"".join(parts)
        for pause in (0, *_CONFLICT_PAUSES):
            time.sleep(pause)
            with _as_os_error(), suppress(exceptions.AlreadyExistsError):
                self._store.put(name, data, mode="create", use_multipart=False)
                return True
            # The client gives that error for a 409 too, which only says that two calls crossed.
            if self.get(name, 1) is not None:
                return False
        raise OSError(f"S3 answers every put of {name} with a conflict")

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


def _check_credentials(url: str) -> None:
    """Refuse all settings that would end at the machine's role, unless they ask for just that."""
    given = {name for name, value in os.environ.items() if value}
    if os.environ.get("AWS_SKIP_SIGNATURE", "").lower() in _TRUE:
        return
    if any(given.issuperset(source) for source in _CREDENTIAL_SOURCES):
        return
    for source in _CREDENTIAL_SOURCES:
        if present := given.intersection(source):
            raise StartupError(f"{url} has {min(present)}, but needs {min({*source} - given)} too")
    if "AWS_METADATA_ENDPOINT" not in given or "AWS_SKIP_SIGNATURE" in given:
        unset = " and no AWS_SKIP_SIGNATURE" if "AWS_SKIP_SIGNATURE" in given else ""
        raise StartupError(
            f"{url} needs credentials: set AWS_ACCESS_KEY_ID and AWS_SECRET_ACCESS_KEY, "
            f"or AWS_METADATA_ENDPOINT{unset} to use this machine's role"
        )


def _endpoint() -> str:
    """Give the service's URL, which is empty for AWS itself."""
    for name in _ENDPOINTS:
        if endpoint := os.environ.get(name):
            if not endpoint.lower().startswith(("http://", "https://")):
                raise StartupError(f"{name} must begin with http:// or https://")
            return endpoint
    return ""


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
