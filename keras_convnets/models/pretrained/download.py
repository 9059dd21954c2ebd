"""Fetching a weight set once, checked, and safely against interruption."""

import hashlib
import http.client
import shutil
import urllib.request
from contextlib import suppress
from pathlib import Path

import tenacity

from keras_convnets.core.console import note
from keras_convnets.core.errors import UserError
from keras_convnets.core.files import cache_folder, replacing
from keras_convnets.models.pretrained.catalog import Prefix, WeightSet

_TIMEOUT_SECONDS = 60
_LONGEST_WAIT_SECONDS = 86_400
_BUSY_STATUSES = (429, 500, 502, 503, 504)


def _is_server_busy(error: BaseException) -> bool:
    # urllib's errors are a response. The Hub's hold one, but it may wrap them in another error.
    status = getattr(getattr(error, "response", None), "status_code", getattr(error, "code", None))
    return status in _BUSY_STATUSES or bool(error.__cause__ and _is_server_busy(error.__cause__))


_retried = tenacity.retry(
    retry=tenacity.retry_if_exception(_is_server_busy),
    wait=tenacity.wait_exponential(),
    stop=tenacity.stop_after_attempt(6),
    reraise=True,
)


def local_path(record: WeightSet) -> Path:
    """Where the file is looked for first, and where a user without a network can put it."""
    return cache_folder() / "weights" / (record.name + Path(record.filename).suffix)


def fetch(record: WeightSet, prefix: Prefix | None = None) -> Path:
    """The whole file or, if a `prefix` will do and no whole copy is here, a file of just that."""
    path = local_path(record)
    try:
        if path.exists():
            _verify(path, record.digest)
        elif record.on_hub:
            return _from_hub(record, prefix)
        else:
            _from_url(record, path)
    except (OSError, http.client.HTTPException) as error:
        cause = (str(error).splitlines() or [type(error).__name__])[0]
        raise UserError(
            f"Could not get the {record.name} weights: {cause}\n"
            f"Download {record.url} and save it as {path}"
        ) from error
    return path


def _verify(path: Path, digest: str | None) -> None:
    if digest:
        algorithm, expected = digest.split(":")
        with path.open("rb") as file:
            actual = hashlib.file_digest(file, algorithm).hexdigest()
        if not actual.startswith(expected):
            raise OSError(f"the file's {algorithm} is {actual}, not {expected}.")


@_retried
def _from_url(record: WeightSet, path: Path) -> None:
    note(f"Downloading {record.url}")
    with replacing(path) as draft:
        with (
            urllib.request.urlopen(record.url, timeout=_TIMEOUT_SECONDS) as response,
            draft.open("wb") as file,
        ):
            shutil.copyfileobj(response, file)
        _verify(draft, record.digest)


@_retried
def _from_hub(record: WeightSet, prefix: Prefix | None) -> Path:
    start = local_path(record).with_suffix(".start")
    if prefix and start.exists():
        with suppress(OSError):  # a damaged one is fetched again
            _verify(start, prefix.digest)
            return start
    import huggingface_hub as hub  # slow to import, and most programs never download
    from huggingface_hub import constants

    # The environment may ask for a longer wait than the Hub's HTTP client can represent.
    constants.HF_HUB_ETAG_TIMEOUT = min(constants.HF_HUB_ETAG_TIMEOUT, _LONGEST_WAIT_SECONDS)
    cached = hub.try_to_load_from_cache(record.location, record.filename, revision=record.revision)
    if isinstance(cached, str):
        return Path(cached)
    note(f"Downloading {f'the first {prefix.size / 1e6:.0f} MB of ' if prefix else ''}{record.url}")
    try:
        address = hub.hf_hub_url(record.location, record.filename, revision=record.revision)
        if prefix:
            return _prefix_from_hub(address, prefix, start)
        if not (digest := record.digest):  # the Hub's ETag for a large file is its SHA-256
            digest = f"sha256:{hub.get_hf_file_metadata(address, timeout=_TIMEOUT_SECONDS).etag}"
        path = Path(hub.hf_hub_download(record.location, record.filename, revision=record.revision))
    except Exception as error:  # its HTTP client's errors share no base class with OSError
        raise OSError(error) from error
    try:
        _verify(path, digest)
    except BaseException:
        path.resolve().unlink()
        path.unlink(missing_ok=True)
        raise
    return path


def _prefix_from_hub(address: str, prefix: Prefix, path: Path) -> Path:
    """The Hub's own session knows the user's token, proxy and offline mode."""
    from huggingface_hub import get_session, utils

    headers = utils.build_hf_headers() | {"Range": f"bytes=0-{prefix.size - 1}"}
    request = get_session().stream("GET", address, headers=headers, timeout=_TIMEOUT_SECONDS)
    with replacing(path) as draft:
        with request as response, draft.open("wb") as file:
            for chunk in response.raise_for_status().iter_bytes():
                file.write(chunk[: prefix.size - file.tell()])
                if file.tell() == prefix.size:  # a mirror may ignore the range
                    break
        _verify(draft, prefix.digest)
    return path
