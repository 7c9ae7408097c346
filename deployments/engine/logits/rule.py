"""What each rule is: a small object that follows one answer and edits the logits of its next token."""

from typing import Protocol

from stopline.deployments.engine.logits.edits import Edits


class Rule(Protocol):
    def apply(self, edits: Edits) -> None:
        """Adds its edits of the next token's logits. Calling it again does the same."""

    def advance(self, token_id: int) -> None:
        """Takes the token that was chosen."""


class Constraint(Rule, Protocol):
    """A rule on the answer proper, which waits while the model reasons."""

    def restart(self) -> None:
        """Forgets the tokens so far: they turned out to open the reasoning."""
