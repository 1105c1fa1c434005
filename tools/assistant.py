"""A daily assistant's tools. Their policy is policies/assistant.yaml."""

import sqlite3
from contextlib import closing
from datetime import UTC, date, datetime
from pathlib import Path
from typing import Annotated, Any
from zoneinfo import ZoneInfo

from pydantic import Field

from gateway import ToolError

# A file, since each call runs in a new process and keeps nothing in memory.
TODOS = Path(__file__).parent / "state" / "assistant" / "todos.db"


def get_datetime(timezone: Annotated[str, Field(max_length=64)] | None = None) -> dict[str, str]:
    """Get the date and time now.

    Args:
        timezone: A name such as Asia/Taipei. Leave it out for the user's own zone.
    """
    try:
        zone = ZoneInfo(timezone) if timezone else None
    except (KeyError, ValueError, OSError):
        raise ToolError(f"{timezone} is not a time zone. Use a name like Asia/Taipei.") from None
    now = datetime.now(UTC).astimezone(zone)
    return {
        "now": now.isoformat(timespec="seconds"),
        "weekday": f"{now:%A}",
        "timezone": timezone or f"{now:%Z}",
    }


def add_todo(
    text: Annotated[str, Field(min_length=1, max_length=500)], due: date | None = None
) -> dict[str, Any]:
    """Add an item to the to-do list.

    Args:
        text: What is to be done, in the user's own words.
        due: The day that it is due, if the user named one.
    """
    if text.isspace():
        raise ToolError("The text is blank. Say what is to be done.")
    item = {"text": text, "due": due.isoformat() if due else None}
    with closing(sqlite3.connect(TODOS, timeout=20)) as todos, todos:
        todos.execute("BEGIN IMMEDIATE")
        todos.execute("CREATE TABLE IF NOT EXISTS todos (id INTEGER PRIMARY KEY, text, due)")
        added = todos.execute("INSERT INTO todos (text, due) VALUES (:text, :due)", item)
        return {"id": added.lastrowid, **item}


def list_todos() -> list[dict[str, Any]]:
    """List the to-do items, oldest first."""
    if not (TODOS.exists() and TODOS.stat().st_size):
        return []
    with closing(sqlite3.connect(f"{TODOS.as_uri()}?mode=ro", uri=True)) as todos:
        todos.row_factory = sqlite3.Row
        return [dict(row) for row in todos.execute("SELECT id, text, due FROM todos ORDER BY id")]
