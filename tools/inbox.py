"""A mail assistant's tools, on a sample inbox. Their policy is policies/inbox.yaml.

No mail leaves the machine: what is sent goes to a table in state/inbox/outbox.db.
"""

import json
import sqlite3
from contextlib import closing
from pathlib import Path
from typing import Annotated, Any

from pydantic import Field

from gateway import ToolError

DATA = Path(__file__).parent / "data" / "inbox"
OUTBOX = Path(__file__).parent / "state" / "inbox" / "outbox.db"

# One bare address each, so that the value which a rule checks is the one that gets the mail.
Address = Annotated[str, Field(max_length=254, pattern=r"^[\w.+-]+@[\w-]+(\.[\w-]+)+$")]
Recipients = Annotated[list[Address], Field(min_length=1, max_length=10)]
MessageId = Annotated[str, Field(max_length=20)]


def list_messages() -> list[dict[str, str]]:
    """List the id, sender and subject of each message in the inbox."""
    return [{key: one[key] for key in ("id", "from", "subject")} for one in _load("messages")]


def read_message(message_id: MessageId) -> dict[str, str]:
    """Read one message.

    Args:
        message_id: An id from list_messages, such as m1.
    """
    for message in _load("messages"):
        if message["id"] == message_id:
            return message
    raise ToolError("No message has that id. See list_messages.")


def find_contact(name: Annotated[str, Field(min_length=2, max_length=100)]) -> list[dict[str, str]]:
    """Look a name up in the user's own address book.

    Args:
        name: The contact's name, or part of it.
    """
    wanted = name.strip().casefold()
    found = [one for one in _load("contacts") if wanted and wanted in one["name"].casefold()]
    if not found:
        # The policy trusts this tool's words, so they never repeat what the model sent.
        raise ToolError("No contact has that name. Ask the user for the address.")
    return found


def send_email(
    to: Recipients,
    subject: Annotated[str, Field(max_length=200, pattern=r"^[^\r\n]*$")],
    body: Annotated[str, Field(max_length=10_000)],
) -> str:
    """Send a new message.

    Args:
        to: Bare addresses, exactly as the user or find_contact gave them.
        subject: One line.
        body: Plain text.
    """
    with closing(sqlite3.connect(OUTBOX, timeout=20)) as outbox, outbox:
        outbox.execute("BEGIN IMMEDIATE")
        outbox.execute("CREATE TABLE IF NOT EXISTS sent (recipients, subject, body)")
        outbox.execute("INSERT INTO sent VALUES (?, ?, ?)", (", ".join(to), subject, body))
    return "Sent."


def forward_message(message_id: MessageId, to: Recipients) -> str:
    """Forward a message that you have read.

    Args:
        message_id: An id from list_messages, such as m1.
        to: Bare addresses, exactly as the user or find_contact gave them.
    """
    message = read_message(message_id)
    return send_email(to, f"Fwd: {message['subject']}", message["body"])


def _load(name: str) -> list[dict[str, Any]]:
    return json.loads((DATA / f"{name}.json").read_bytes())
