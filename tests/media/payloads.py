"""`prompt_embeds` as clients send it."""

import base64
import io

import torch


def saved(value, **options):
    file = io.BytesIO()
    torch.save(value, file, **options)
    return file.getvalue()


def payload_of(value):
    return base64.b64encode(value if isinstance(value, bytes) else saved(value)).decode()
