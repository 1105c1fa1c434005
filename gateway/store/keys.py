"""The store's key, which is kept outside the database. It encrypts, digests and signs."""

from __future__ import annotations

import hashlib
import os
import tempfile
from pathlib import Path
from typing import Any

from cryptography.exceptions import InvalidSignature, InvalidTag
from cryptography.hazmat.primitives.asymmetric.ed25519 import Ed25519PrivateKey, Ed25519PublicKey
from cryptography.hazmat.primitives.ciphers.aead import AESGCM

from gateway.base.durable import sync_folder
from gateway.base.errors import StoreError
from gateway.base.jsonvalue import dump, load
from gateway.store.location import KEY_FILE_VARIABLE, KEY_VARIABLE, StoreLocation, key_file

_FORMAT = b"\x01"


class Keys:
    def __init__(self, secret: bytes) -> None:
        def derived(purpose: bytes) -> bytes:
            return hashlib.blake2b(purpose, key=secret, digest_size=32).digest()

        self._cipher = AESGCM(derived(b"seal"))
        self._digest = hashlib.blake2b(key=derived(b"digest"), digest_size=16)
        self._signer = Ed25519PrivateKey.from_private_bytes(derived(b"sign"))
        self.public_key = self._signer.public_key().public_bytes_raw().hex()
        self.fingerprint = derived(b"fingerprint").hex()[:16]

    def digest(self, data: bytes) -> str:
        """Return a keyed hash, which shows whether two values are equal but allows no guessing."""
        digest = self._digest.copy()
        digest.update(data)
        return digest.hexdigest()

    def sign(self, data: bytes) -> str:
        return self._signer.sign(data).hex()

    def seal(self, value: Any, place: str) -> bytes:
        """Encrypt and authenticate a value. `place` names its row, so it can't be moved."""
        nonce = os.urandom(12)
        return _FORMAT + nonce + self._cipher.encrypt(nonce, dump(value), place.encode())

    def unseal(self, sealed: bytes, place: str) -> Any:
        try:
            return load(self._cipher.decrypt(sealed[1:13], sealed[13:], place.encode()))
        except (InvalidTag, ValueError):
            raise StoreError(
                f"A sealed value in the store ({place}) was altered. Restore it from a backup."
            ) from None


def is_signature(public_key: str, signature: str, data: bytes) -> bool:
    try:
        key = Ed25519PublicKey.from_public_bytes(bytes.fromhex(public_key))
        key.verify(bytes.fromhex(signature), data)
    except (InvalidSignature, ValueError):
        return False
    return True


def load_keys(place: StoreLocation, *, create: bool) -> Keys:
    source = key_source(place)
    try:
        if isinstance(source, str):
            text = os.environ[source]
        else:
            if create and isinstance(place, Path) and not source.exists():
                _create(source)
            text = source.read_text("utf-8-sig")
        secret = bytes.fromhex(text)
    except KeyError:
        raise StoreError(
            f"The store {place} needs its key, which all its gateways share. Put it in "
            f"{KEY_VARIABLE}, or name its file in {KEY_FILE_VARIABLE}. For a new store, make one "
            "with `openssl rand -hex 32`, and keep it safe. Reading the log needs no key."
        ) from None
    except OSError as error:
        raise StoreError(
            f"The store's key {source} can't be read: {error.strerror}. Put it back, or name a new "
            "store; reading the log needs no key."
        ) from None
    except ValueError:
        secret = b""
    if len(secret) != 32:
        raise StoreError(
            f"The store's key {source} is damaged: it must be 64 hex digits, as UTF-8 text. "
            "Restore it from a backup."
        )
    return Keys(secret)


def key_source(place: StoreLocation) -> Path | str:
    """Return the file or the environment variable that holds the key.

    A PostgreSQL store's key is never generated, because a container would lose the file.
    """
    if isinstance(place, Path):
        return place.with_name(f"{place.name}.key")
    return key_file() or KEY_VARIABLE


def _create(path: Path) -> None:
    with tempfile.NamedTemporaryFile("w", dir=path.parent) as draft:
        draft.write(os.urandom(32).hex() + "\n")
        draft.flush()
        os.fsync(draft.fileno())
        try:
            os.link(draft.name, path)  # atomic, and the first process in a race wins
        except FileExistsError:
            return
    sync_folder(path.parent)
