"""Tiny random image-text checkpoints with their processors, and what transformers makes of a chat."""

import base64
import io
import json

import numpy as np
import torch
import transformers
from PIL import Image
from tokenizers import Tokenizer, decoders, models, pre_tokenizers

from stopline.deployments.messages.config import ModelConfig
from stopline.deployments.model.images.processor import ImageTextProcessor

MAX_SEQ_LEN = 512
_TEXT = {
    "hidden_size": 48,
    "intermediate_size": 64,
    "num_hidden_layers": 2,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "head_dim": 12,
    "max_position_embeddings": MAX_SEQ_LEN,
    "pad_token_id": 0,
    "bos_token_id": 1,
    "eos_token_id": 2,
}
_TOWER = {"hidden_size": 16, "intermediate_size": 16}
_SIGLIP = {**_TOWER, "num_hidden_layers": 1, "num_attention_heads": 2, "patch_size": 4}
_AXES = {"rope_parameters": {"rope_type": "default", "rope_theta": 30.0, "mrope_section": [2, 2, 2]}}
_QWEN = {
    "tokens": {
        "image_token": "<|image_pad|>",
        "video_token": "<|video_pad|>",
        "vision_start_token": "<|vision_start|>",
        "vision_end_token": "<|vision_end|>",
    },
    "markup": "<|vision_start|><|image_pad|><|vision_end|>",
    "pixels": {
        "image_processor_type": "Qwen2VLImageProcessor",
        "patch_size": 4,
        "size": {"shortest_edge": 256, "longest_edge": 2304},
    },
}
_QWEN_TOWER = {**_TOWER, "depth": 2, "num_heads": 2, "patch_size": 4, "out_hidden_size": 48}
FAMILIES = {
    # Tiles with text between them, and a template that loses a content that is a string.
    "idefics3": {
        "tokens": {"image_token": "<image>", "fake_image_token": "<fake_token_around_image>"},
        "markup": "<image>",
        "takes_strings": False,
        "processor": {"processor_class": "Idefics3Processor", "image_seq_len": 4},
        "pixels": {
            "image_processor_type": "Idefics3ImageProcessor",
            "size": {"longest_edge": 32},
            "max_image_size": {"longest_edge": 16},
        },
        "text": {"model_type": "llama"},
        "config": {"vision_config": {**_SIGLIP, "image_size": 16}, "scale_factor": 2},
    },
    # Positions on three axes.
    "qwen2_5_vl": {
        **_QWEN,
        "processor": {"processor_class": "Qwen2_5_VLProcessor"},
        "text": _AXES,
        "config": {"vision_config": {**_QWEN_TOWER, "window_size": 16, "fullatt_block_indexes": [1]}},
    },
    # Those, and more features for the first layers.
    "qwen3_vl": {
        **_QWEN,
        "processor": {"processor_class": "Qwen3VLProcessor"},
        "text": _AXES,
        "config": {
            "vision_config": {
                **_QWEN_TOWER,
                "num_position_embeddings": 16,
                "deepstack_visual_indexes": [0, 1],
            }
        },
    },
    # A picture's tokens see each other, also in layers whose window is shorter than the picture.
    "gemma3": {
        "tokens": {"image_token": "<soft>", "boi_token": "<start_of_image>", "eoi_token": "<end_of_image>"},
        "markup": "<start_of_image>",
        "processor": {"processor_class": "Gemma3Processor", "image_seq_length": 25},
        "pixels": {"image_processor_type": "Gemma3ImageProcessor", "size": {"height": 40, "width": 40}},
        "text": {
            "sliding_window": 20,
            "layer_types": ["sliding_attention", "full_attention"],
            "query_pre_attn_scalar": 12,
        },
        "config": {
            "tie_word_embeddings": False,
            "vision_config": {**_SIGLIP, "image_size": 40},
            "mm_tokens_per_image": 25,
        },
    },
}
_TEMPLATE = (
    "{{ bos_token }}{% for message in messages %}{{ message.role }}: "
    "{% if TAKES_STRINGS and message.content is string %}{{ message.content }}{% else %}"
    "{% for part in message.content %}{{ 'MARKUP' if part.type == 'image' else part.text }}{% endfor %}"
    "{% endif %}</s>\n{% endfor %}{% if add_generation_prompt %}assistant:{% endif %}"
)


@torch.no_grad()
def save_image_model(model_type, folder, family=None):
    family = family or FAMILIES[model_type]
    tokenizer = _make_tokenizer(family["tokens"])
    tokenizer.save_pretrained(folder)
    template = _TEMPLATE.replace("MARKUP", family["markup"])
    template = template.replace("TAKES_STRINGS", str(family.get("takes_strings", True)))
    for name, content in (
        ("chat_template", {"chat_template": template}),
        ("processor_config", family["processor"]),
        ("preprocessor_config", family["pixels"]),
    ):
        (folder / f"{name}.json").write_text(json.dumps(content))

    config = transformers.CONFIG_MAPPING[model_type](
        text_config={**_TEXT, "vocab_size": len(tokenizer), **family["text"]}, **family["config"]
    )
    for name, token in family["tokens"].items():
        setattr(config, f"{name}_id", tokenizer.convert_tokens_to_ids(token))
    with torch.random.fork_rng():
        torch.manual_seed(0)
        model = transformers.AutoModelForImageTextToText.from_config(config)
        for parameter in model.parameters():
            noise = torch.randn(parameter.shape)
            is_matrix = parameter.ndim > 1
            parameter.copy_(
                noise * 1.5 * parameter[0].numel() ** -0.5 if is_matrix else parameter + noise * 0.1
            )
    model.to(torch.bfloat16).save_pretrained(folder)
    return folder


def _make_tokenizer(tokens):
    pieces = ["<pad>", "<s>", "</s>", *sorted(pre_tokenizers.ByteLevel.alphabet())]
    backend = Tokenizer(models.BPE({piece: number for number, piece in enumerate(pieces)}, []))
    backend.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    backend.decoder = decoders.ByteLevel()
    ends = {"pad_token": "<pad>", "bos_token": "<s>", "eos_token": "</s>"}
    return transformers.PreTrainedTokenizerFast(tokenizer_object=backend, extra_special_tokens=tokens, **ends)


class Reference:
    """transformers alone, from the processor's template to the logits."""

    def __init__(self, folder):
        self._processor = ImageTextProcessor(ModelConfig(model=str(folder)))._processor
        self._model = transformers.AutoModelForImageTextToText.from_pretrained(
            folder, dtype=torch.float32, attn_implementation="eager"
        )

    @torch.no_grad()
    def answer(self, turns, count):
        """The prompt's ids, and each greedy token with its logprob. `turns` take turns, the user first."""
        messages = [
            {
                "role": ("user", "assistant")[place % 2],
                "content": [
                    {"type": "text", "text": part}
                    if isinstance(part, str)
                    else {"type": "image", "image": part}
                    for part in turn
                ],
            }
            for place, turn in enumerate(turns)
        ]
        inputs = self._processor.apply_chat_template(
            messages, add_generation_prompt=True, tokenize=True, return_dict=True, return_tensors="pt"
        )
        output = self._model.generate(
            **inputs,
            max_new_tokens=count,
            do_sample=False,
            eos_token_id=None,
            output_logits=True,
            return_dict_in_generate=True,
        )
        best = torch.cat(output.logits).log_softmax(-1).max(-1)
        return inputs["input_ids"][0].tolist(), best.indices.tolist(), best.values.tolist()


def noise(seed, width=40, height=24):
    return Image.fromarray(np.random.default_rng(seed).integers(0, 256, (height, width, 3), dtype=np.uint8))


def as_file(picture, kind="PNG", **options):
    file = io.BytesIO()
    picture.save(file, kind, **options)
    return file.getvalue()


def as_url(picture):
    data = picture if isinstance(picture, bytes) else as_file(picture)
    return f"data:image/png;base64,{base64.b64encode(data).decode()}"
