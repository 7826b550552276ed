"""Turns a user's files into tokens, a tenant and a model, with an engine's help where they need it."""

from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING, NamedTuple

from kvpool.errors import ConfigError
from kvpool.tools.prompts.files import PromptRequest, name_of, parse_prompt, read_text
from kvpool.tools.prompts.search import Tokens

if TYPE_CHECKING:
    from kvpool.tools.prompts.engine import EngineClient


class EmptyPromptError(ConfigError):
    """A file has no text."""


class ModelChoice(NamedTuple):
    """What a user and an engine have said of the model that they mean, as `find_model` takes it."""

    name: str | None
    served: tuple[str, ...] = ()


class TokenisedPrompt(NamedTuple):
    """A prompt, and whose it is."""

    tokens: Tokens
    tenant: str | None
    model: str | None
    """The name under which an engine serves it, or without an engine the name in the request."""


@dataclass(frozen=True)
class PromptSource:
    """What a command knows of its prompts beside their files."""

    engine: "EngineClient | None" = None
    template: PromptRequest | None = None
    tenant: str | None = None
    model: str | None = None

    def read(self, path: Path) -> TokenisedPrompt:
        if not (text := read_text(path)).strip():
            raise EmptyPromptError(f"{name_of(path)} is empty.")
        request = self.template or parse_prompt(text, path)
        tenant = request.tenant(self.tenant)
        if self.engine:
            model = self.engine.choose(request.model, self.model)
            if self.template:
                return TokenisedPrompt(self.engine.tokenise_document(request, text, model), tenant, model)
            return TokenisedPrompt(self.engine.tokenise(request, model), tenant, model)
        if request.tokens is None:
            kind = "chat messages" if "messages" in request.body else "text"
            raise ConfigError(
                f"{name_of(path)} gives {kind}, and not a JSON list of token ids. Pass --engine URL, so "
                "that an engine can tokenise it."
            )
        return TokenisedPrompt(request.tokens, tenant, request.model)

    def fields_of(self, prompt: TokenisedPrompt) -> tuple[list[int], str | None, str | None, tuple[str, ...]]:
        """Returns the tokens, the tenant and the choice of model, as an operation on a prompt takes them."""
        choice = ModelChoice(self.model or prompt.model)
        if self.engine:  # It may have several names, of which the pool's record has one.
            served = self.engine.served
            choice = ModelChoice(None if self.model in served else self.model, (prompt.model or "", *served))
        return prompt.tokens.tolist(), prompt.tenant, *choice
