"""The `abreast` command."""

import inspect
import logging
import sys
from collections.abc import Callable
from pathlib import Path
from typing import Annotated, Any

import pydantic
import typer

from abreast_server import serving
from abreast_server.settings import Settings
from abreast_server.workers.pool import StartError

cli = typer.Typer(add_completion=False, no_args_is_help=True, pretty_exceptions_enable=False)


@cli.callback()
def abreast() -> None:
    """Write a torch function for one example; run many callers' examples as one batch."""


def _with_a_flag_per_setting(command: Callable[..., None]) -> Callable[..., None]:
    """Replaces the command's **flags. A flag that is not given is None, so that its variable applies."""
    parameters = list(inspect.signature(command).parameters.values())[:-1]
    for name, field in Settings.model_fields.items():
        shown = str(field.default) if field.default else False
        option = typer.Option(None, help=field.description, show_default=shown)
        parameters.append(
            inspect.Parameter(
                name, inspect.Parameter.KEYWORD_ONLY, default=option, annotation=field.annotation
            )
        )
    vars(command)["__signature__"] = inspect.Signature(parameters)
    return command


@cli.command()
@_with_a_flag_per_setting
def serve(
    file: Annotated[
        Path | None, typer.Argument(exists=True, dir_okay=False, help="A Python file that holds a Service.")
    ] = None,
    **flags: Any,
) -> None:
    """Serve a file's functions, and those that clients submit. Each flag has an ABREAST_* variable."""
    logging.basicConfig(format="%(asctime)s %(levelname)s %(message)s")
    try:
        settings = Settings(**{name: value for name, value in flags.items() if value not in (None, [])})
    except pydantic.ValidationError as error:
        problems = [": ".join([*map(str, each["loc"]), each["msg"]]) for each in error.errors()]
        sys.exit(f"abreast: bad setting: {'; '.join(problems)}")
    try:
        serving.serve(file, settings)
    except StartError as error:
        sys.exit(f"abreast: cannot start: {error}")


def main() -> None:
    cli()
