"""The `abreast` command."""

import inspect
import sys
from collections.abc import Callable
from pathlib import Path
from typing import Annotated, Any, Literal

import pydantic
import typer

from abreast.client import RETRY_SECONDS
from abreast.connection import Connection
from abreast.errors import AbreastError
from abreast_server.settings import Settings

# Each command imports its own machinery: torch, FastAPI and the rest take seconds between them.

cli = typer.Typer(add_completion=False, no_args_is_help=True, pretty_exceptions_enable=False)
_APP_FILE = typer.Argument(exists=True, dir_okay=False, help="A Python file that holds a Service.")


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
    file: Annotated[Path | None, _APP_FILE] = None,
    reload: Annotated[
        bool, typer.Option("--reload", help="Restart when a Python file in the app's folder changes.")
    ] = False,
    **flags: Any,
) -> None:
    """Serve a file's functions, and those that clients submit. Each flag has an ABREAST_* variable."""
    try:
        settings = Settings(**{name: value for name, value in flags.items() if value not in (None, [])})
    except pydantic.ValidationError as error:
        problems = [": ".join([*map(str, each["loc"]), each["msg"]]) for each in error.errors()]
        sys.exit(f"abreast: bad setting: {'; '.join(problems)}")
    if not reload:
        return _serve(file, settings)
    if file is None:
        sys.exit("abreast: --reload needs a file to serve")
    import watchfiles

    watchfiles.run_process(
        file.resolve().parent,
        target=_serve,
        args=(file, settings),
        watch_filter=watchfiles.PythonFilter(),
        callback=lambda _: print("\nA file has changed: restarting.", flush=True),
    )
    return None


def _serve(file: Path | None, settings: Settings) -> None:
    from abreast_server import serving
    from abreast_server.announcing import log_to_stderr
    from abreast_server.fronts.supervisor import FrontDied
    from abreast_server.workers.pool import StartError

    log_to_stderr()
    try:
        serving.serve(file, settings)
    except StartError as error:
        sys.exit(f"abreast: cannot start: {error}")
    except FrontDied as error:
        sys.exit(f"abreast: stopped: {error}")


@cli.command()
def run(
    name: Annotated[str, typer.Argument(help="A served function.")],
    source: Annotated[
        Path,
        typer.Argument(
            metavar="INPUT", exists=True, help="A .jsonl, .npy or .safetensors file, or a folder."
        ),
    ],
    output: Annotated[Path, typer.Option("--output", "-o", help="Gets one JSON line for each example.")],
    url: Annotated[str, typer.Option(envvar="ABREAST_URL", help="The server.")] = "http://127.0.0.1:8000",
    api_key: Annotated[str | None, typer.Option(envvar="ABREAST_API_KEY", help="The server's key.")] = None,
    overwrite: Annotated[bool, typer.Option("--overwrite", help="Replace the output.")] = False,
    progress: Annotated[bool | None, typer.Option(help="Draw a bar; by default, on a terminal.")] = None,
) -> None:
    """Send a file's examples through a served function. If interrupted, the same command resumes."""
    from abreast_server.commands import running
    from abreast_server.commands.readers import RunError

    try:
        failures = running.run(
            Connection(url, api_key, RETRY_SECONDS), name, source, output, overwrite, progress
        )
    except (RunError, AbreastError, OSError, ValueError) as error:
        running.say(str(error))
        sys.exit(2)
    sys.exit(1 if failures else 0)


@cli.command()
def explain(
    file: Annotated[Path, _APP_FILE],
    device: Annotated[
        Literal["auto", "cpu", "cuda"],
        typer.Option(envvar="ABREAST_DEVICE", help=Settings.model_fields["device"].description),
    ] = "auto",
) -> None:
    """Show how each of a file's functions runs, and which of its lines slow it."""
    from abreast_server.commands.explaining import explanations

    print("\n\n".join(explanations(file, device)) or f"{file} serves no functions")


def main() -> None:
    cli()
