"""The vocabulary that is kept between starts."""

from dataclasses import replace

from stopline.deployments.config import ModelConfig
from stopline.deployments.model import lexicon

MODEL = ModelConfig(model="HuggingFaceTB/SmolLM2-135M-Instruct")
TEXT = 'A naïve  {"key": 12}<|im_end|>'


def test_the_second_load_needs_no_transformers_and_a_damaged_file_is_replaced(tmp_path, monkeypatch):
    monkeypatch.setattr(lexicon, "_find_place", lambda _: tmp_path / "kept")
    (tmp_path / "kept").write_bytes(b"\x84damaged")
    first = lexicon.load_vocabulary(MODEL)
    monkeypatch.delattr(lexicon, "load_tokenizer")
    second = lexicon.load_vocabulary(MODEL)
    assert replace(first, encode=None) == replace(second, encode=None)
    assert first.encode(TEXT) == second.encode(TEXT)
