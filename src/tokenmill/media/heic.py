"""Decodes HEIC in a process of its own: one wrong byte in a file can crash pi-heif.

That process runs this file, which therefore imports nothing of Tokenmill's.
"""

import io
import resource
import subprocess
import sys

_SECONDS = 60
_TOO_LARGE = 3


class TooLargeError(Exception):
    """The message is the size that the file declares."""


def heic_to_tiff(content: bytes, max_pixels: int, max_side: int) -> bytes:
    """The primary picture, upright. Raises `SubprocessError` for a damaged file."""
    command = [sys.executable, "-P", __file__, str(max_pixels), str(max_side)]
    child = subprocess.run(command, input=content, capture_output=True, timeout=_SECONDS)
    if child.returncode == _TOO_LARGE:
        raise TooLargeError(child.stdout.decode())
    child.check_returncode()
    return child.stdout


def _convert(max_pixels: int, max_side: int) -> None:
    import pi_heif  # type: ignore[import-untyped]

    resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
    heic = pi_heif.open_heif(sys.stdin.buffer.read())
    width, height = heic.size
    if width * height > max_pixels or max(width, height) > max_side:
        sys.stdout.write(f"{width} x {height}")
        sys.exit(_TOO_LARGE)
    picture = heic.to_pillow()
    picture.info = {}
    tiff = io.BytesIO()
    (picture.convert("RGBA") if picture.mode == "RGBa" else picture).save(tiff, "TIFF")
    sys.stdout.buffer.write(tiff.getbuffer())


if __name__ == "__main__":
    _convert(*map(int, sys.argv[1:]))
