"""A conversation's text, and what each image token in it is there for."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field

from stopline.deployments.messages import PromptImage
from stopline.deployments.messages.errors import RequestError
from stopline.deployments.preprocess.images.inspector import Picture


@dataclass(frozen=True, eq=False)
class TokenSource:
    """With neither a picture nor a typist, the token is markup and stays as it is."""

    is_typed: bool = False
    picture: Picture | None = None
    num_slots: int = 0  # how many tokens the picture owns


@dataclass(frozen=True)
class Rendering:
    text: str
    sources: Sequence[TokenSource] = ()  # of each reserved token in the text
    spellings: Mapping[int, list[int]] = field(default_factory=dict)  # each such id, in ordinary tokens

    def place(self, ids: list[int]) -> tuple[list[int], tuple[PromptImage, ...]]:
        """Takes the text's ids, or their end. A picture whose start was truncated goes as a whole."""
        num_found = sum(each in self.spellings for each in ids)
        if num_found > len(self.sources):
            raise RequestError("the tokenizer finds an image token in text that is none", "messages")
        sources = iter(self.sources[len(self.sources) - num_found :])
        placed: list[int] = []
        slots: dict[TokenSource, list[int]] = {}
        for token_id in ids:
            source = next(sources) if token_id in self.spellings else None
            if source and source.picture:
                slots.setdefault(source, []).append(len(placed))
            placed += self.spellings[token_id] if source and source.is_typed else [token_id]
        images, num_dropped = [], 0
        for source, places in slots.items():
            first, length = places[0], places[-1] + 1 - places[0]
            if len(places) < source.num_slots:
                del placed[first : first + length]
                num_dropped = length
            elif picture := source.picture:
                images.append(PromptImage(first - num_dropped, length, picture.digest, picture.data))
        return placed, tuple(images)
