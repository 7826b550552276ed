"""The options that say what a prompt is and whose, which the commands on prompts share."""

import inspect
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, fields
from functools import wraps
from pathlib import Path
from typing import Annotated, Any

import typer

from kvpool.admin.operations import PoolAccess
from kvpool.cli.options import AsJson, ConfigFile, Server, reach_pool
from kvpool.errors import ConfigError
from kvpool.tools.prompts.files import read_template
from kvpool.tools.prompts.source import PromptSource


def _option(help: str, metavar: str, **more: Any) -> Any:
    return typer.Option(help=help, metavar=metavar, show_default=False, **more)


@dataclass(frozen=True)
class PromptOptions:
    """Each field is an option of the commands that are decorated `with_prompt_options`."""

    engine: Annotated[str | None, _option("The address of a vLLM server, which tokenises text.", "URL")] = (
        None
    )
    tenant: Annotated[str | None, _option("The cache_salt of the prompt's requests.", "SALT")] = None
    model: Annotated[
        str | None, _option("A model's name, a tag or a namespace id, where the pool has several.", "NAME")
    ] = None
    chat: Annotated[
        bool, typer.Option("--chat", help="Take the text as the start of a user's chat message.")
    ] = False
    system: Annotated[Path | None, _option("Like --chat, after the system prompt in this file.", "FILE")] = (
        None
    )
    template: Annotated[
        Path | None, _option("Put the text in place of {document} in this text, chat or request.", "FILE")
    ] = None
    api_key: Annotated[str | None, _option("The engine's API key.", "KEY", envvar="VLLM_API_KEY")] = None
    file: ConfigFile = None
    as_json: AsJson = False
    server: Server = None

    @contextmanager
    def opened(self) -> Iterator[tuple[PoolAccess, PromptSource]]:
        if self.tenant == "":  # As from a variable that is not set.
            raise ConfigError("--tenant is empty. Leave it out for requests without a cache_salt.")
        template = read_template(self.template, self.system, self.chat)
        with ExitStack() as stack:
            pool = stack.enter_context(reach_pool(self.file, self.server, may_start=True))
            engine = None
            if self.engine is not None:
                from kvpool.tools.prompts.engine import EngineClient  # No other command needs its library.

                engine = EngineClient(self.engine, self.api_key)
                stack.callback(engine.close)
            yield pool, PromptSource(engine, template, self.tenant, self.model)


def with_prompt_options(command: Callable[..., None]) -> Callable[..., None]:
    """Shows Typer the fields of `PromptOptions` in place of a command's first parameter."""

    @wraps(command)
    def with_options(**given: Any) -> None:
        command(PromptOptions(**{each.name: given.pop(each.name) for each in fields(PromptOptions)}), **given)

    _, *parameters = inspect.signature(command).parameters.values()
    parameters += inspect.signature(PromptOptions).parameters.values()
    with_options.__signature__ = inspect.Signature(parameters)  # type: ignore[attr-defined]
    with_options.__annotations__ = {parameter.name: parameter.annotation for parameter in parameters}
    return with_options
