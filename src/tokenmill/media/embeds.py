"""`prompt_embeds`: from a caller's base64 to a checked span."""

import hashlib
import io

import safetensors.torch
import torch
from torch import Tensor

from tokenmill.engine.request import EmbeddedSpan
from tokenmill.errors import Code, RequestError
from tokenmill.media.inline import PayloadError, decode_base64, decode_data_url, is_data_url
from tokenmill.media.limits import MIB
from tokenmill.media.torch_file import DeclaredTensor, read_torch_file

MAX_PAYLOAD_CHARS = 100 * MIB

_FLOATS = ("float32", "bfloat16", "float16", "float64")
_MAX_MAGNITUDE = torch.finfo(torch.float16).max
"""Every back end's number format holds this much."""
_FREE_VALUES = 2**22
"""A sparse or broadcast tensor may stand for this many values, or for its file's size."""
_MAX_SAFETENSORS_HEADER_BYTES = MIB


def read_embeds(payload: str, hidden_size: int, max_input_tokens: int) -> EmbeddedSpan:
    """Takes several times the payload's size for a moment."""
    try:
        content = _decode(payload)
        declared = _declared_tensor(content)
        num_tokens = _check_declaration(declared, hidden_size, max_input_tokens)
        if num_tokens * hidden_size > max(_FREE_VALUES, len(content) // declared.dtype.itemsize):
            raise PayloadError(
                f"declares {num_tokens * hidden_size} values in only {len(content)} bytes"
            )
        del content
        given = declared.load().reshape(num_tokens, hidden_size)
        del declared
        _check_values(given)
    except PayloadError as problem:
        raise RequestError(
            Code.BAD_PROMPT_EMBEDS,
            f"prompt_embeds {problem}. Send the base64 of one float tensor of shape "
            f"[tokens, {hidden_size}], written by torch.save or safetensors.",
        ) from None
    # Always a copy: a view would keep the whole of a larger storage alive.
    embeddings = torch.empty(given.shape, dtype=torch.float32).copy_(given)
    return EmbeddedSpan(0, embeddings, hashlib.sha256(embeddings.numpy().data).digest())


def _decode(payload: str) -> bytes:
    if len(payload) > MAX_PAYLOAD_CHARS:
        raise PayloadError(f"has {len(payload)} characters, and the limit is {MAX_PAYLOAD_CHARS}")
    content = io.BytesIO()
    content.writelines(decode_data_url(payload) if is_data_url(payload) else decode_base64(payload))
    return content.getvalue()


def _declared_tensor(content: bytes) -> DeclaredTensor:
    if content[8:9] == b"{":
        return _read_safetensors(content)
    if content.startswith(b"PK\x03\x04"):
        return read_torch_file(content)
    if content.startswith(b"\x93NUMPY"):
        raise PayloadError("is a NumPy file")
    if content.startswith(b"\x80"):
        raise PayloadError("is a bare pickle, or in torch's format from before 1.6")
    raise PayloadError("is neither a torch.save nor a safetensors file" if content else "is empty")


def _read_safetensors(content: bytes) -> DeclaredTensor:
    """The library checks every declared size against the bytes that are there."""
    if int.from_bytes(content[:8], "little") > _MAX_SAFETENSORS_HEADER_BYTES:
        raise PayloadError("has a safetensors header that is too large for one tensor")
    try:
        tensors = safetensors.torch.load(content)
    except (safetensors.SafetensorError, KeyError, RuntimeError, TypeError, ValueError):
        raise PayloadError("is a damaged safetensors file") from None
    if len(tensors) != 1:
        raise PayloadError(f"holds {len(tensors)} tensors, expected 1")
    (tensor,) = tensors.values()
    return DeclaredTensor(tuple(tensor.shape), tensor.dtype, lambda: tensor)


def _check_declaration(declared: DeclaredTensor, hidden_size: int, max_input_tokens: int) -> int:
    """Gives the number of tokens."""
    dtype = str(declared.dtype).removeprefix("torch.")
    if dtype not in _FLOATS:
        raise PayloadError(f"has dtype {dtype}, expected one of {', '.join(_FLOATS)}")
    match declared.shape:
        case (rows, width) | (1, rows, width) if rows > 0 and width == hidden_size:
            if rows <= max_input_tokens:
                return rows
            raise RequestError(
                Code.PROMPT_TOO_LONG,
                f"Prompt length ({rows}) exceeds maximum input length ({max_input_tokens}). "
                f"Cut at least {rows - max_input_tokens} rows from prompt_embeds; "
                "`truncate` does not apply to it.",
            )
    raise PayloadError(
        f"has shape {list(declared.shape[:8])}, expected [tokens, {hidden_size}] "
        "with at least one token"
    )


def _check_values(embeddings: Tensor) -> None:
    # NaN compares false, so this finds it too. Strictly less, as bfloat16 rounds the bound up.
    in_range = embeddings.abs() < _MAX_MAGNITUDE
    if not in_range.all():
        row = int(in_range.all(dim=1).byte().argmin())
        value = float(embeddings[row][~in_range[row]][0])
        raise PayloadError(
            f"holds {value:g} in row {row}, expected finite values within ±{_MAX_MAGNITUDE:g}"
        )
