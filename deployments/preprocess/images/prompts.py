"""A conversation with images to the text that the model's processor would make of it.

While a conversation is fitted to its template, each image is a mark in its message's text. So is each image
token that someone merely typed: the model must read that as the characters that it is made of.
"""

import logging
import re
import secrets
from typing import Any

from msgspec.structs import replace

from stopline.deployments.messages import ChatPrompt, ImagePart, ModelInfo
from stopline.deployments.messages.config import Limits, ModelConfig
from stopline.deployments.messages.errors import RequestError, StartupError
from stopline.deployments.messages.notices import warn
from stopline.deployments.messages.parts import without_images, write_images
from stopline.deployments.model.images.decoding import BadImage
from stopline.deployments.model.images.processor import ImageTextProcessor
from stopline.deployments.model.tokenizer.loading import AnyTokenizer
from stopline.deployments.preprocess.chat.history import Message
from stopline.deployments.preprocess.chat.template import ChatTemplate
from stopline.deployments.preprocess.images.inspector import ImageInspector, Picture
from stopline.deployments.preprocess.images.rendering import Rendering, TokenSource
from stopline.deployments.preprocess.images.sources import refusal

logger = logging.getLogger("ray.serve")

_SECRET = secrets.token_hex(8)  # no request can hold it, and no template changes it
_IMAGE_MARK = re.compile(rf"i{_SECRET}(\d+)i")
_NOTE = "[image omitted: it cannot be read]"
_PROBE = ("ProbeBefore", "ProbeAfter")


class TextOnly:
    """For a model that sees no images. `reason` is given if it was meant to."""

    def __init__(self, template: ChatTemplate, reason: str = "") -> None:
        self._template = template
        self._reason = reason

    def render(self, prompt: ChatPrompt, tenant: str = "", limit: int | None = None) -> Rendering:
        if self._reason and (new := [part for part in prompt.images if part.is_new]):
            raise refusal(new[0], f"cannot be shown to this model: {self._reason}")
        return Rendering(self._template.render(without_images(prompt)))


class ImagePrompts:
    """Thread-safe."""

    def __init__(
        self,
        template: ChatTemplate,
        tokenizer: AnyTokenizer,
        processor: ImageTextProcessor,
        inspector: ImageInspector,
    ) -> None:
        self._template = template
        self._processor = processor
        self._inspector = inspector
        markup = _find_markup(tokenizer, processor.placeholder)
        self._takes_parts = markup is not None
        self._markup = markup or processor.placeholder
        names = sorted(processor.reserved, key=len, reverse=True)
        self._reserved = re.compile("|".join(map(re.escape, names)))
        self._marks = {name: f"t{_SECRET}{number}t" for number, name in enumerate(names)}
        self._typed = {mark: name for name, mark in self._marks.items()}
        self._stand_ins = re.compile("|".join((*self._typed, _IMAGE_MARK.pattern, self._reserved.pattern)))
        self._spellings = {token_id: _spell(tokenizer, name) for name, token_id in processor.reserved.items()}

    def render(self, prompt: ChatPrompt, tenant: str = "", limit: int | None = None) -> Rendering:
        """Raises `TooManyTokens` if the pictures alone have more than `limit`."""
        opened = iter(self._inspector.open(prompt.images, tenant, limit))
        parts: list[ImagePart] = []
        pictures: list[Picture] = []

        def mark(part: ImagePart) -> str:
            if isinstance(picture := next(opened), BadImage):
                warn(f"the image at {part.field} {picture}, so the model gets a note in its place")
                return _NOTE
            parts.append(part)
            pictures.append(picture)
            return f"i{_SECRET}{len(parts) - 1}i"

        prompt = write_images(prompt, mark, gap="")
        messages, tools, variables = self._escape([prompt.messages, prompt.tools, prompt.template_kwargs])
        in_parts: list[int] = []

        def split_turns(fitted: list[Message]) -> list[Message]:
            in_parts.clear()
            return [_split_turn(each, in_parts) for each in fitted] if self._takes_parts else fitted

        escaped = replace(prompt, messages=messages, tools=tools, template_kwargs=variables)
        return self._expand(self._template.render(escaped, split_turns), parts, pictures, in_parts)

    def _escape(self, value: Any) -> Any:
        if isinstance(value, str):
            return self._reserved.sub(lambda match: self._marks[match[0]], value)
        if isinstance(value, dict):
            return {self._escape(key): self._escape(each) for key, each in value.items()}
        return [self._escape(each) for each in value] if isinstance(value, list) else value

    def _expand(
        self, text: str, parts: list[ImagePart], pictures: list[Picture], in_parts: list[int]
    ) -> Rendering:
        """Few templates take an image from a tool, so a mark that is left gets the markup of a user's."""
        placeholder, slot = self._processor.placeholder, self._processor.slot
        if text.count(placeholder) != len(in_parts):
            raise RequestError(
                f"the chat template does not write one {placeholder} for each image", "messages"
            )
        unnamed, unseen = iter(in_parts), dict(enumerate(parts))
        sources: list[TokenSource] = []  # of each reserved token in the text

        def write(match: re.Match[str]) -> str:
            if match[1] is None and match[0] != placeholder:
                sources.append(TokenSource(is_typed=match[0] in self._typed))
                return self._typed.get(match[0], match[0])
            number = next(unnamed) if match[1] is None else int(match[1])
            picture = pictures[number]
            unseen.pop(number, None)
            written = picture.text if match[1] is None else self._markup.replace(placeholder, picture.text)
            source = TokenSource(picture=picture, num_slots=written.count(slot))
            sources.extend(
                source if name == slot else TokenSource() for name in self._reserved.findall(written)
            )
            return written

        text = self._stand_ins.sub(write, text)
        for part in unseen.values():
            raise refusal(part, "is left out by the chat template")
        return Rendering(text, sources, self._spellings)


def choose_renderer(
    model: ModelConfig, info: ModelInfo, limits: Limits, template: ChatTemplate, tokenizer: AnyTokenizer
) -> ImagePrompts | TextOnly:
    if not info.takes_images:
        return TextOnly(template)
    try:
        processor = ImageTextProcessor(model)
    except StartupError as error:
        logger.warning("%s is served without images: %s", model.model, error)
        return TextOnly(template, str(error))
    return ImagePrompts(template, tokenizer, processor, ImageInspector(processor, model.image_hosts, limits))


def _split_turn(message: Message, numbers: list[int]) -> Message:
    """A user's marks as the parts that templates take. Their numbers are added to `numbers`."""
    text = message.get("content")
    if message["role"] != "user" or not isinstance(text, str) or len(pieces := _IMAGE_MARK.split(text)) == 1:
        return message
    numbers += map(int, pieces[1::2])
    parts = [
        {"type": "image"} if place % 2 else {"type": "text", "text": piece}
        for place, piece in enumerate(pieces)
        if piece
    ]
    return message | {"content": parts}


def _find_markup(tokenizer: AnyTokenizer, placeholder: str) -> str | None:
    """What the template writes for an image between two texts, or None if it knows no image parts."""
    before, after = ({"type": "text", "text": text} for text in _PROBE)
    turn = {"role": "user", "content": [before, {"type": "image"}, after]}
    try:
        text = tokenizer.apply_chat_template([turn], tokenize=False)
    except Exception:  # a template is a program
        return None
    if text.count(placeholder) != 1:
        return None
    between = text.partition(_PROBE[0])[2].partition(_PROBE[1])[0]
    return between if placeholder in between else placeholder  # some put a turn's images first


def _spell(tokenizer: AnyTokenizer, name: str) -> list[int]:
    """In ordinary tokens. Split in two, it cannot be found whole in the vocabulary."""
    model = tokenizer.backend_tokenizer.model
    return [token.id for piece in (name[:1], name[1:]) for token in model.tokenize(piece)]
