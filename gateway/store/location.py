"""Where a store is: a file, or the address of a PostgreSQL database."""

from __future__ import annotations

import os
import re
import shlex
from dataclasses import dataclass, field
from pathlib import Path
from urllib.parse import unquote

import platformdirs

from gateway.base.errors import StoreError

KEY_VARIABLE, KEY_FILE_VARIABLE = "GATEWAY_KEY", "GATEWAY_KEY_FILE"

_URL = re.compile(r"(postgres(?:ql)?://)(?:([^:@/?]*)(?::[^@/]*)?@)?([^@?]*)(?:\?([^@]*))?")
# Misspelt ones too, since the message about them shows the address.
_SECRET_OPTION = re.compile(r"[^=]*(?:pass(?!file)|pwd|secret|scram_)", re.IGNORECASE)
# A shorter one may be an ordinary word, and masking that would spoil results and give it away.
_SHORTEST_MASKED = 12


@dataclass(frozen=True)
class Address:
    """As text it has no password, so it can be shown."""

    url: str = field(repr=False)
    shown: str

    def __str__(self) -> str:
        return self.shown

    @property
    def has_password(self) -> bool:
        return self.url != self.shown

    def given(self, option: str) -> list[str]:
        """Its values in the URL."""
        return list(map(unquote, re.findall(f"[?&]{option}=([^&]+)", self.url)))


StoreLocation = Path | Address
Location = str | os.PathLike[str] | Address | None


def state_folder() -> Path:
    return platformdirs.user_state_path("tool-gateway")


def locate(location: Location) -> StoreLocation:
    """As given, else GATEWAY_STORE, else a file in the user's state folder."""
    if isinstance(location, Address):
        return location
    text = os.fspath(location or os.environ.get("GATEWAY_STORE", ""))
    if text.strip().startswith(("postgresql://", "postgres://")):
        return _address(text.strip())
    # A URL that has been through `Path` has lost a slash.
    if re.search(r"://|^postgres[\w+]*:/|^:memory:$|(?:^| )(?:dbname|host)=", text):
        raise StoreError(
            "The store must be the path of a SQLite file, or a URL that starts with "
            "postgresql://, given as text."
        )
    if not text:
        return state_folder() / "gateway.db"
    return Path(os.path.realpath(os.path.expanduser(text)))


def _address(url: str) -> Address:
    parts = _URL.fullmatch(url)
    if parts is None:
        raise StoreError(
            "The store's URL must look like postgresql://USER:PASSWORD@HOST/DATABASE. In a name or "
            "a password, write @ as %40, / as %2F and % as %25."
        )
    scheme, user, rest, query = parts.groups()
    options = [one for one in (query or "").split("&") if not _SECRET_OPTION.match(one)]
    shown = f"{scheme}{'' if user is None else f'{user}@'}{rest}"
    return Address(url, f"{shown}?{'&'.join(options)}" if query and options else shown)


def key_file() -> Path | None:
    """Where the key of a PostgreSQL store is, if it is in a file."""
    named = os.environ.get(KEY_FILE_VARIABLE)
    return Path(os.path.realpath(os.path.expanduser(named))) if named else None


def store_files(place: StoreLocation) -> list[Path]:
    """All that a tool must never reach."""
    if isinstance(place, Address):
        passwords = os.environ.get("PGPASSFILE") or os.path.expanduser("~/.pgpass")
        logins = filter(None, [passwords, os.environ.get("PGSSLKEY")])
        files = map(os.path.realpath, [*logins, *place.given("(?:passfile|sslkey)")])
        return [*filter(None, [key_file()]), *map(Path, files)]
    ends = ("", "-wal", "-shm", ".checkpoints", ".key", ".owners")
    return [place.with_name(place.name + end) for end in ends]


def store_secrets(place: StoreLocation) -> list[str]:
    """What opens the store, and might turn up in a result by way of the environment."""
    if not isinstance(place, Address):
        return []
    key = os.environ.get(KEY_VARIABLE, "").strip()
    in_login = re.findall(r"^\w+://[^:@/?]*:([^@/]*)@", place.url)
    passwords = {*in_login, *map(unquote, in_login), *place.given("password")}
    passwords.add(os.environ.get("PGPASSWORD", ""))
    whole = filter(None, [key, place.url if place.has_password else ""])
    return [*whole, *sorted(one for one in passwords if len(one) >= _SHORTEST_MASKED)]


def home_of(place: StoreLocation) -> Path:
    """The folder for what this machine keeps beside a store."""
    return state_folder() if isinstance(place, Address) else place.parent


def option_for(location: Location) -> str:
    """For a command that is suggested to the user. Nothing, unless a store was named."""
    return f" --store {shlex.quote(str(locate(location)))}" if location else ""


def for_settings(place: StoreLocation) -> str:
    """The store's name, to be written into another program's settings file."""
    if isinstance(place, Address) and place.has_password:
        raise StoreError(
            "The store's password would be written into a settings file. Take it out of the URL, "
            "and put it in ~/.pgpass or PGPASSWORD."
        )
    return str(place)
