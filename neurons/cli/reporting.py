"""`gauntlet explain` and `gauntlet report`: their options. Each imports its work only when it runs."""

import typer

app = typer.Typer()
