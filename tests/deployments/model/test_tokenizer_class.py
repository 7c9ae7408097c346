import pytest
import transformers

from stopline.deployments.messages.config import ModelConfig
from stopline.deployments.model.files.locating import locate_tokenizer
from stopline.deployments.model.tokenizer.auto_class import load_as_auto_would


def describe(tokenizer):
    return type(tokenizer), tokenizer.backend_tokenizer.to_str(), tokenizer.special_tokens_map


@pytest.mark.parametrize("model", ["openai-community/gpt2", "intfloat/e5-small-v2"])
def test_the_choice_is_made_once_and_again_if_its_note_is_spoilt(model, tmp_path, monkeypatch):
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path))
    folder = locate_tokenizer(ModelConfig(model=model))
    expected = describe(load_as_auto_would(folder, False))
    with monkeypatch.context() as patch:
        patch.setattr(transformers.AutoTokenizer, "from_pretrained", None)
        assert describe(load_as_auto_would(folder, False)) == expected
    [note] = tmp_path.glob("stopline/*")
    note.write_bytes(b"\xff")
    assert describe(load_as_auto_would(folder, False)) == expected
