"""Decodes each picture in a process of its own, with limits on time and memory.

A file of a few bytes can ask a decoder for gigabytes, or keep Pillow's Python busy for seconds with
the GIL, and one wrong byte can crash the decoder of HEIC.
"""

from contextlib import closing
from multiprocessing.connection import Connection

from PIL import Image

from tokenmill.children import (
    Cancelled,
    ChildEndedError,
    ForkServer,
    Main,
    limit_memory,
    limit_time,
)
from tokenmill.errors import Code, RequestError
from tokenmill.media.decoding import decode_image, strips

MAX_BYTES = 440 * 2**20
"""A PNG of the most pixels fits, and so does a phone's HEIC of 48 megapixels."""
MAX_SECONDS = 20


class Decoder:
    """Safe on any thread."""

    def __init__(self) -> None:
        self._server = ForkServer(_prepare)

    def decode(self, content: bytes, cancelled: Cancelled = lambda: False) -> Image.Image:
        """As `decode_image`."""
        with closing(self._server.fork()) as child:
            try:
                child.send((content, MAX_SECONDS, MAX_BYTES))
                match child.receive(cancelled):
                    case Code() as code, detail:
                        raise RequestError(code, detail)
                    case size:
                        picture = Image.new("RGB", size, None)
                while strip := child.receive(cancelled):
                    top, size, pixels = strip
                    picture.paste(Image.frombytes("RGB", size, pixels), (0, top))
            except ChildEndedError as end:
                if end.is_out_of_memory:
                    detail = f"needs more than {MAX_BYTES >> 20} MiB to decode. Scale it down."
                    raise RequestError(Code.IMAGE_TOO_LARGE, detail) from None
                if end.is_over_limit:
                    detail = f"is damaged, or takes more than {MAX_SECONDS} s to decode."
                    raise RequestError(Code.IMAGE_UNREADABLE, detail) from None
                raise
        return picture

    def close(self) -> None:
        self._server.close()


def _prepare() -> Main:
    Image.init()
    return _decode_for


def _decode_for(parent: Connection) -> None:
    content, seconds, num_bytes = parent.recv()
    limit_time(seconds)
    limit_memory(num_bytes)
    try:
        picture = decode_image(content)
    except RequestError as error:
        parent.send((error.code, error.detail))
        return
    parent.send(picture.size)
    for top, strip in strips(picture):
        parent.send((top, strip.size, strip.tobytes()))
    parent.send(None)
