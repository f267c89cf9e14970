"""Private: Typer commands and terminal rendering. No logic lives here."""
