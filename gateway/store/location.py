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
# This matches misspelt options too, because the error about them shows the address.
_SECRET_OPTION = re.compile(r"[^=]*(?:pass(?!file)|pwd|secret|scram_)", re.IGNORECASE)
# A shorter password may be an ordinary word. Masking that word would spoil results and reveal it.
_SHORTEST_MASKED = 12


@dataclass(frozen=True)
class Address:
    """A PostgreSQL URL. Its `str` and `repr` leave out the password."""

    url: str = field(repr=False)
    shown: str

    def __str__(self) -> str:
        return self.shown

    @property
    def has_password(self) -> bool:
        return self.url != self.shown

    def given(self, option: str) -> list[str]:
        """Return the values that the URL gives for an option."""
        return list(map(unquote, re.findall(f"[?&]{option}=([^&]+)", self.url)))


StoreLocation = Path | Address
Location = str | os.PathLike[str] | Address | None


def state_folder() -> Path:
    return platformdirs.user_state_path("tool-gateway")


def locate(location: Location) -> StoreLocation:
    """Resolve a location. The default is GATEWAY_STORE, or a file in the user's state folder."""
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
    """Return the file that holds a PostgreSQL store's key, if one is named."""
    named = os.environ.get(KEY_FILE_VARIABLE)
    return Path(os.path.realpath(os.path.expanduser(named))) if named else None


def store_files(place: StoreLocation) -> list[Path]:
    """Return the store's files and credential files, which a tool must never reach."""
    if isinstance(place, Address):
        passwords = os.environ.get("PGPASSFILE") or os.path.expanduser("~/.pgpass")
        logins = filter(None, [passwords, os.environ.get("PGSSLKEY")])
        files = map(os.path.realpath, [*logins, *place.given("(?:passfile|sslkey)")])
        return [*filter(None, [key_file()]), *map(Path, files)]
    ends = ("", "-wal", "-shm", ".checkpoints", ".key", ".owners")
    return [place.with_name(place.name + end) for end in ends]


def store_secrets(place: StoreLocation) -> list[str]:
    """Return the store's key and passwords, which must be masked if a result holds them."""
    if not isinstance(place, Address):
        return []
    key = os.environ.get(KEY_VARIABLE, "").strip()
    in_login = re.findall(r"^\w+://[^:@/?]*:([^@/]*)@", place.url)
    passwords = {*in_login, *map(unquote, in_login), *place.given("password")}
    passwords.add(os.environ.get("PGPASSWORD", ""))
    whole = filter(None, [key, place.url if place.has_password else ""])
    return [*whole, *sorted(one for one in passwords if len(one) >= _SHORTEST_MASKED)]


def home_of(place: StoreLocation) -> Path:
    """Return the folder for the local files that belong with a store."""
    return state_folder() if isinstance(place, Address) else place.parent


def option_for(location: Location) -> str:
    """Return the `--store` option for a suggested command, or nothing for the default store."""
    return f" --store {shlex.quote(str(locate(location)))}" if location else ""


def for_settings(place: StoreLocation) -> str:
    """Return the store's name, to be written into another program's settings file."""
    if isinstance(place, Address) and place.has_password:
        raise StoreError(
            "The store's password would be written into a settings file. Take it out of the URL, "
            "and put it in ~/.pgpass or PGPASSWORD."
        )
    return str(place)
