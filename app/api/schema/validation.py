"""Strict request types with short errors, and what becomes of fields that a type does not declare."""

import difflib
from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass
from typing import Annotated, Any, ClassVar, TypeVar, get_args

from pydantic import (
    BaseModel,
    BeforeValidator,
    ConfigDict,
    Field,
    GetCoreSchemaHandler,
    ValidationError,
    model_validator,
)
from pydantic_core import CoreSchema, core_schema

from stopline.app.api.schema.problems import describe, either
from stopline.deployments.messages.errors import RequestError
from stopline.deployments.messages.notices import warn

Item = TypeVar("Item")
ModelType = TypeVar("ModelType", bound=BaseModel)
NeutralValues = Mapping[str, tuple[Any, ...]]

MAX_FIELDS = 256  # in one object, which bounds the search for near misses
MAX_TOOLS = 4096  # in one list. Their size is checked too, but only once they are all read
MAX_LISTED_NAMES = 16
NEAR_MISS_RATIO = 0.85  # `stop_word` is near `stop_words`; `top_a` is not near `top_p`

_TOKEN_LIMITS = (
    *("max_tokens", "max_output_tokens", "max_completion_tokens"),
    *("max_new_tokens", "max_gen_toks", "max_tokens_to_sample", "n_predict", "num_predict"),
)
# One meaning under several servers' names. Ignoring such a field would change the answer unnoticed.
SYNONYMS = (
    ("stop_words", "stop_sequences", "stop", "stop_words_list", "stop_strings"),
    _TOKEN_LIMITS,
    ("min_tokens", "min_length", "min_new_tokens"),
    ("stop_token_ids", "end_id", "eos_token_id"),
    ("bad_words", "bad_words_list"),
    ("include_stop_str_in_output", "include_stop_str", "include_stop", "no_stop_trim"),
    ("seed", "random_seed"),
    ("n", "num_return_sequences"),
    ("repetition_penalty", "repeat_penalty"),
    ("beam_width", "num_beams"),
    ("enable_thinking", "think"),
    ("guided_json", "json_schema"),
    ("guided_regex", "regex"),
    ("guided_grammar", "grammar", "ebnf"),
)
_GROUPS = {name: group for group in SYNONYMS for name in group}


def _whole_float_to_int(value: Any) -> Any:
    return int(value) if isinstance(value, float) and value.is_integer() else value


# Goes after a field's bounds, so that they reach its JSON schema.
Whole = BeforeValidator(_whole_float_to_int)
Int = Annotated[int, Field(ge=-(2**31), lt=2**31), Whole]
Count = Annotated[int, Field(ge=0, lt=2**63), Whole]
PositiveCount = Annotated[int, Field(ge=1, lt=2**63), Whole]
TokenId = Annotated[int, Field(ge=0, lt=2**31), Whole]
TopK = Annotated[int, Field(ge=-1, lt=2**31), Whole]
Seed = Annotated[int, Field(ge=-(2**63), lt=2**64), Whole]
Items = Annotated[list[Item], Field(fail_fast=True)]  # a million wrong items make one error
Tools = Annotated[list[Item], Field(fail_fast=True, max_length=MAX_TOOLS)]


@dataclass(frozen=True)
class ByType:
    """Annotates a union of objects that differ by `type`. A member with any `str` takes the rest."""

    default: str | None = None

    def __get_pydantic_core_schema__(self, union: Any, handler: GetCoreSchemaHandler) -> CoreSchema:
        members = get_args(union)
        tags = {
            name: f"<{member.__name__}>"  # so that in an error's path it cannot be taken for a field
            for member in members
            for name in get_args(member.model_fields["type"].annotation) or [None]
        }

        def choose(value: Any) -> str | None:
            if isinstance(value, BaseModel):
                return f"<{type(value).__name__}>"
            name = (value.get("type") or self.default) if isinstance(value, dict) else None
            if isinstance(name, str):
                return tags.get(name, tags.get(None))
            return tags.get(None, f"<{members[0].__name__}>")  # which will say what is wrong

        return core_schema.tagged_union_schema(
            {f"<{member.__name__}>": handler.generate_schema(member) for member in members},
            choose,
            custom_error_type="wrong_type",
            custom_error_message=f"Input should be {either([repr(name) for name in tags])}",
        )


class Strict(BaseModel):
    """An object in a request. It takes no "5" for 5 and no true for 1, but null means unset."""

    model_config = ConfigDict(
        strict=True, allow_inf_nan=False, protected_namespaces=(), use_attribute_docstrings=True
    )

    @model_validator(mode="before")
    @classmethod
    def _drop_nulls(cls, data: Any) -> Any:
        if not isinstance(data, dict):
            return data
        if len(data) > MAX_FIELDS:
            raise ValueError(f"has more than {MAX_FIELDS} fields")
        return {name: value for name, value in data.items() if value is not None}


class Body(Strict):
    """A request, or a group of its options, in which no field is dropped silently."""

    model_config = ConfigDict(extra="allow")

    bookkeeping: ClassVar[frozenset[str]] = frozenset({"user", "metadata", "pad_id"})
    """Fields that cannot change the answer. They pass with any value."""
    unsupported: ClassVar[NeutralValues] = {}
    """Fields that we cannot honour, each with its neutral values. Empty values are neutral too."""
    ignored: ClassVar[NeutralValues] = {}
    """Likewise, but the answer is still of use without them, so they only get a warning."""

    @model_validator(mode="before")
    @classmethod
    def _merge_synonyms(cls, data: Any) -> Any:
        """Some clients send another server's name beside ours. Of two token limits, the lower holds."""
        if not isinstance(data, dict) or len(data) > MAX_FIELDS:
            return data
        known, merged = cls.model_fields, dict(data)
        for name in data.keys() & _GROUPS.keys() - known.keys():
            ours = [each for each in _GROUPS[name] if each in known and data.get(each) is not None]
            values = [data[each] for each in (name, *ours)]
            if ours and name in _TOKEN_LIMITS and all(type(each) is int and each >= 0 for each in values):
                if values[0] > min(values[1:]):
                    warn(f"{name} is {values[0]}, but the lower {ours[0]} ends the answer first")
                merged |= {each: min(merged[each], data[name]) for each in ours}
                del merged[name]
            elif values[0] in values[1:]:
                del merged[name]
        return merged

    @model_validator(mode="after")
    def _check_undeclared(self) -> "Body":
        known = type(self).model_fields
        for name, value in (self.model_extra or {}).items():
            if name in self.unsupported:
                _refuse_unless_neutral(name, value, self.unsupported[name], known)
            elif name in self.ignored:
                if not _is_empty(value) and value not in self.ignored[name]:
                    warn(f"{name} is not supported, and is ignored")
            elif name not in self.bookkeeping:
                refuse_near_miss(name, value, known, self.unsupported)
        return self

    @property
    def unknown_fields(self) -> list[str]:
        known = (self.bookkeeping, self.unsupported, self.ignored)
        names = [name for name in self.model_extra or {} if not any(name in group for group in known)]
        sent = self.model_fields_set
        for outer, value in vars(self).items():
            if outer in sent and isinstance(value, Body):
                names += [f"{outer}.{name}" for name in value.unknown_fields]
        return names


def warn_unknown(names: Sequence[str]) -> None:
    if names:
        warn(f"unknown fields ignored: {list_names(names)}")


def neutral_at(value: Any, names: str) -> NeutralValues:
    """For a table of `NeutralValues`: the fields in `names`, which ask for nothing at `value`."""
    return dict.fromkeys(names.split(), (value,))


def list_names(names: Sequence[str]) -> str:
    """Short, however many and long they are."""
    more = f" and {len(names) - MAX_LISTED_NAMES} more" if len(names) > MAX_LISTED_NAMES else ""
    return ", ".join(name[:40] for name in names[:MAX_LISTED_NAMES]) + more


def _synonyms(known: Collection[str]) -> dict[str, str]:
    """From each name of a meaning to the one that `known` has for it."""
    meanings: dict[str, str] = {}
    for group in SYNONYMS:
        if ours := next((field for field in group if field in known), None):
            meanings |= dict.fromkeys(group, ours)
    return meanings


def _refuse_unless_neutral(name: str, value: Any, neutral: tuple[Any, ...], known: Collection[str]) -> None:
    if not _is_empty(value) and value not in neutral:
        ours = _synonyms(known).get(name)
        advice = f"did you mean {ours!r}?" if ours else "leave it out"
        raise RequestError(f"{name} is not supported; {advice}", name)


def refuse_near_miss(
    name: str, value: Any, known: Collection[str], unsupported: Collection[str] = ()
) -> None:
    """Raises `RequestError` if the unknown field `name` looks meant for one of `known` or `unsupported`."""
    meanings = {_squash(field): field for field in known}
    if not _is_empty(value):
        others = {field: field for field in unsupported} | _synonyms(known)
        meanings = {_squash(other): meant for other, meant in others.items()} | meanings
    typed = _squash(name[:64])
    guesses = difflib.get_close_matches(typed, meanings, n=1, cutoff=NEAR_MISS_RATIO)
    letters = sorted(typed)
    guesses += [field for field in meanings if sorted(field) == letters]  # swapped, as in `sotp`
    if guesses:
        raise RequestError(f"unknown field {name[:64]!r}; did you mean {meanings[guesses[0]]!r}?", name[:64])


def parse(kind: type[ModelType], data: Mapping[str, Any]) -> ModelType:
    """Raises `RequestError` with one line that names the first wrong field."""
    try:
        return kind.model_validate(data)
    except ValidationError as error:
        problems = error.errors(include_url=False, include_context=False)
    raise describe(problems, data)


def _squash(name: str) -> str:
    return name.lower().replace("_", "").replace("-", "")


def _is_empty(value: Any) -> bool:
    return all(map(_is_empty, value)) if isinstance(value, list) else value in (None, "", {})
