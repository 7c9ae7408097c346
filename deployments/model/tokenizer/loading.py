"""Loads a model's tokenizer so that it behaves alike in every version of transformers."""

import re
from pathlib import Path
from typing import Any

from jinja2 import TemplateSyntaxError
from tokenizers import AddedToken, Tokenizer
from tokenizers.normalizers import BertNormalizer
from tokenizers.pre_tokenizers import ByteLevel

from stopline.deployments.messages.config import ModelConfig
from stopline.deployments.messages.errors import StartupError, one_line
from stopline.deployments.model.files.locating import check_content, locate_tokenizer, read_json, takes_images
from stopline.deployments.model.tokenizer.auto_class import load_as_auto_would

# Tokenizers that come with a model share little more than method names with transformers' own.
AnyTokenizer = Any

_TEXT_TO_PARTS = (
    "{% set wrapped = namespace(messages=[]) %}{% for each in messages %}"
    "{% set parts = [{'type': 'text', 'text': each.content}] %}"
    "{% set message = dict(each, content=parts) if each.content is string else each %}"
    "{% set wrapped.messages = wrapped.messages + [message] %}"
    "{% endfor %}{% set messages = wrapped.messages %}"
)
_JINJA = re.compile(r"\{[{%]")
_ROLE_TOKEN = re.compile(r"<\|\w+\|>")


def load_tokenizer(config: ModelConfig) -> AnyTokenizer:
    """The tokenizer, with the `chat_template` setting in place. Raises `StartupError`."""
    folder = locate_tokenizer(config)
    settings = read_json(folder / "tokenizer_config.json")
    try:
        tokenizer = _load(folder, settings, config.trust_remote_code)
    except Exception as error:  # with remote code it can be anything
        name = config.tokenizer or config.model
        if "auto_map" in settings and not config.trust_remote_code:
            raise StartupError(
                f"the tokenizer of {name!r} is Python code: set trust_remote_code=true"
            ) from None
        raise StartupError(f"cannot load the tokenizer of {name!r}: {one_line(error)}") from None
    sees = takes_images(config, folder)
    if config.chat_template is not None:
        tokenizer.chat_template = read_template(config.chat_template)
    elif (sees or not tokenizer.chat_template) and not (folder / "chat_template.jinja").is_file():
        # Older checkpoints keep their processor's template apart, and only that one knows images.
        processors = read_json(folder / "chat_template.json").get("chat_template")
        tokenizer.chat_template = processors or tokenizer.chat_template
    if isinstance(tokenizer.chat_template, str) and _needs_parts(tokenizer):
        tokenizer.chat_template = _TEXT_TO_PARTS + tokenizer.chat_template
    return tokenizer


def encode_texts(tokenizer: AnyTokenizer, texts: list[str]) -> list[list[int]]:
    """Each text's own tokens, with nothing added. Thread-safe."""
    if (backend := getattr(tokenizer, "backend_tokenizer", None)) is None:
        return [tokenizer.convert_tokens_to_ids(tokenizer.tokenize(text)) for text in texts]
    # Unlike `encode`, this releases the GIL and computes no offsets.
    return [each.ids for each in backend.encode_batch_fast(texts, add_special_tokens=False)]


def check_template(tokenizer: AnyTokenizer) -> None:
    """Raises `StartupError` if there is a template and it is not valid Jinja."""
    if not tokenizer.chat_template:
        return
    try:
        tokenizer.apply_chat_template([{"role": "user", "content": "Hello"}], tokenize=False)
    except TemplateSyntaxError as error:
        raise StartupError(f"chat_template is broken at line {error.lineno}: {one_line(error)}") from None
    except Exception:  # it may rightly insist on another kind of conversation
        return


def unlisted_special_tokens(tokenizer: AnyTokenizer) -> dict[str, int]:
    """Control tokens that a Python tokenizer keeps to itself, as ChatGLM's and Baichuan's do."""
    found: dict[str, int] = {}
    for holder in (tokenizer, getattr(tokenizer, "tokenizer", None)):
        if isinstance(table := getattr(holder, "special_tokens", None), dict):
            found |= table
        if (model := getattr(holder, "sp_model", None)) is not None:
            controls = (
                i for i in range(model.get_piece_size()) if model.is_control(i) or model.is_unknown(i)
            )
            found |= {model.id_to_piece(i): i for i in controls}
    return found


def _load(folder: Path, settings: dict[str, Any], trust_remote_code: bool) -> AnyTokenizer:
    # Takes seconds, which a process that only receives a `Vocabulary` need not spend.
    from transformers import PreTrainedTokenizerFast

    tokenizer = load_as_auto_would(folder, trust_remote_code)
    if not isinstance(tokenizer, PreTrainedTokenizerFast):
        _register_role_tokens(tokenizer)
        return tokenizer

    backend = tokenizer.backend_tokenizer
    if type(tokenizer) is not PreTrainedTokenizerFast and (file := folder / "tokenizer.json").is_file():
        # transformers 5 rebuilds these parts from the class's name. The model was trained on the file's.
        saved = Tokenizer.from_file(str(file))
        # But every version lets tokenizer_config.json decide on case, accents and a leading space.
        if all(isinstance(each.normalizer, BertNormalizer) for each in (saved, backend)):
            saved.normalizer = backend.normalizer
        if isinstance(saved.pre_tokenizer, ByteLevel) and isinstance(settings.get("add_prefix_space"), bool):
            saved.pre_tokenizer.add_prefix_space = settings["add_prefix_space"]
        for part in ("model", "normalizer", "pre_tokenizer", "decoder"):
            setattr(backend, part, getattr(saved, part))
    backend.no_truncation()
    backend.no_padding()
    if backend.get_vocab_size(with_added_tokens=False) <= len(tokenizer.all_special_ids):
        raise ValueError("it has no vocabulary files")
    return tokenizer


def _register_role_tokens(tokenizer: AnyTokenizer) -> None:
    """Makes a template's `<|user|>` one token. Not ChatGLM's `sop`, which would split "philosophy"."""
    vocabulary = tokenizer.get_vocab()
    roles = [
        AddedToken(name, special=True, normalized=False)
        for name, token_id in unlisted_special_tokens(tokenizer).items()
        if _ROLE_TOKEN.fullmatch(name) and vocabulary.get(name) == token_id
    ]
    tokenizer.add_tokens(roles)


def _needs_parts(tokenizer: AnyTokenizer) -> bool:
    """Many templates of image-text models lose a content that is a plain string."""

    def shows(content: Any) -> bool:
        try:
            return "Probe" in tokenizer.apply_chat_template(
                [{"role": "user", "content": content}], tokenize=False
            )
        except Exception:  # a template is a program
            return False

    return not shows("Probe") and shows([{"type": "text", "text": "Probe"}])


def read_template(setting: str) -> str:
    """The Jinja that `chat_template` is, or names the file of. Raises `StartupError`."""
    if _JINJA.search(setting):
        return setting
    path = Path(setting).expanduser()
    try:
        template = path.read_text(encoding="utf-8-sig")
    except (OSError, ValueError) as error:
        raise StartupError(f"chat_template is neither Jinja nor a readable file: {one_line(error)}") from None
    if not _JINJA.search(template):
        check_content(path)
        raise StartupError(f"chat_template {setting!r} holds no Jinja, so it would show no message")
    return template
