"""A real, tiny Llama checkpoint that recites scripts, for tests that must know what the model will say.

Its next token depends on the last token alone. A prompt that ends in one of the cue digits starts that
script; anything else, and the end of a script, is followed by `</s>`. The runner-up is always " else".
The tokenizer is SentencePiece-like (BOS, `▁`, byte fallback) and encodes text a character at a time, so a
stop word never has the ids that the model makes.
"""

import itertools
import string
from pathlib import Path

SPECIALS = ["<unk>", "<s>", "</s>", "<|end|>", "<|aside|>"]
BOS, EOS, END_OF_TURN, ASIDE = 1, 2, 3, 4
RUNNER_UP = "▁else"
CONTEXT = 4096

SCRIPTS = {
    "1": ["▁Oaks", "▁have", "▁a", "▁branch", "▁or", "▁two", "▁here.", "</s>", "▁junk", "▁follows"],
    "2": ["▁first", "▁line\n", "▁second"],
    "3": ["▁Well", "▁hello,", "▁yes", "▁please"],
    "4": ["你", "好", "。", "<|end|>", "▁user:", "▁invented"],
    "5": ["▁cat", "<0xF0>", "<0x9F>", "<0x90>", "<0x88>", "<|aside|>", "▁purrs"],
    "6": ["▁tick", "▁tock", "▁tick"],  # never ends
    "7": ["<think>", "▁hmm;", "▁right", "</think>", "\n\n", "Sure;", "▁done"],
    "8": ['▁{"a', '":[1', "]}▁so", "▁there"],
    "9": ["<tool_call>", '\n{"name":▁"weather",', '▁"arguments":▁{"city', '":▁"Oslo"}}\n', "</tool_call>"],
}

# It writes nothing after the last message, so that the cue stays last.
CHAT_TEMPLATE = (
    "{{ bos_token }}"
    "{% if tools %}Call these within <tool_call></tool_call>: {{ tools | tojson }}\n{% endif %}"
    "{% for message in messages %}{{ message.role }}: {{ message.content or '' }}"
    "{% for call in message.tool_calls or [] %}"
    "<tool_call>{{ call.function | tojson }}</tool_call>{% endfor %}"
    "{% if not loop.last %}\n{% endif %}{% endfor %}"
)

PIECES = list(
    dict.fromkeys(
        itertools.chain(
            SPECIALS,
            (f"<0x{byte:02X}>" for byte in range(256)),
            ["▁", RUNNER_UP],
            string.ascii_letters + string.digits + string.punctuation,
            *SCRIPTS.values(),
        )
    )
)
PIECES += [f"▁spare{number}" for number in range(-len(PIECES) % 64)]
IDS = {piece: token_id for token_id, piece in enumerate(PIECES)}
NEXT = {IDS[a]: IDS[b] for cue, script in SCRIPTS.items() for a, b in itertools.pairwise([cue, *script])}


def next_token(token_id):
    return NEXT.get(token_id, EOS)


def write_reciter(folder: Path) -> Path:
    _write_tokenizer(folder)
    _write_model(folder)
    return folder


def write_babbler(folder: Path) -> Path:
    """A random Llama with the same tokenizer. Unlike the reciter's, its answer hangs on its whole context."""
    import torch
    from transformers import LlamaConfig, LlamaForCausalLM

    _write_tokenizer(folder)
    sizes = {"hidden_size": 64, "intermediate_size": 64, "num_hidden_layers": 2, "num_attention_heads": 2}
    config = LlamaConfig(vocab_size=len(PIECES), initializer_range=0.3, eos_token_id=EOS, **sizes)
    with torch.random.fork_rng():
        torch.manual_seed(0)
        LlamaForCausalLM(config).save_pretrained(folder)
    return folder


def _write_tokenizer(folder):
    from tokenizers import Tokenizer, decoders, models, pre_tokenizers, processors
    from transformers import PreTrainedTokenizerFast

    backend = Tokenizer(models.BPE(vocab=IDS, merges=[], unk_token="<unk>", byte_fallback=True))
    backend.add_special_tokens(SPECIALS)
    backend.pre_tokenizer = pre_tokenizers.Metaspace(prepend_scheme="first", split=False)
    backend.post_processor = processors.TemplateProcessing(single="<s> $A", special_tokens=[("<s>", BOS)])
    steps = [
        decoders.Replace("▁", " "),
        decoders.ByteFallback(),
        decoders.Fuse(),
        decoders.Strip(left=1, content=" "),
    ]
    backend.decoder = decoders.Sequence(steps)
    tokenizer = PreTrainedTokenizerFast(
        tokenizer_object=backend, bos_token="<s>", eos_token="</s>", unk_token="<unk>"
    )
    tokenizer.chat_template = CHAT_TEMPLATE
    tokenizer.save_pretrained(folder)


def _write_model(folder):
    """Embeddings are one-hot and the layer adds nothing, so the output matrix is the table itself."""
    import torch
    from transformers import LlamaConfig, LlamaForCausalLM

    size = len(PIECES)
    model = LlamaForCausalLM(
        LlamaConfig(
            vocab_size=size,
            hidden_size=size,
            intermediate_size=64,
            num_hidden_layers=1,
            num_attention_heads=2,
            num_key_value_heads=2,
            head_dim=32,
            max_position_embeddings=CONTEXT,
            bos_token_id=BOS,
            eos_token_id=EOS,
            tie_word_embeddings=False,
        )
    )
    table = torch.zeros(size, size)
    table[IDS[RUNNER_UP]] = 0.5
    table[[next_token(token_id) for token_id in range(size)], range(size)] = 1
    weights = {name: torch.full_like(weight, "norm" in name) for name, weight in model.state_dict().items()}
    model.load_state_dict({**weights, "model.embed_tokens.weight": torch.eye(size), "lm_head.weight": table})
    model.generation_config.eos_token_id = [EOS, END_OF_TURN]  # the second is named nowhere else
    model.save_pretrained(folder)
