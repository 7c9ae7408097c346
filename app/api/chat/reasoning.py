"""Whether and how long a model reasons, under the names that each provider's clients send."""

from typing import Any, Literal

from pydantic import Field

from stopline.app.api.schema.validation import Body, Count
from stopline.deployments.messages.dialect import Effort


class Thinking(Body):
    """Anthropic's form, which DeepSeek's chat API has too."""

    type: Literal["enabled", "disabled", "adaptive", "between_tools"]
    budget_tokens: Count | None = None
    display: str = "summarized"
    """`omitted` leaves the reasoning out of the reply."""

    bookkeeping = frozenset({"block_binding"})


class ReasoningOptions(Body):
    """The Responses API's form, with OpenRouter's additions."""

    effort: Effort | None = None
    enabled: bool | None = None
    max_tokens: Count | None = None
    exclude: bool = False

    bookkeeping = frozenset({"summary", "generate_summary"})


class ReasoningFields(Body):
    reasoning_effort: Effort | None = None
    """Given to the chat template, as `reasoning_effort` and `enable_thinking`."""
    reasoning: ReasoningOptions | None = None
    thinking: Thinking | None = None
    enable_thinking: bool | None = None
    thinking_token_budget: Count | None = None
    """vLLM's name for `max_reasoning_tokens`."""
    include_reasoning: bool = True
    """False leaves the reasoning out of the reply."""
    chat_template_kwargs: dict[str, Any] = Field(default_factory=dict)
    """Further variables for the chat template."""

    @property
    def shows_reasoning(self) -> bool:
        is_omitted = self.thinking and self.thinking.display == "omitted"
        return self.include_reasoning and not (is_omitted or (self.reasoning and self.reasoning.exclude))

    def reasoning_budget(self, own: int | None) -> int | None:
        """The lowest of `own` and those sent under other names."""
        budgets = [own, self.thinking_token_budget]
        budgets += [self.thinking.budget_tokens] if self.thinking else []
        budgets += [self.reasoning.max_tokens] if self.reasoning else []
        return min((each for each in budgets if each is not None), default=None)

    def template_kwargs(self, messages: list[dict[str, Any]], effort: str | None = None) -> dict[str, Any]:
        effort = effort or (self.reasoning and self.reasoning.effort) or self.reasoning_effort
        variables = {"reasoning_effort": effort, "enable_thinking": effort != "none"} if effort else {}
        if (is_enabled := self._is_enabled(messages)) is not None:
            variables["enable_thinking"] = is_enabled
        return variables | self.chat_template_kwargs

    def _is_enabled(self, messages: list[dict[str, Any]]) -> bool | None:
        if self.thinking and self.thinking.type == "between_tools":
            return bool(messages) and messages[-1]["role"] == "tool"
        if self.thinking:
            return self.thinking.type != "disabled"
        if self.reasoning and self.reasoning.enabled is not None:
            return self.reasoning.enabled
        return self.enable_thinking
