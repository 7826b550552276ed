"""Reads prompts from a user's files: token ids, text, chat messages, or a whole request body."""

import io
import json
import re
import sys
from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any, Self

from kvpool.config import format_size
from kvpool.errors import ConfigError
from kvpool.tools.prompts.search import Tokens, checked_tokens

MAX_FILE_BYTES = 2**26
STANDARD_INPUT = Path("-")

_TOKEN_FIELDS = ("prompt_token_ids", "token_ids", "tokens")
_CHAT_FIELDS = (
    *("add_generation_prompt", "continue_final_message", "add_special_tokens", "chat_template"),
    *("chat_template_kwargs", "reasoning_effort", "documents", "response_format", "tools"),
)
"""Those of a request that change its tokens."""
_MEDIA = "has media or embeddings, whose KV only an engine can name. Give the text that comes before them"
_REFUSED_FIELDS = {
    **dict.fromkeys(("prompt_embeds", "multi_modal_data", "features"), _MEDIA),
    "truncate_prompt_tokens": "has truncate_prompt_tokens. Give the prompt as the engine would cut it",
    "system": "has a `system` field, as in Anthropic's API. Give it as a message with the role `system`",
}
_MEANT_AS_JSON = re.compile(
    r"""\s*(\[[\d\s,.+-]*\]?\s*\Z|[\[{\s]*\{\s*["'](role|content|model|messages|prompt)["'])"""
)
_BARE_NUMBERS = re.compile(r"[\d\s,]+")
_PLACEHOLDER = re.compile(r"\{(document|question|system)\}")


class NotTextError(ConfigError):
    """A file is not text in UTF-8."""


class TooLongError(ConfigError):
    """A prompt is longer than the engine or kvpool takes."""


@dataclass(frozen=True)
class PromptRequest:
    """A prompt as a client would send it: token ids, or the body for an engine to tokenise."""

    tokens: Tokens | None = None
    body: Mapping[str, Any] = field(default_factory=dict)
    salt: str | None = None
    model: str | None = None
    values: Mapping[str, str] = field(default_factory=dict)
    """For a template: the texts of its other placeholders."""

    def tenant(self, given: str | None) -> str | None:
        """Returns the request's salt or the one given beside it, and raises if they differ."""
        if given and self.salt and given != self.salt:
            raise ConfigError("The request's cache_salt differs from --tenant. Leave one of them out.")
        return given or self.salt

    @property
    def placeholders(self) -> set[str]:
        return set(_PLACEHOLDER.findall(json.dumps(self.body.get("messages", self.body.get("prompt")))))

    def filled(self, document: str, question: str = "") -> Self:
        """Returns a template with its placeholders replaced. Any in the document stay as they are."""
        values = {**self.values, "document": document, "question": question}

        def fill(value: Any) -> Any:
            if isinstance(value, dict):
                return {name: fill(item) for name, item in value.items()}
            if isinstance(value, list):
                return list(map(fill, value))
            if isinstance(value, str):
                return _PLACEHOLDER.sub(lambda found: values.get(found[1], found[0]), value)
            return value

        name = "messages" if "messages" in self.body else "prompt"
        return replace(self, body={**self.body, name: fill(self.body[name])})


def name_of(path: Path) -> str:
    return "standard input" if path == STANDARD_INPUT else str(path)


def read_text(path: Path) -> str:
    """Returns a file's text without a BOM, with plain line ends, and without those at its end."""
    try:
        if path == STANDARD_INPUT:
            data = sys.stdin.buffer.read(MAX_FILE_BYTES + 1) if sys.stdin else b""
        else:
            with path.open("rb") as file:
                data = file.read(MAX_FILE_BYTES + 1)
    except OSError as error:
        raise ConfigError(f"Cannot read {name_of(path)}: {error.strerror}.") from None
    if len(data) > MAX_FILE_BYTES:
        raise TooLongError(f"{name_of(path)} is larger than the limit of {format_size(MAX_FILE_BYTES)}.")
    try:
        text = io.TextIOWrapper(io.BytesIO(data), "utf-8-sig").read()
    except UnicodeError:
        text = "\0"
    if "\0" in text:
        raise NotTextError(f"{name_of(path)} is not text in UTF-8. If it is text, save it in that encoding.")
    return text.rstrip("\n")


def parse_prompt(text: str, path: Path) -> PromptRequest:
    """Returns the prompt that a file's text stands for. JSON of any other shape is text too."""
    try:
        content = json.loads(text, strict=False)
    except (ValueError, RecursionError) as error:
        if _MEANT_AS_JSON.match(text) and path.suffix.lower() != ".jsonl":
            raise ConfigError(f"{name_of(path)} is not valid JSON: {error}.") from None
        if _BARE_NUMBERS.fullmatch(text) and path.suffix.lower() not in (".csv", ".tsv"):
            raise ConfigError(
                f"{name_of(path)} must give its token ids as a list: [1, 2, 3]. If it is text, give it as "
                '{"prompt": "..."}.'
            ) from None
        content = text
    if _is_chat(content):
        content = {"messages": content}
    elif isinstance(content, list) and (not content or _starts_with_number(content)):
        content = {"prompt": content}
    elif not (isinstance(content, dict) and _prompt_field(content)):
        content = {"prompt": content if isinstance(content, str) else text}
    try:
        return _from_body(content)
    except ConfigError as error:
        raise ConfigError(f"{name_of(path)}: {error}") from None


def read_template(template: Path | None, system: Path | None, chat: bool) -> PromptRequest | None:
    """Returns the request in which documents are asked, or None if each is a prompt as it stands."""
    if template and (system or chat):
        raise ConfigError("--template says how documents are asked, so it takes neither --system nor --chat.")
    if template:
        request = parse_prompt(read_text(template), template)
        if "document" not in request.placeholders:
            raise ConfigError(f"The template {name_of(template)} must have {{document}} in its text.")
        return request
    if not (system or chat):
        return None
    user = {"role": "user", "content": "{document}{question}"}
    if system is None:
        return PromptRequest(body={"messages": [user]})
    messages = [{"role": "system", "content": "{system}"}, user]
    return PromptRequest(body={"messages": messages}, values={"system": read_text(system)})


def _prompt_field(body: Mapping[str, Any]) -> str | None:
    """Returns the field that has a request's prompt. Other JSON may use these names for other things."""
    if _is_chat(body.get("messages")):
        return "messages"
    if isinstance(body.get("prompt"), str | list) and body["prompt"]:
        return "prompt"
    lists = (name for name in _TOKEN_FIELDS if isinstance(body.get(name), list) and body[name])
    return next((name for name in lists if _starts_with_number(body[name])), None)


def _is_chat(items: Any) -> bool:
    """A list of users has roles too, but no content."""
    return isinstance(items, list) and any(
        isinstance(each, dict) and each.keys() >= {"role", "content"} for each in items
    )


def _starts_with_number(items: list[Any]) -> bool:
    first = items[0][0] if isinstance(items[0], list) and items[0] else items[0]
    return isinstance(first, int | float) or (isinstance(first, str) and first.isdecimal())


def _from_body(body: Mapping[str, Any]) -> PromptRequest:
    for name, reason in _REFUSED_FIELDS.items():
        if body.get(name):
            raise ConfigError(f"The request {reason}.")
    salt, model = body.get("cache_salt"), body.get("model")
    if not (isinstance(salt, str | None) and isinstance(model, str | None)):
        raise ConfigError("The request's cache_salt and model must be text.")
    name = _prompt_field(body) or "prompt"
    if name == "messages":
        _check_messages(body[name])
        fields = {each: body[each] for each in (name, *_CHAT_FIELDS) if body.get(each) is not None}
        return PromptRequest(None, fields, salt, model)
    prompt = body[name]
    if isinstance(prompt, list) and prompt and isinstance(prompt[0], list | str):
        if len(prompt) > 1:
            raise ConfigError("It must have one prompt, with token ids as numbers, and not several.")
        [prompt] = prompt
    if isinstance(prompt, list):
        return PromptRequest(checked_tokens(prompt), {}, salt, model)
    fields = {"add_special_tokens": body.get("add_special_tokens") is not False}
    return PromptRequest(None, {"prompt": prompt, **fields}, salt, model)


def _check_messages(messages: list[Any]) -> None:
    if not all(isinstance(each, dict) and "role" in each for each in messages):
        raise ConfigError("Its messages must be a list, in which each has a `role`.")
    parts = [part for each in messages if isinstance(each.get("content"), list) for part in each["content"]]
    words = (word for part in parts if isinstance(part, dict) for word in (str(part.get("type")), *part))
    if any(re.search("image|video|audio|embeds|file", word) for word in words):
        raise ConfigError(f"The request {_MEDIA}.")
