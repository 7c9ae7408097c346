"""Tiny random embedders and rerankers, saved by sentence-transformers itself."""

import torch
from sentence_transformers import CrossEncoder, SentenceTransformer
from sentence_transformers.sentence_transformer import modules
from tokenizers import Tokenizer, models, pre_tokenizers, processors
from transformers import (
    AutoConfig,
    AutoModel,
    AutoModelForCausalLM,
    AutoModelForSequenceClassification,
    PreTrainedTokenizerFast,
)

WORDS = "a b the cat dog sat ran on mat find : yes no 0 1 2 3 4 Cat".split()  # noqa: SIM905
MAX_LENGTH = 16
TURNS = "{% for m in messages %}{{ m.content }} : {% endfor %}find yes </s>"

_SIZES = {"hidden_size": 16, "num_hidden_layers": 1, "num_attention_heads": 2, "intermediate_size": 32}
_DECODER = {"head_dim": 8, "num_key_value_heads": 1}


def save_base(folder, model_type, kind=AutoModel, template=None, **options):
    """An encoder's text has a token on each side, and a decoder's only an end."""
    vocabulary = {word: i for i, word in enumerate(["<s>", "<pad>", "</s>", "<unk>", *WORDS])}
    backend = Tokenizer(models.WordLevel(vocabulary, "<unk>"))
    backend.pre_tokenizer = pre_tokenizers.WhitespaceSplit()
    start = "" if model_type == "qwen3" else "<s> "
    backend.post_processor = processors.TemplateProcessing(
        f"{start}$A </s>", f"{start}$A </s> $B:1 </s>:1", [("<s>", 0), ("</s>", 2)]
    )
    PreTrainedTokenizerFast(
        tokenizer_object=backend,
        bos_token="<s>",
        eos_token="</s>",
        pad_token="<pad>",
        unk_token="<unk>",
        model_input_names=["input_ids", "attention_mask", *["token_type_ids"] * (model_type == "bert")],
        model_max_length=MAX_LENGTH,
        chat_template=template,
    ).save_pretrained(folder)
    sizes = _SIZES | (_DECODER if model_type == "qwen3" else {}) | {"max_position_embeddings": 32}
    if model_type == "t5":
        sizes = {"d_model": 16, "d_kv": 8, "d_ff": 32, "num_layers": 1, "num_heads": 2}
    options = {"vocab_size": len(vocabulary), "pad_token_id": 1, "initializer_range": 0.3, **sizes, **options}
    torch.manual_seed(0)
    kind.from_config(AutoConfig.for_model(model_type, **options)).save_pretrained(folder)
    return str(folder)


def save_embedder(folder, model_type, *later, template=None, lower_case=False, **options):
    first = modules.Transformer(save_base(folder, model_type, template=template), do_lower_case=lower_case)
    SentenceTransformer(modules=[first, *later], **options).save(str(folder), create_model_card=False)
    return str(folder)


def save_scorer(folder, model_type, **options):
    return save_base(folder, model_type, AutoModelForSequenceClassification, **{"num_labels": 1, **options})


def save_judge(folder):
    """A language model that is asked, and scored by its yes against its no."""
    base = save_base(folder, "qwen3", AutoModelForCausalLM, template=TURNS)
    CrossEncoder(base).save(base, create_model_card=False)
    return base
