"""Turns a job into the objects that will find its answers' ends."""

from collections.abc import Callable
from functools import cache, lru_cache, partial

from stopline.deployments.messages import Job, Token
from stopline.deployments.messages.config import StopConfig
from stopline.deployments.model.tokenizer.vocabulary import Vocabulary
from stopline.deployments.postprocess.answers.beams import BeamSearch
from stopline.deployments.postprocess.answers.choice import Choice
from stopline.deployments.postprocess.answers.choices import Choices, Timeout
from stopline.deployments.postprocess.answers.output_processor import OutputProcessor
from stopline.deployments.postprocess.text.chain import Cause, Chain, Watcher
from stopline.deployments.postprocess.text.detokenizer import PieceTable
from stopline.deployments.stop import Criterion
from stopline.deployments.stop.regex import PatternSet, StopPatterns
from stopline.deployments.stop.regex_program import limit_width
from stopline.deployments.stop.registry import Registry
from stopline.deployments.stop.strings import StopStrings, StringSet
from stopline.deployments.stop.token_sequences import StopSequences, spell_sequences

# Clients send the same stops again and again, and an automaton gets faster as it is used.
_NUM_KEPT_AUTOMATA = 16

_WatcherSpec = tuple[Callable[[], Criterion], Cause, str]


class Planner:
    """`plan` may run on any thread. All the processors that it returns must be fed on one."""

    def __init__(self, vocabulary: Vocabulary, config: StopConfig) -> None:
        self._token = cache(lambda token_id: Token(token_id, vocabulary.piece(token_id)))
        self._registry = Registry(config)
        self._piece_tables = {  # by whether special tokens are hidden
            True: PieceTable(vocabulary, vocabulary.special_ids),
            False: PieceTable(vocabulary, frozenset()),
        }
        # By tenant, so that timing tells none of another's stops.
        self._kept_strings = lru_cache(_NUM_KEPT_AUTOMATA)(lambda tenant, strings: StringSet(strings))
        self._kept_patterns = lru_cache(_NUM_KEPT_AUTOMATA)(lambda tenant, *source: PatternSet(*source))

    def plan(self, job: Job) -> OutputProcessor:
        specs = self._watcher_specs(job)
        choices: list[Choice] = []
        timeouts = []
        table = self._piece_tables[job.skip_special_tokens]
        for prompt in job.prompts:
            for _ in range(job.n):
                watchers = [Watcher(make(), cause, name) for make, cause, name in specs]
                timeouts += [
                    Timeout(job.arrived_at + each.criterion.timeout_s, each.name)
                    for each in watchers
                    if each.criterion.timeout_s is not None
                ]
                chain = Chain(job, prompt, table, watchers)
                choices.append(Choice(len(choices), job, prompt, chain, self._token))
        timeout = min(timeouts, default=None)
        if job.beams and job.beams.width > 1:
            return BeamSearch(job, job.beams, choices, timeout)
        return Choices(job, choices, timeout)

    def _watcher_specs(self, job: Job) -> list[_WatcherSpec]:
        stops, num_answers = job.stops, len(job.prompts) * (job.beams.width if job.beams else job.n)
        specs: list[_WatcherSpec] = []
        if any(stops.strings):
            strings = self._string_set(job.tenant, stops.strings)
            specs.append((partial(StopStrings, strings), "string", "stop"))
        if patterns := tuple(filter(None, stops.patterns)):
            automaton = self._kept_patterns(job.tenant, patterns, limit_width(num_answers))
            specs.append((partial(StopPatterns, automaton), "pattern", "stop_regex"))
        if any(stops.token_sequences):
            spelled = self._string_set(job.tenant, spell_sequences(stops.token_sequences))
            specs.append((partial(StopSequences, spelled), "token_sequence", "stop_words_list"))
        for choice in stops.criteria:
            name, make = self._registry.resolve(choice)
            specs.append((make, "criterion", name))
        return specs

    def _string_set(self, tenant: str, strings: tuple[str, ...]) -> StringSet:
        if self._kept_strings(tenant, strings).is_large:
            self._kept_strings.cache_clear()
        return self._kept_strings(tenant, strings)
