"""Sequences on a socket, with all that they share sent once.

The choices of a request hold the same prompt, grammar and `logit_bias` objects, and so do the rounds of a
beam search. Each object is sent once and then named by a number. It is one object again on the other side.
Most calls have one sequence and no rounds, so a first sequence that is alone goes whole, at less cost.
"""

import itertools
from collections.abc import Iterator, Mapping
from typing import Any, cast

import msgspec
from msgspec.structs import asdict, fields

from stopline.deployments.messages import Packed, Sampling, SequenceRequest

_WHOLE = "*"  # in place of a field's name
_DEFAULTS = asdict(SequenceRequest(prompt_ids=[], max_tokens=0)) | asdict(Sampling())
_REQUIRED = {field.name for field in fields(SequenceRequest) if field.required}
_SAMPLING = frozenset(Sampling.__struct_fields__)
_DECODERS = {
    field.name: msgspec.msgpack.Decoder(field.type) for field in (*fields(SequenceRequest), *fields(Sampling))
} | {_WHOLE: msgspec.msgpack.Decoder(SequenceRequest)}


def _flatten(sequence: SequenceRequest) -> list[tuple[str, Any]]:
    values = asdict(sequence) | asdict(sequence.sampling)
    del values["sampling"]
    return [(name, value) for name, value in values.items() if value != _DEFAULTS[name] or name in _REQUIRED]


class Packer:
    """Leaves out of each message what the one before it held."""

    def __init__(self) -> None:
        self._numbers = itertools.count()
        self._sent: dict[tuple[str, int], tuple[int, Any]] = {}  # holding a value keeps its `id` its own

    def pack(self, sequences: Mapping[int, SequenceRequest]) -> Packed:
        earlier, self._sent = self._sent, {}
        packed, goes_whole = Packed({}, {}), not earlier and len(sequences) == 1
        for key, sequence in sequences.items():
            numbers = packed.sequences[key] = []
            for name, value in [(_WHOLE, sequence)] if goes_whole else _flatten(sequence):
                identity = name, id(value)
                if (known := self._sent.get(identity) or earlier.get(identity)) is None:
                    known = next(self._numbers), value
                    packed.values[known[0]] = name, msgspec.Raw(msgspec.msgpack.encode(value))
                self._sent[identity] = known
                numbers.append(known[0])
        return packed


class Unpacker:
    """Takes one `Packer`'s messages, in order."""

    def __init__(self) -> None:
        self._values: dict[int, tuple[str, Any]] = {}

    def unpack(self, packed: Packed) -> Iterator[tuple[int, SequenceRequest]]:
        """Decodes each sequence only when it is asked for. Take them all before the next message."""
        earlier, self._values = self._values, {}
        for key, numbers in packed.sequences.items():
            for number in numbers:
                if number not in self._values:
                    self._values[number] = earlier.get(number) or _decode(*packed.values[number])
            yield key, _assemble(dict(self._values[number] for number in numbers))


def _assemble(given: dict[str, Any]) -> SequenceRequest:
    if _WHOLE in given:
        return cast(SequenceRequest, given[_WHOLE])
    sampling = Sampling(**{name: given.pop(name) for name in given.keys() & _SAMPLING})
    return SequenceRequest(sampling=sampling, **given)


def _decode(name: str, encoded: msgspec.Raw) -> tuple[str, Any]:
    return name, _DECODERS[name].decode(encoded)
