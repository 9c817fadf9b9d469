"""Timeouts and retries for TFDS downloads. TFDS sets no timeout, and retries for minutes with no network."""

import itertools
import logging
import multiprocessing
import re
import socket
import threading
import time
from collections.abc import Iterator
from contextlib import contextmanager
from functools import partial
from multiprocessing.pool import ThreadPool
from typing import Any
from unittest.mock import patch

from requests import RequestException
from requests.exceptions import SSLError, TooManyRedirects
from tensorflow_datasets.core.download import DownloadError, downloader
from urllib3.util import connection

CONNECT_TIMEOUT_SECONDS = 8
READ_TIMEOUT_SECONDS = 60
FIRST_RETRY_DELAY_SECONDS = 0.5  # doubles after each attempt
MAX_ATTEMPTS = 8
MAX_OFFLINE_ATTEMPTS = 3  # while no connection has been established

logger = logging.getLogger(__name__)


@contextmanager
def patch_downloads() -> Iterator[None]:
    """Makes TFDS retry transient failures, including interrupted transfers, and fail fast when offline."""
    create_connection, download = connection.create_connection, downloader._Downloader._sync_download
    has_connected = threading.Event()

    def connect_with_timeout(*args: Any, **options: Any) -> socket.socket:
        # A socket timeout excludes the DNS lookup and restarts for each address, so use a daemon thread.
        with ThreadPool(1) as pool:
            try:
                result = pool.apply_async(create_connection, args, options).get(CONNECT_TIMEOUT_SECONDS)
            except multiprocessing.TimeoutError:
                raise TimeoutError from None
        has_connected.set()
        return result

    def download_with_retries(self: Any, url: str, *args: Any, **options: Any) -> Any:
        start_time = time.monotonic()
        for attempt in itertools.count(1):
            try:
                return download(self, url, *args, **options)
            except (RequestException, DownloadError) as error:
                cause = _describe_failure(url, error)
                is_offline = not has_connected.is_set() and (
                    attempt >= MAX_OFFLINE_ATTEMPTS
                    or time.monotonic() - start_time >= CONNECT_TIMEOUT_SECONDS
                )
                if is_offline or attempt >= MAX_ATTEMPTS or not _is_transient(error):
                    raise DownloadError(cause) from error
                delay = FIRST_RETRY_DELAY_SECONDS * 2 ** (attempt - 1)
                logger.warning("Download attempt %d: %s. Retrying in %g s.", attempt, cause, delay)
                time.sleep(delay)

    open_url = partial(downloader._open_url, timeout=READ_TIMEOUT_SECONDS)
    with (
        patch.object(connection, "create_connection", connect_with_timeout),
        patch.object(downloader._Downloader, "_sync_download", download_with_retries),
        patch.multiple(downloader, _open_url=open_url, MAX_RETRIES=0),
    ):
        yield


def _get_status_code(error: Exception) -> int | None:
    """Returns the HTTP status code, which TFDS and urllib3 report only in the message."""
    match = re.search(r"(?:HTTP code:|too many) (\d{3})", str(error))
    return int(match[1]) if match else None


def _is_transient(error: Exception) -> bool:
    if status_code := _get_status_code(error):
        return status_code in (408, 429) or status_code >= 500
    return not isinstance(error, DownloadError | SSLError | TooManyRedirects)


def _describe_failure(url: str, error: Exception) -> str:
    if status_code := _get_status_code(error):
        return f"{url} returned HTTP status {status_code}"
    if isinstance(error, DownloadError):
        return str(error)
    return f"the connection to {url} failed with {type(error).__name__}"
