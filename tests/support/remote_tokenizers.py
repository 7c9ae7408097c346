"""Python-only tokenizers in the styles that models bring along. Copied into their folders as remote code."""

import re

import sentencepiece
from transformers import PreTrainedTokenizer


class BaichuanStyle(PreTrainedTokenizer):
    vocab_files_names = {"vocab_file": "tokenizer.model"}  # noqa: RUF012

    def __init__(self, vocab_file, **kwargs):
        self.sp_model = sentencepiece.SentencePieceProcessor(vocab_file)
        super().__init__(**kwargs)

    @property
    def vocab_size(self):
        return self.sp_model.get_piece_size()

    def get_vocab(self):
        return {self._convert_id_to_token(i): i for i in range(self.vocab_size)}

    def _tokenize(self, text, **kwargs):
        return self.sp_model.encode(text, out_type=str)

    def _convert_token_to_id(self, token):
        return self.sp_model.piece_to_id(token)

    def _convert_id_to_token(self, index):
        return self.sp_model.id_to_piece(index)

    def convert_tokens_to_string(self, tokens):
        return self.sp_model.decode_pieces(tokens)

    def build_inputs_with_special_tokens(self, ids, pair=None):
        return [self.sp_model.bos_id(), *ids]


class ChatGlmStyle(BaichuanStyle):
    """Its control tokens follow the SentencePiece model's, and transformers is not told of them."""

    def __init__(self, vocab_file, **kwargs):
        size = sentencepiece.SentencePieceProcessor(vocab_file).get_piece_size()
        names = ["[gMASK]", "sop", "<|system|>", "<|user|>", "<|assistant|>"]
        self.special_tokens = {name: size + i for i, name in enumerate(names)}
        super().__init__(vocab_file, **kwargs)

    @property
    def vocab_size(self):
        return super().vocab_size + len(self.special_tokens)

    def _convert_token_to_id(self, token):
        return self.special_tokens.get(token) or super()._convert_token_to_id(token)

    def _convert_id_to_token(self, index):
        names = {i: name for name, i in self.special_tokens.items()}
        if index in (self.sp_model.bos_id(), self.sp_model.eos_id()):
            return ""
        return names.get(index) or super()._convert_id_to_token(index)

    def build_inputs_with_special_tokens(self, ids, pair=None):
        return [self.special_tokens["[gMASK]"], self.special_tokens["sop"], *ids]


class TiktokenStyle(PreTrainedTokenizer):
    """Its tokens are `bytes`, and its special ones `str`."""

    def __init__(self, **kwargs):
        self.table = [*(bytes([byte]) for byte in range(256)), b" the", "你".encode()[:2], "<|endoftext|>"]
        self.special_tokens = {"<|endoftext|>": len(self.table) - 1}
        super().__init__(**kwargs)

    @property
    def vocab_size(self):
        return len(self.table)

    def get_vocab(self):
        return {token: i for i, token in enumerate(self.table)}

    def _tokenize(self, text, **kwargs):
        return re.findall(rb" the|\xe4\xbd|.", text.encode(), re.DOTALL)

    def convert_tokens_to_ids(self, tokens):
        return [*map(self.table.index, tokens)] if isinstance(tokens, list) else self.table.index(tokens)

    def _convert_id_to_token(self, index):
        return self.table[index]

    def _decode(self, token_ids, **kwargs):
        return b"".join(self.table[i] for i in token_ids).decode()
