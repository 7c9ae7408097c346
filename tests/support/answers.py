"""Runs the postprocessor's text logic on tokens written as strings, with no model, tokenizer or engine."""

import time

from stopline.deployments.messages import (
    Admission,
    Calls,
    Delta,
    Job,
    Logprob,
    Output,
    PreparedPrompt,
    Sampling,
    Stops,
)
from stopline.deployments.messages.config import StopConfig
from stopline.deployments.messages.dialect import Markers
from stopline.deployments.model.dialect.learning.conventions import HERMES, LLAMA3, add_call_variants
from stopline.deployments.model.tokenizer.vocabulary import Vocabulary
from stopline.deployments.postprocess.answers.planner import Planner

BOS, EOS, NOTE, PROMPT = 0, 1, 2, 3
SPECIAL = ("<s>", "</s>", "<|note|>")


class Script:
    """A vocabulary made of the given tokens (text or bytes), and their ids."""

    def __init__(self, tokens, special=(), config=None):
        self.pieces = [each.encode() for each in (*SPECIAL, "Once")]
        self.token_ids = [self.id_of(token) for token in tokens]
        special_ids = frozenset(self.id_of(token) for token in (*SPECIAL, *special))
        self.vocabulary = Vocabulary(self.pieces, special_ids, strips_first_space=True)
        self.planner = Planner(self.vocabulary, config or StopConfig())

    def id_of(self, token):
        piece = token.encode() if isinstance(token, str) else token
        if piece not in self.pieces:
            self.pieces.append(piece)
        return self.pieces.index(piece)

    def job(self, *, prompt=None, sampling=None, stops=None, **fields):
        """`prompt`, `sampling` and `stops` are the fields of those parts."""
        defaults = {"token_ids": [BOS, PROMPT], "max_tokens": len(self.token_ids)}
        fields = {
            "arrived_at": time.time(),
            "prompts": [PreparedPrompt(**defaults | (prompt or {}))],
            "eos_token_ids": (EOS,),
            "stream": True,
        } | fields
        sampling, stops = Sampling(**sampling or {}), Stops(**stops or {})
        return Job(id="test", model_identity="test", sampling=sampling, stops=stops, **fields)

    def plan(self, job):
        return self.planner.plan(job)

    def deltas(self, job, step_sizes=(1,), resumes_after=()):
        """Plays the engine, which knows only the ending ids and the limit. Step sizes are cycled."""
        generation, deltas, num_steps = self.plan(job), [], 0
        while pending := generation.pending():
            request = pending[0]
            made = len(request.output_ids)
            assert request.output_ids == self.token_ids[:made]
            ends = [at + 1 for at, each in enumerate(self.token_ids) if each in request.ending_ids]
            end = min([request.max_tokens, len(self.token_ids), *ends])
            admission = Admission()
            while generation.wants(0):
                step = self.token_ids[made : min(end, made + step_sizes[num_steps % len(step_sizes)])]
                logprobs = [Logprob(-float(made + at), []) for at in range(len(step))]
                made, num_steps = made + len(step), num_steps + 1
                deltas += generation.feed(Output(0, step, made == end, logprobs, admission))
                admission = None
                if num_steps in resumes_after:
                    break
        return deltas

    def answer(self, job, **playing):
        return join(self.deltas(job, **playing))


def calls_in(tool_format, **fields):
    """For a prompt that offers the tool `f`."""
    syntax = {"hermes": HERMES, "llama3": LLAMA3}[tool_format]
    syntaxes = add_call_variants(syntax, Markers(), ["<|python_tag|>"])
    return Calls(syntaxes=syntaxes, types={"f": {}}, **fields)


def join(deltas):
    assert [bool(delta.finish) for delta in deltas] == [False] * (len(deltas) - 1) + [True]
    whole = Delta(deltas[0].index)
    for delta in deltas:
        whole.extend(delta)
    return whole


def answer(tokens, special=(), config=None, **fields):
    script = Script(tokens, special, config)
    return script.answer(script.job(**fields))


def outcome(tokens, **fields):
    whole = answer(tokens, **fields)
    return whole.text, whole.finish.reason, whole.finish.stop_reason, whole.finish.completion_tokens


def chunks(tokens, **fields):
    """The text that a stream sends for each token."""
    script = Script(tokens)
    generation = script.plan(script.job(**fields))
    return [
        "".join(delta.text for delta in generation.feed(Output(0, [token_id])))
        for token_id in script.token_ids
        if generation.wants(0)
    ]
