"""Who is answering."""

from __future__ import annotations

import os
import pwd


def os_user() -> str:
    """From the user id, since anyone can set `$USER`."""
    try:
        return pwd.getpwuid(os.getuid()).pw_name
    except KeyError:
        return f"uid {os.getuid()}"
