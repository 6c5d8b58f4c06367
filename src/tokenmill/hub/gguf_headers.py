"""Fetches the start of a GGUF file, which says all that config.json would."""

from contextlib import suppress
from pathlib import Path

from huggingface_hub import RepoFile, constants, get_session, hf_hub_url
from huggingface_hub.utils import build_hf_headers, hf_raise_for_status  # type: ignore[attr-defined]

from tokenmill.errors import SetupError
from tokenmill.weights.gguf.header import IncompleteHeaderError, parse_header

_FIRST_BYTES = 1 << 16


def fetch_header(model: str, commit: str, file: RepoFile, path: Path) -> None:
    """Writes a file of the true size at `path`, with a hole where the weights would be."""
    url, data = hf_hub_url(model, file.path, revision=commit), bytearray()
    headers = build_hf_headers() | {"Accept-Encoding": "identity"}
    timeout, wanted = constants.HF_HUB_DOWNLOAD_TIMEOUT, _FIRST_BYTES
    while True:
        wanted = min(wanted, file.size)
        span = {"Range": f"bytes={len(data)}-{wanted - 1}"}
        with get_session().stream("GET", url, headers=headers | span, timeout=timeout) as response:
            hf_raise_for_status(response)
            if response.status_code != 206:  # A mirror that knows no ranges.
                data.clear()
            for chunk in response.iter_bytes():
                data += chunk
                if len(data) >= wanted:
                    break
        if len(data) < wanted:
            raise SetupError(f"The start of {file.path} did not arrive. Run the command again.")
        with suppress(IncompleteHeaderError):
            parse_header(bytes(data), path, file.size)
            break
        wanted *= 4
    path.parent.mkdir(parents=True, exist_ok=True)
    with path.open("wb") as output:
        output.write(data)
        output.truncate(file.size)
