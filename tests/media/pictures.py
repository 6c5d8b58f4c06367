"""Pictures made on the spot, and ways to send them."""

import base64
import io

import numpy as np
from PIL import ExifTags, Image, ImageDraw

RED, GREEN, BLUE, YELLOW = (220, 30, 30), (30, 180, 30), (30, 30, 220), (240, 230, 40)
QUARTERS = [RED, GREEN, BLUE, YELLOW]


def never():
    return False


def quarters(width=96, height=64):
    """Four colours in reading order, so that any turn or flip shows."""
    picture = Image.new("RGB", (width, height))
    for index, colour in enumerate(QUARTERS):
        left, top = index % 2 * width // 2, index // 2 * height // 2
        picture.paste(colour, (left, top, left + width // 2, top + height // 2))
    return picture


def colours_of_quarters(picture):
    width, height = picture.size
    spots = [(width * x // 4, height * y // 4) for y in (1, 3) for x in (1, 3)]
    return np.array([picture.getpixel(spot) for spot in spots])


def noise(width=40, height=30, seed=0):
    pixels = np.random.default_rng(seed).integers(0, 256, (height, width, 3), np.uint8)
    return Image.fromarray(pixels)


def banner(word, colour="black", background="white"):
    """Wide, so that SmolVLM cuts it into as few tiles as it ever does: five."""
    picture = Image.new("RGBA", (400, 90), background)
    ImageDraw.Draw(picture).text((200, 45), word, fill=colour, font_size=64, anchor="mm")
    return picture


def turned(orientation):
    exif = Image.Exif()
    exif[ExifTags.Base.Orientation] = orientation
    return exif


def file_of(picture, kind="PNG", **options):
    file = io.BytesIO()
    picture.save(file, kind, **options)
    return file.getvalue()


def data_url(content):
    content = content if isinstance(content, bytes) else file_of(content)
    return "data:image/png;base64," + base64.b64encode(content).decode()
