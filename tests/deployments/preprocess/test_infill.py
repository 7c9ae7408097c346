import shutil

import pytest
from tokenizers import Tokenizer

from stopline.deployments.messages import Request, TextPrompt
from stopline.deployments.messages.config import Limits, ModelConfig, StopConfig
from stopline.deployments.model.info import inspect_model
from stopline.deployments.preprocess.preparer import Preparer
from stopline.deployments.preprocess.text.infill import Infill
from tests.support.reciter import BOS, EOS, IDS

MARKERS = ["<|fim_prefix|>", "<|fim_suffix|>", "<|fim_middle|>", "<|file_sep|>"]


@pytest.mark.parametrize(
    ("markers", "text"),
    [
        (
            ["<｜fim▁begin｜>", "<｜fim▁hole｜>", "<｜fim▁end｜>"],
            "<｜fim▁begin｜>a<｜fim▁hole｜>b<｜fim▁end｜>",
        ),
        (["[PREFIX]", "[MIDDLE]", "[SUFFIX]"], "[SUFFIX]b[PREFIX]a"),
    ],
)
def test_the_order_follows_the_markers(markers, text):
    assert Infill({marker: i for i, marker in enumerate(markers)}).lay_out("a", "b") == text


def test_a_suffix_is_laid_out_in_single_tokens_and_ends_with_the_file(reciter, tmp_path):
    folder = shutil.copytree(reciter, tmp_path / "coder")
    file = folder / "tokenizer.json"
    text = file.read_text()
    for number, marker in enumerate(MARKERS):
        text = text.replace(f'"▁spare{number}"', f'"{marker}"')
    tokenizer = Tokenizer.from_str(text)
    tokenizer.add_special_tokens(MARKERS)
    tokenizer.save(str(file))
    prefix, suffix, middle, file_end = map(tokenizer.token_to_id, MARKERS)

    model = ModelConfig(model=str(folder))
    preparer = Preparer(model, inspect_model(model), StopConfig(), Limits())
    job = preparer.prepare(Request(id="a", arrived_at=0, prompts=[TextPrompt("a", suffix="b")]))
    assert job.prompts[0].token_ids == [BOS, prefix, IDS["a"], suffix, IDS["b"], middle]
    assert {EOS, file_end} <= set(job.eos_token_ids)
