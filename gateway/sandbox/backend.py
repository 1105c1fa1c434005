"""Chooses the confinement mechanism that this machine supports."""

from __future__ import annotations

import functools
import os
import platform
import sys
from dataclasses import dataclass

from gateway.base.errors import SandboxError
from gateway.sandbox.config import Filters, Method, Rights, Settings
from gateway.sandbox.permissions import SandboxPermissions

MIN_LANDLOCK_ABI = 3  # with an older ABI, a tool could truncate any file
CHOICES = (
    "Or choose less, for a tool or under `defaults`: `sandbox: {confine: false}` gives a separate "
    "process with a clean environment and a real deadline, but no limits on files or network; "
    "`sandbox: none` runs the tool in the host process."
)


@dataclass(frozen=True)
class Backend:
    method: Method
    landlock_abi: int = 0
    rights: Rights | None = None
    filters: Filters | None = None

    def isolation(self, permissions: SandboxPermissions, brokered: bool) -> str:
        if self.method == "landlock":
            name = f"landlock-{self.landlock_abi}+seccomp{'' if brokered else '-static'}"
        elif self.method == "nono":
            name = "nono-seatbelt" if sys.platform == "darwin" else "nono-landlock"
        else:
            name = "unconfined-process"
        return f"{name}/{permissions.mode}"


def cannot_confine(cause: str, fix: str) -> SandboxError:
    return SandboxError(f"Tools can't be confined on this machine: {cause}. {fix} {CHOICES}")


def choose_backend(permissions: SandboxPermissions, settings: Settings) -> Backend:
    if not hasattr(os, "fork"):
        raise SandboxError(
            f"Tools can't be run in separate processes on {platform.system()}. Use WSL2, or run "
            "them in the host process with `sandbox: none`."
        )
    if not permissions.confine:
        return Backend("none")
    if settings.backend == "nono" or sys.platform == "darwin":
        if permissions.templates:
            cause = f"a grant for each session, such as `{permissions.templates[0].rest}`, needs"
            raise cannot_confine(f"{cause} Landlock", "Use Linux, or grant a fixed path.")
        return _nono()
    if sys.platform != "linux":
        cause = f"{platform.system()} has neither Landlock nor Seatbelt"
        raise cannot_confine(cause, "Use Linux or macOS.")
    return _landlock(settings)


def _nono() -> Backend:
    try:
        import nono_py
    except ImportError:
        raise cannot_confine("nono-py is missing", "Run `pip install nono-py`.") from None
    if not nono_py.is_supported():
        raise cannot_confine(nono_py.support_info().details, "Upgrade the system.")
    return Backend("nono")


def _landlock(settings: Settings) -> Backend:
    import landlockpy

    from gateway.sandbox.syscalls import compile_filters

    if platform.machine() not in ("x86_64", "aarch64") or sys.maxsize < 2**32:
        cause = f"this is a {platform.architecture()[0]} Python on {platform.machine()}"
        raise cannot_confine(cause, "Use a 64-bit Python on x86_64 or aarch64.")
    try:
        abi = min(landlockpy.abi_version(), landlockpy.flags.LATEST_ABI)
    except OSError:
        abi = 0
    if settings.landlock_abi is not None:
        abi = min(abi, settings.landlock_abi)
    if abi < MIN_LANDLOCK_ABI:
        raise cannot_confine(
            f"the kernel's Landlock is at version {abi}, and {MIN_LANDLOCK_ABI} is needed"
            if abi
            else "the kernel has no Landlock, or it is switched off or blocked by a container",
            "Use Linux 6.2 or later, with `landlock` in its `lsm=` boot option.",
        )
    try:
        return Backend("landlock", abi, _rights(abi), compile_filters(abi, settings.broker))
    except (ImportError, OSError, RuntimeError) as error:
        fix = "Install it (libseccomp2 on Debian and Ubuntu)."
        raise cannot_confine(f"libseccomp does not work ({error})", fix) from None


@functools.cache
def _rights(abi: int) -> Rights:
    from landlockpy import AccessFS, fs_for_abi, net_for_abi, scope_for_abi

    read_file = AccessFS.READ_FILE | AccessFS.EXECUTE
    return Rights(
        files=int(fs_for_abi(abi)),
        network=int(net_for_abi(abi)),
        scopes=int(scope_for_abi(abi)),
        list=int(AccessFS.READ_DIR),
        read=int(read_file | AccessFS.READ_DIR),
        write=int(fs_for_abi(abi)) & ~int(AccessFS.MAKE_CHAR | AccessFS.MAKE_BLOCK),
        on_a_file=int(read_file | AccessFS.WRITE_FILE | AccessFS.TRUNCATE),
    )
