"""The flat JSON of `generate` and `generate_stream`, in which each key is a tensor."""

from typing import Any

from stopline.app.api.triton.models.batch import NamedValues
from stopline.app.api.triton.repository import MAX_ID_LENGTH, VERSION
from stopline.app.api.triton.tensors import Tensor
from stopline.deployments.messages.errors import RequestError


def read_inputs(body: dict[str, Any]) -> NamedValues:
    parameters = body.get("parameters")
    if not isinstance(parameters, dict | None):
        raise RequestError("parameters must be an object", "parameters")
    inputs = [(name, value) for name, value in body.items() if name not in ("id", "parameters")]
    return [*inputs, *(parameters or {}).items()]


def reply_head(model_name: str, body: dict[str, Any]) -> dict[str, Any]:
    """What every reply to a request has besides its outputs."""
    head: dict[str, Any] = {"model_name": model_name, "model_version": VERSION}
    if (client_id := body.get("id")) is not None:
        if not isinstance(client_id, str | int) or len(str(client_id)) > MAX_ID_LENGTH:
            raise RequestError(f"id must be a string of at most {MAX_ID_LENGTH} characters", "id")
        head["id"] = client_id
    if model_name == "ensemble":
        head |= {"sequence_id": 0, "sequence_start": False, "sequence_end": False}
    return head


def write_reply(head: dict[str, Any], outputs: dict[str, Tensor]) -> dict[str, Any]:
    return head | {name: tensor.plain for name, tensor in outputs.items()}
