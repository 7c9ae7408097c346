"""Reasoning that a reply omits rides in its block's signature, so that the model sees it again next turn."""

import base64
from typing import Any

_PREFIX = "stopline."


def write_signature(reasoning: str) -> str:
    return _PREFIX + base64.b64encode(reasoning.encode()).decode() if reasoning else ""


def read_signature(signature: Any) -> str:
    """Empty for another server's."""
    if not (isinstance(signature, str) and signature.startswith(_PREFIX)):
        return ""
    try:
        return base64.b64decode(signature.removeprefix(_PREFIX)).decode()
    except ValueError:
        return ""
