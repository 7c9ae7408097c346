"""A conversation's text, and what each image token in it is there for."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field

from stopline.deployments.messages import PromptImage
from stopline.deployments.messages.errors import RequestError
from stopline.deployments.preprocess.images.inspector import Picture


@dataclass(frozen=True, eq=False)
class Owner:
    """With neither a picture nor a typist, the token is markup and stays as it is."""

    is_typed: bool = False
    picture: Picture | None = None
    num_slots: int = 0  # how many tokens the picture owns


@dataclass(frozen=True)
class Rendering:
    text: str
    owners: Sequence[Owner] = ()  # of each reserved token in the text
    spellings: Mapping[int, list[int]] = field(default_factory=dict)  # each such id, in ordinary tokens

    def place(self, ids: list[int]) -> tuple[list[int], tuple[PromptImage, ...]]:
        """Takes the text's ids, or their end. A picture whose start was truncated goes as a whole."""
        num_found = sum(each in self.spellings for each in ids)
        if num_found > len(self.owners):
            raise RequestError("the tokenizer finds an image token in text that is none", "messages")
        owners = iter(self.owners[len(self.owners) - num_found :])
        placed: list[int] = []
        slots: dict[Owner, list[int]] = {}
        for token_id in ids:
            owner = next(owners) if token_id in self.spellings else None
            if owner and owner.picture:
                slots.setdefault(owner, []).append(len(placed))
            placed += self.spellings[token_id] if owner and owner.is_typed else [token_id]
        images, num_dropped = [], 0
        for owner, places in slots.items():
            first, length = places[0], places[-1] + 1 - places[0]
            if len(places) < owner.num_slots:
                del placed[first : first + length]
                num_dropped = length
            elif picture := owner.picture:
                images.append(PromptImage(first - num_dropped, length, picture.digest, picture.data))
        return placed, tuple(images)
