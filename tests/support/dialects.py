"""Chat templates in many dialects, and a scripted model that speaks them through the real stages and rules.

The makers' templates are read from the `trl` package. The others are small ones in their makers' shapes.
"""

import copy
import functools
import importlib.metadata
import json
import re
import tempfile
import time
from pathlib import Path
from unittest import mock

from tokenizers import AddedToken, Tokenizer, decoders, models, pre_tokenizers

from stopline.deployments.engine.logits import rules
from stopline.deployments.messages import Output, Request
from stopline.deployments.messages.config import Limits, ModelConfig, StopConfig
from stopline.deployments.model.info import inspect_model
from stopline.deployments.model.tokenizer.vocabulary import load_vocabulary
from stopline.deployments.postprocess.answers.planner import Planner
from stopline.deployments.preprocess.grammar import writer
from stopline.deployments.preprocess.preparer import Preparer
from tests.support.answers import join

_TOOLS = "{% if tools %}Tools: {{ tools | tojson }}{% endif %}"
_ALTERNATING = (
    "{% for m in messages if m.role == 'user' or (m.role == 'assistant' and not m.tool_calls) %}"
    "{% if (m.role == 'user') != (loop.index0 is even) %}{{ raise_exception('take turns') }}"
    "{% endif %}{% endfor %}"
    "{% for m in messages[1:] if m.role == 'system' %}{{ raise_exception('one system turn') }}{% endfor %}"
)
OWN_TEMPLATES = {
    # A JSON list with ids of nine characters; the system text is lost unless a question comes last.
    "listed": _ALTERNATING + _TOOLS + "{% for m in messages %}{% if m.role == 'user' %}[INST]"
    "{% if loop.last and messages[0].role == 'system' %}{{ messages[0].content }} {% endif %}"
    "{{ m.content }}[/INST]"
    "{% elif m.role == 'tool' %}[RESULT]{{ m.tool_call_id }} {{ m.content }}[/RESULT]"
    "{% elif m.tool_calls %}[TOOL_CALLS][{% for c in m.tool_calls %}"
    "{% if c.id | length != 9 %}{{ raise_exception('nine characters') }}{% endif %}"
    "{{ dict(c.function, id=c.id) | tojson }}{{ ', ' if not loop.last }}{% endfor %}]</s>"
    "{% elif m.role == 'assistant' %}{{ m.content }}</s>{% endif %}{% endfor %}",
    # Reasoning is a part of the content, and a reply may not be empty.
    "parts": _ALTERNATING + _TOOLS + "{% for m in messages %}{% if m.role != 'assistant' %}"
    "[INST]{{ m.content }}[/INST]{% else %}"
    "{% if not (m.content or m.tool_calls) %}{{ raise_exception('say something') }}{% endif %}"
    "{% if m.content is string %}{{ m.content }}{% else %}{% for p in m.content %}"
    "{{ p.text if p.type == 'text' else '[THINK]' + p.thinking + '[/THINK]' }}{% endfor %}{% endif %}"
    "{% for c in m.tool_calls %}[TOOL_CALLS]{{ c.function.name }}[ARGS]{{ c.function.arguments | tojson }}"
    "{% endfor %}</s>{% endif %}{% endfor %}",
    # XML whose attributes name the types, and a switch of its own for reasoning.
    "typed": _TOOLS + "{% for m in messages %}{% if m.role != 'assistant' %}<|user|>{{ m.content }}{% else %}"
    "<|assistant|>{{ '<think>' + m.reasoning_content if thinking and m.reasoning_content }}</think>"
    "{{ m.content }}"
    "{% if m.tool_calls %}{{ '\n\n' }}<｜DSML｜calls>\n{% for c in m.tool_calls %}"
    '<｜DSML｜invoke name="{{ c.function.name }}">\n'
    "{% for k, v in c.function.arguments.items() %}"
    '<｜DSML｜parameter name="{{ k }}" string="{{ (v is string) | tojson }}">'
    "{{ v if v is string else v | tojson }}"
    "</｜DSML｜parameter>\n{% endfor %}</｜DSML｜invoke>\n{% endfor %}</｜DSML｜calls>"
    "{% endif %}</s>{% endif %}{% endfor %}"
    "{% if add_generation_prompt %}<|assistant|>{{ '<think>' if thinking else '</think>' }}{% endif %}",
    # Only a call's id says which function it is for.
    "labelled": _TOOLS
    + "{% for m in messages %}<|turn|>{{ m.role }}<|middle|>{{ m.tool_call_id }}{{ m.content }}"
    "{% if m.tool_calls %}<|calls|>{% for c in m.tool_calls %}"
    "<|call|>{{ c.id }}<|arguments|>{{ c.function.arguments | tojson }}<|called|>"
    "{% endfor %}<|done|>{% endif %}"
    "<|end|>{% endfor %}{% if add_generation_prompt %}<|turn|>assistant<|middle|>{% endif %}",
}
_MARKERS = re.compile(r"</?[\w|｜▁\"]{2,}>|\[/?[A-Z_]{4,}\]|｜DSML｜")
_UNWRITTEN = ("<|constrain|>", "<|python_tag|>")  # by templates, though their models have them
_FOLDER = tempfile.TemporaryDirectory(prefix="dialects_")


def read_template(name):
    if name in OWN_TEMPLATES:
        return OWN_TEMPLATES[name]
    return Path(
        importlib.metadata.distribution("trl").locate_file(f"trl/chat_templates/{name}.jinja")
    ).read_text()


@functools.cache
def speaker(name, markers="special", **settings):
    return Speaker(read_template(name), markers, **settings)


class Speaker:
    """Its tokens are single bytes, but for markers: those are "special", "added" or "plain" text.

    What ends a turn is a special token in any case.
    """

    def __init__(self, template, markers="special", files=None, **settings):
        self._folder = Path(tempfile.mkdtemp(dir=_FOLDER.name))
        self.config = ModelConfig(model=str(self._folder), **settings)
        found = list(dict.fromkeys(["<s>", "</s>", *_MARKERS.findall(template), *_UNWRITTEN]))
        self._write(template, found, [], files or {})
        if markers != "special":
            special = ["<s>", "</s>", *inspect_model(self.config).dialect.ending_tokens]
            added = [each for each in found if each not in special and markers == "added"]
            self._write(template, special, added, files or {})
        self.info = inspect_model(self.config)
        self.vocabulary = load_vocabulary(self.config, with_encoder=True)
        self._preparer = Preparer(self.config, self.info, StopConfig(), Limits())
        self._planner = Planner(self.vocabulary, StopConfig())
        self._rules = rules.RuleFactory(self.config, self.info.vocab_size)

    def prepare(self, prompt, **fields):
        return self._prepare(_request(prompt, **fields))

    def render(self, prompt):
        return b"".join(token.piece for token in self._preparer.tokenize(prompt)).decode()

    def say(self, prompt, text, **fields):
        """The answer of a model that writes the text. Raises `Refused` at a token that the rules ban."""
        return self.generate(prompt, self.reciting(text), **fields)

    def reciting(self, text):
        wanted = [*self.vocabulary.encode(text), self.info.eos_token_ids[0]]

        def choose(allowed, made):
            if wanted[len(made)] not in allowed:
                raise Refused(self.vocabulary.decode(wanted[: len(made) + 1], skip_special_tokens=False))
            return wanted[len(made)]

        return choose

    def generate(self, prompt, choose, **fields):
        return join(self.stream(_request(prompt, stream=True, **fields), choose))

    def stream(self, request, choose):
        """`choose` picks from the allowed ids, given those made. Streaming must change nothing."""
        job = self._prepare(request)
        streamed, whole = self._planner.plan(job), self._planner.plan(job)
        sequence, made, deltas = streamed.pending()[0], [], []
        built = self._rules.build(sequence)
        while streamed.wants(0):
            made.append(choose(self._allowed(built), made))
            deltas += streamed.feed(Output(0, made[-1:], len(made) == sequence.max_tokens))
            if built:
                built.advance(made[-1])
        assert summary(join(copy.deepcopy(deltas))) == summary(join(whole.feed(Output(0, made, True))))
        return deltas

    def _prepare(self, request):
        """Spares the process that tries each grammar. The engine's rules still compile it."""
        with mock.patch.object(writer, "_validated", lambda text, *_: text):
            return self._preparer.prepare(request)

    def _allowed(self, built):
        import torch

        logits = torch.zeros(self.info.vocab_size)
        if built:
            built.apply(logits)
        return logits.isfinite().nonzero().flatten().tolist()

    def _write(self, template, special, added, files):
        alphabet = sorted(pre_tokenizers.ByteLevel.alphabet())
        backend = Tokenizer(models.BPE({char: i for i, char in enumerate(alphabet)}, []))
        backend.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
        backend.decoder = decoders.ByteLevel()
        backend.add_special_tokens(special)
        backend.add_tokens([AddedToken(each, normalized=False) for each in added])
        backend.save(str(self._folder / "tokenizer.json"))
        tokenizer = {"tokenizer_class": "PreTrainedTokenizerFast", "bos_token": "<s>", "eos_token": "</s>"}
        contents = {
            "tokenizer_config.json": tokenizer | {"chat_template": template},
            "config.json": {"vocab_size": backend.get_vocab_size(), "max_position_embeddings": 2**16},
        }
        for name in contents.keys() | files.keys():
            (self._folder / name).write_text(json.dumps(contents.get(name, {}) | files.get(name, {})))


def _request(prompt, **fields):
    return Request(id="test", arrived_at=time.time(), prompts=[prompt], **fields)


class Refused(AssertionError):
    pass


def summary(answer):
    calls = [(call.name, call.arguments) for call in answer.tool_calls]
    return answer.reasoning, answer.text, calls, answer.finish.reason
