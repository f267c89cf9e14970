"""`autotune dashboard`."""

from typing import Annotated

import typer

from autotune.cli.options import Storage


def command(
    study: Annotated[
        str | None, typer.Argument(metavar="[STUDY]", help="Default: the latest in studies/.")
    ] = None,
    storage: Storage = None,
    port: Annotated[str, typer.Option(metavar="N", help="0 picks a free one.")] = "8080",
) -> None:
    """Browse a study in the Optuna dashboard, on 127.0.0.1.

    Example: autotune dashboard my-study
    """
    from autotune.api.dashboard import open_dashboard

    server, address = open_dashboard(study, storage, port)
    with server:
        typer.echo(f"The dashboard is at {address} (Ctrl-C ends it).")
        server.serve_forever()
