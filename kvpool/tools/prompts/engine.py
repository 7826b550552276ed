"""A client of an engine's HTTP server, which tokenises prompts and computes them. Any thread may call it."""

import json
import re
from collections.abc import Mapping
from typing import Any

import httpx
import msgspec
import numpy as np

from kvpool.backend import hide_secrets
from kvpool.errors import ConfigError, KVPoolError
from kvpool.tools.prompts.files import PromptRequest, TooLongError
from kvpool.tools.prompts.search import Tokens, checked_tokens

CONNECT_SECONDS = 10.0
ANSWER_SECONDS = 120.0
COMPUTE_SECONDS = 3600.0
_QUESTIONS = ("A", "\n? B")
"""Two ways to go on from a document. What their prompts have in common, every question's will."""
_ENDPOINT = re.compile(r"(/v1(/chat/completions|/completions|/models)?|/tokenize)?/*\Z")


class EngineRequestError(KVPoolError):
    """An engine could not be reached, or has refused a request."""


class _ServedModel(msgspec.Struct):
    id: str
    parent: str | None = None
    """Set for a LoRA adapter."""
    max_model_len: int | None = None


class _ModelList(msgspec.Struct):
    data: list[_ServedModel]


class _Tokenised(msgspec.Struct):
    tokens: list[int]


class EngineClient:
    """The OpenAI-compatible server at one address."""

    def __init__(self, url: str, api_key: str | None = None) -> None:
        """Asks for the engine's models, and raises if it does not answer."""
        url = _ENDPOINT.sub("", url.strip(), count=1)
        url = url if "://" in url else f"http://{url}"
        self._name, self._api_key = f"The engine at {hide_secrets(url)}", (api_key or "").strip()
        if not (self._api_key.isascii() and self._api_key.isprintable()):
            raise ConfigError("The API key has characters that no HTTP header can carry.")
        headers = {"Authorization": f"Bearer {self._api_key}"} if self._api_key else {}
        try:
            self._http = httpx.Client(
                base_url=url, headers=headers, limits=httpx.Limits(max_connections=None)
            )
        except (httpx.InvalidURL, ValueError):
            raise ConfigError("--engine takes an address such as http://localhost:8000.") from None
        self._models = self._ask("/v1/models", None, _ModelList).data
        self.served = [model.id for model in self._models if not model.parent]
        """The names of its model."""
        if not self.served:
            raise EngineRequestError(f"{self._name} serves no model.")

    def close(self) -> None:
        self._http.close()

    def choose(self, asked: str | None, chosen: str | None) -> str:
        """Returns the model to ask for, from the name in a request and the one that the user has chosen."""
        if adapter := next((m.id for m in self._models if m.parent and m.id in (asked, chosen)), None):
            raise ConfigError(f"{adapter} is a LoRA adapter, whose prompts only an engine can name.")
        if asked and not chosen and asked not in self.served:
            raise ConfigError(
                f"{self._name} serves {', '.join(self.served)}, and not the request's {asked!r}."
            )
        return next((name for name in (chosen, asked) if name in self.served), None) or self.served[0]

    def tokenise(self, request: PromptRequest, model: str) -> Tokens:
        if request.tokens is not None:
            return request.tokens
        return checked_tokens(self._ask("/tokenize", {"model": model, **request.body}, _Tokenised).tokens)

    def tokenise_document(self, template: PromptRequest, document: str, model: str) -> Tokens:
        """Returns the tokens of a document in its template, as far as they do not depend on the question."""
        if "question" not in template.placeholders:
            return self.tokenise(template.filled(document), model)
        first, second = (self.tokenise(template.filled(document, each), model) for each in _QUESTIONS)
        length = min(len(first), len(second))
        return first[: np.flatnonzero(first[:length] != second[:length]).min(initial=length)]

    def compute(self, tokens: Tokens, model: str, salt: str | None) -> None:
        """Has the engine compute a prompt, and so save it."""
        limit = next(each.max_model_len for each in self._models if each.id == model)
        if limit and len(tokens) >= limit:
            raise TooLongError(f"It has {len(tokens):,} tokens, and the engine takes {limit - 1:,} at most.")
        body = {"model": model, "prompt": tokens.tolist(), "max_tokens": 1, "temperature": 0}
        body["kv_transfer_params"] = {"kvpool_warming": True}  # It counts in no hit rate.
        self._ask("/v1/completions", body | ({"cache_salt": salt} if salt else {}), dict, COMPUTE_SECONDS)

    def _ask(
        self, path: str, body: Mapping[str, Any] | None, kind: Any, seconds: float = ANSWER_SECONDS
    ) -> Any:
        try:
            response = self._http.request(
                "GET" if body is None else "POST",
                path,
                content=None if body is None else json.dumps(body),
                headers={"Content-Type": "application/json"},
                timeout=httpx.Timeout(seconds, connect=CONNECT_SECONDS),
            )
        except (httpx.HTTPError, httpx.InvalidURL, UnicodeError) as error:
            cause = str(error).rstrip(".") or type(error).__name__
            raise EngineRequestError(f"{self._name} did not answer: {cause}.") from None
        if not response.is_success:
            raise EngineRequestError(self._refusal(path, response, (body or {}).get("cache_salt")))
        try:
            return msgspec.json.decode(response.content, type=kind)
        except (msgspec.DecodeError, UnicodeError):
            raise EngineRequestError(f"{self._name} did not answer {path} as vLLM does.") from None

    def _refusal(self, path: str, response: httpx.Response, salt: str | None) -> str:
        if response.status_code == httpx.codes.UNAUTHORIZED:
            problem = "refused the API key" if self._api_key else "wants an API key"
            return f"{self._name} {problem}. Set VLLM_API_KEY, or pass --api-key."
        try:
            message = str(response.json()["error"]["message"])
        except (ValueError, TypeError, KeyError):
            message = response.reason_phrase
        for secret in filter(None, (salt, salt and repr(salt)[1:-1], self._api_key)):
            message = message.replace(secret, "***")
        message = " ".join(message.split())[:300].rstrip(".")
        remedy = " Give the address of vLLM itself." if response.status_code == httpx.codes.NOT_FOUND else ""
        return f"{self._name} refused {path} with status {response.status_code}: {message}.{remedy}"
