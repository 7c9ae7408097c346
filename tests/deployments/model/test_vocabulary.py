import functools
import pickle
import random

import pytest
from tokenizers import Tokenizer

from stopline.deployments.messages.config import ModelConfig
from stopline.deployments.model.tokenizer.loading import load_tokenizer
from stopline.deployments.model.tokenizer.vocabulary import Vocabulary
from tests.support.tokenizer_families import FAMILIES, family_config, family_folder

HUB_MODELS = ["HuggingFaceTB/SmolLM2-135M-Instruct", "openai-community/gpt2"]
PARTS = [" the", "a", " ", "  ", "\n", "你好", "🐈", "é", " ."]


@functools.cache
def load(name):
    tokenizer = load_tokenizer(family_config(name) if name in FAMILIES else ModelConfig(model=name))
    return tokenizer, Vocabulary.from_tokenizer(tokenizer)


@pytest.mark.parametrize("name", FAMILIES + HUB_MODELS)
def test_decodes_like_the_tokenizer(name):
    (tokenizer, vocabulary), chance = load(name), random.Random(0)
    for _ in range(100):
        others = [chr(chance.randrange(*span)) for span in ((0x100,), (0xD800,), (0xE000, 0x110000))]
        text = "".join(chance.choices(PARTS + others, k=chance.randrange(8)))
        ids = tokenizer.convert_tokens_to_ids(tokenizer.tokenize(text))
        expected = tokenizer.decode(ids, clean_up_tokenization_spaces=False)
        assert vocabulary.decode(ids, skip_special_tokens=False) == expected, text


@pytest.mark.parametrize("name", HUB_MODELS)
def test_every_token_of_a_real_vocabulary(name):
    tokenizer, vocabulary = load(name)
    decode = tokenizer.backend_tokenizer.decode
    expected = [decode([i], skip_special_tokens=False) for i in range(len(tokenizer))]
    assert [piece.decode(errors="replace") for piece in vocabulary.pieces] == expected


@pytest.mark.parametrize(
    ("family", "specials", "strips"),
    [
        ("byte_level", "<|endoftext|> <|im_start|> <|im_end|> <｜end▁of▁text｜>", False),
        ("sentencepiece", "<unk> <s> </s> <|eot|> <|python_tag|>", True),
        ("baichuan", "<unk> <s> </s>", False),
        ("chatglm", "<unk> <s> </s> [gMASK] sop <|system|> <|user|> <|assistant|>", True),
        ("tiktoken", "<|endoftext|>", False),
    ],
)
def test_special_tokens_and_the_first_space(family, specials, strips):
    _, vocabulary = load(family)
    assert [vocabulary.piece(i).decode() for i in sorted(vocabulary.special_ids)] == specials.split()
    assert vocabulary.strips_first_space is strips
    assert vocabulary.decode(vocabulary.special_ids) == ""


@pytest.mark.parametrize(
    ("family", "token", "piece"),
    [("byte_level", "crème brûlée", "crème brûlée"), ("sentencepiece", "▁▁▁", "   ")],
)
def test_added_tokens(family, token, piece):
    tokenizer, vocabulary = load(family)
    assert vocabulary.piece(tokenizer.convert_tokens_to_ids(token)) == piece.encode()


@pytest.mark.parametrize("family", ["byte_level", "sentencepiece"])
def test_tokenizer_json_wins_over_the_class_name(family):
    saved = Tokenizer.from_file(str(family_folder(family) / "tokenizer.json"))
    saved.no_truncation()
    text = " the</s>a  branch of 你好 there"
    assert load(family)[0].encode(text) == saved.encode(text).ids


def test_broken_characters_and_padding_ids():
    vocabulary = pickle.loads(pickle.dumps(Vocabulary([b"a", b"\xff", b"\xe4\xbd"], frozenset(), False)))
    assert vocabulary.decode([0, 1, 99, 0, 2]) == "a\ufffda"
    assert vocabulary.piece(-1) == b""
