"""Fill-in-the-middle: a prompt and a suffix, laid out with the markers that the model's tokenizer has."""

from collections.abc import Mapping

from stopline.deployments.messages.errors import RequestError

# The markers before the prefix and before the suffix, and the one after which the middle begins.
_PREFIX_FIRST = (
    ("<|fim_prefix|>", "<|fim_suffix|>", "<|fim_middle|>"),
    ("<fim_prefix>", "<fim_suffix>", "<fim_middle>"),
    ("<fim-prefix>", "<fim-suffix>", "<fim-middle>"),
    ("<|code_prefix|>", "<|code_suffix|>", "<|code_middle|>"),
    ("<｜fim▁begin｜>", "<｜fim▁hole｜>", "<｜fim▁end｜>"),
    ("▁<PRE>", "▁<SUF>", "▁<MID>"),
    ("<PRE>", "<SUF>", "<MID>"),
)
# Models with these markers were trained on the suffix first.
_SUFFIX_FIRST = (("[PREFIX]", "[SUFFIX]", ""), ("<[fim-prefix]>", "<[fim-suffix]>", "<[fim-middle]>"))
# An instruct model's EOS closes a turn, but a middle ends as a file does.
_ENDINGS = (
    *("<|endoftext|>", "<|fim_pad|>", "<fim_pad>", "<fim-pad>", "▁<EOT>", "<EOT>"),
    *("<|file_sep|>", "<|file_separator|>", "<file_sep>", "<|repo_name|>", "<repo_name>"),
)


class Infill:
    def __init__(self, added_tokens: Mapping[str, int]) -> None:
        known = {"", *added_tokens}
        self._markers = next(filter(known.issuperset, (*_PREFIX_FIRST, *_SUFFIX_FIRST)), None)
        names = (*_ENDINGS, *(self._markers or ()))
        self.ending_ids = frozenset(added_tokens[name] for name in names if name in added_tokens)

    def lay_out(self, prefix: str, suffix: str) -> str:
        if self._markers is None:
            raise RequestError("suffix needs fill-in-the-middle tokens, and this model has none", "suffix")
        before_prefix, before_suffix, before_middle = self._markers
        parts = [before_prefix + prefix, before_suffix + suffix]
        return "".join(reversed(parts) if self._markers in _SUFFIX_FIRST else parts) + before_middle
