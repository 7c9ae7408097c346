import json
import shutil

import pytest

from stopline.deployments.messages.config import ModelConfig
from stopline.deployments.messages.errors import StartupError
from stopline.deployments.model.info import inspect_model
from stopline.deployments.model.tokenizer.loading import load_tokenizer
from stopline.deployments.model.tokenizer.vocabulary import load_vocabulary
from tests.support.tokenizer_families import CONTEXT, family_config, family_folder, write_json


@pytest.fixture
def folder(tmp_path):
    return shutil.copytree(family_folder("sentencepiece"), tmp_path / "copy")


def inspect_with(folder, config=None, **settings):
    path = folder / "config.json"
    write_json(path, json.loads(path.read_text()) | (config or {}))
    return inspect_model(ModelConfig(model=str(folder), **settings))


@pytest.mark.parametrize(
    ("family", "endings"),
    [
        ("byte_level", [b"<|endoftext|>", b"<|im_end|>"]),
        ("sentencepiece", [b"</s>", b"<|eot|>"]),
        ("baichuan", [b"</s>"]),
        ("chatglm", [b"<|user|>"]),
    ],
)
def test_eos_from_the_tokenizer_and_the_template(family, endings):
    config = family_config(family)
    assert [*map(load_vocabulary(config).piece, inspect_model(config).eos_token_ids)] == endings


def test_eos_from_every_file_and_the_setting(folder):
    write_json(folder / "generation_config.json", {"eos_token_id": [11, 12, 99999]})
    info = inspect_with(folder, {"eos_token_id": 10}, eos_token_ids="13", chat_template="{{ messages }}")
    assert info.eos_token_ids == (2, 10, 11, 12, 13)


def test_identity_follows_the_tokens_and_not_the_folder(folder):
    info = inspect_with(folder, max_seq_len=16)
    assert (info.max_seq_len, info.vocab_size) == (16, 448)
    assert info.identity == inspect_model(family_config("sentencepiece")).identity
    assert info.identity != inspect_with(folder, tokenizer=str(family_folder("byte_level"))).identity


@pytest.mark.parametrize(
    ("config", "length"),
    [
        ({}, CONTEXT),
        ({"text_config": {"max_position_embeddings": 64}}, 64),
        ({"rope_scaling": {"type": "yarn", "factor": 4.0, "original_max_position_embeddings": 256}}, 1024),
    ],
)
def test_context_length(folder, config, length):
    assert inspect_with(folder, config).max_seq_len == length


def test_sizes_that_gemma3_leaves_to_transformers(folder):
    write_json(folder / "config.json", {"model_type": "gemma3", "text_config": {"hidden_size": 2560}})
    info = inspect_with(folder)
    assert (info.max_seq_len, info.vocab_size) == (131072, 262208)


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"max_seq_len": CONTEXT + 1}, "max_seq_len=513 .* 512"),
        ({"eos_token_ids": "448"}, "eos_token_ids has 448"),
        ({"chat_template": "{% for m in messages %}\n{{ m"}, "chat_template is broken at line 2"),
        ({"chat_template": "missing.jinja"}, "chat_template .*missing.jinja"),
        ({"tokenizer": "/no/such/folder"}, "tokenizer '/no/such/folder' is not a folder"),
    ],
)
def test_wrong_settings_fail_in_one_line(folder, settings, message):
    with pytest.raises(StartupError, match=rf"\A{message}.*\Z"):
        inspect_with(folder, **settings)


@pytest.mark.parametrize("also", [[], ["tokenizer_config.json"]])
def test_a_folder_without_a_tokenizer(folder, also):
    for name in ["tokenizer.json", *also]:
        (folder / name).unlink()
    with pytest.raises(StartupError, match="cannot load the tokenizer"):
        inspect_with(folder)


def test_remote_code_needs_trust():
    with pytest.raises(StartupError, match="trust_remote_code=true"):
        inspect_model(family_config("chatglm", trust_remote_code=False))


def test_template_saved_on_windows(tmp_path):
    (path := tmp_path / "chat.jinja").write_bytes("\ufeff{{ messages[0].content }}\r\né\r\n".encode())
    tokenizer = load_tokenizer(family_config("byte_level", chat_template=str(path)))
    assert tokenizer.apply_chat_template([{"role": "user", "content": "Hi"}], tokenize=False) == "Hi\né"
