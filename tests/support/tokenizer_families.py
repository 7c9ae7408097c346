"""Tiny model folders, without weights, one for each family of tokenizer."""

import atexit
import functools
import io
import json
import shutil
import tempfile
from pathlib import Path

import sentencepiece
from tokenizers import (
    AddedToken,
    Tokenizer,
    decoders,
    models,
    normalizers,
    pre_tokenizers,
    processors,
    trainers,
)

from stopline.deployments.messages.config import Limits, ModelConfig, StopConfig
from stopline.deployments.model.info import inspect_model
from stopline.deployments.preprocess.preparer import Preparer

FAMILIES = ["byte_level", "sentencepiece", "baichuan", "chatglm", "tiktoken"]
CONTEXT = 512
CORPUS = ["the philosophy of the branch is a subset of learning", "hello there, 你好 and good day"] * 20

CHATML = (
    '{% if tools %}Tools: {{ tools | tojson }} Call so: <tool_call>\n{"name": ...}\n</tool_call>{% endif %}'
    "{% for m in messages %}<|im_start|>{{ m.role }}\n{{ m.content }}<|im_end|>\n{% endfor %}"
    "{% if add_generation_prompt %}<|im_start|>assistant\n{% if think %}<think>\n{% endif %}{% endif %}"
)
LLAMA3 = (
    "{{ bos_token }}{% if tools %}{{ tools | tojson }}{% endif %}{% for m in messages %}"
    "{% if m.role == 'tool' %}{{ raise_exception('no tools') }}{% endif %}[{{ m.role }}]{{ m.content }}"
    '{% for c in m.tool_calls %}{"name": "{{ c.function.name }}", '
    '"parameters": {{ c.function.arguments | tojson }}}'
    "{% endfor %} <|eot|>{% endfor %}{% if add_generation_prompt %}[assistant]{% endif %}"
)
CHATGLM = (
    "[gMASK]sop{% for m in messages %}<|{{ m.role }}|>\n {{ m.content }}{% endfor %}"
    "{% if add_generation_prompt %}<|assistant|>{% endif %}"
)


@functools.cache
def family_folder(family):
    folder = Path(tempfile.mkdtemp(prefix=f"{family}_"))
    atexit.register(shutil.rmtree, folder)
    write_json(folder / "tokenizer_config.json", _WRITERS[family](folder))
    write_json(
        folder / "config.json", {"model_type": "llama", "vocab_size": 448, "max_position_embeddings": CONTEXT}
    )
    return folder


def family_config(family, **settings):
    is_remote = family not in ("byte_level", "sentencepiece")
    return ModelConfig(**{"model": str(family_folder(family)), "trust_remote_code": is_remote} | settings)


@functools.cache
def make_preparer(family, **settings):
    config = family_config(family, **settings)
    return Preparer(config, inspect_model(config), StopConfig(), Limits())


def write_json(path, content):
    path.write_text(json.dumps(content))


def _write_byte_level(folder):
    backend = Tokenizer(models.BPE())
    backend.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    backend.decoder = decoders.ByteLevel()
    alphabet = pre_tokenizers.ByteLevel.alphabet()
    backend.train_from_iterator(
        CORPUS, trainers.BpeTrainer(vocab_size=320, initial_alphabet=alphabet, show_progress=False)
    )
    backend.add_special_tokens(["<|endoftext|>", "<|im_start|>", "<|im_end|>", "<｜end▁of▁text｜>"])
    backend.add_tokens(["<tool_call>", "</tool_call>", "<think>", "</think>", "crème brûlée"])
    backend.save(str(folder / "tokenizer.json"))
    # Some models name a class of another family, from which transformers 5 would rebuild the tokenizer.
    names = {"bos_token": None, "unk_token": None, "eos_token": "<|endoftext|>", "add_bos_token": False}
    return {"tokenizer_class": "LlamaTokenizerFast", "chat_template": CHATML, **names}


def _write_sentencepiece(folder):
    merges = [("▁", "t"), ("h", "e"), ("▁t", "he"), ("▁", "a"), ("▁", "▁")]
    pieces = [
        "<unk>",
        "<s>",
        "</s>",
        *(f"<0x{byte:02X}>" for byte in range(256)),
        *"▁athe你",
        *map("".join, merges),
    ]
    backend = Tokenizer(
        models.BPE({p: i for i, p in enumerate(pieces)}, merges, unk_token="<unk>", byte_fallback=True)
    )
    backend.add_special_tokens([*pieces[:3], "<|eot|>", "<|python_tag|>"])
    backend.add_tokens([AddedToken("▁▁▁", normalized=False)])
    backend.normalizer = normalizers.Sequence([normalizers.Prepend("▁"), normalizers.Replace(" ", "▁")])
    backend.post_processor = processors.TemplateProcessing("<s> $A", special_tokens=[("<s>", 1)])
    steps = [decoders.Replace("▁", " "), decoders.ByteFallback(), decoders.Fuse(), decoders.Strip(" ", 1, 0)]
    backend.decoder = decoders.Sequence(steps)
    backend.enable_truncation(8)
    backend.save(str(folder / "tokenizer.json"))
    return {"tokenizer_class": "LlamaTokenizer", "add_bos_token": True, "chat_template": LLAMA3}


def _write_remote(class_name, settings, folder, add_dummy_prefix=True):
    model = io.BytesIO()
    sentencepiece.SentencePieceTrainer.train(
        sentence_iterator=iter(CORPUS),
        model_writer=model,
        model_type="bpe",
        vocab_size=330,
        byte_fallback=True,
        add_dummy_prefix=add_dummy_prefix,
        normalization_rule_name="identity",
        remove_extra_whitespaces=False,
        minloglevel=2,
    )
    (folder / "tokenizer.model").write_bytes(model.getvalue())
    shutil.copy(Path(__file__).with_name("remote_tokenizers.py"), folder)
    return {
        "tokenizer_class": class_name,
        "auto_map": {"AutoTokenizer": [f"remote_tokenizers.{class_name}", None]},
    } | settings


_WRITERS = {
    "byte_level": _write_byte_level,
    "sentencepiece": _write_sentencepiece,
    "baichuan": functools.partial(
        _write_remote, "BaichuanStyle", {"bos_token": "<s>", "eos_token": "</s>"}, add_dummy_prefix=False
    ),
    "chatglm": functools.partial(_write_remote, "ChatGlmStyle", {"chat_template": CHATGLM}),
    "tiktoken": functools.partial(_write_remote, "TiktokenStyle", {}),
}
