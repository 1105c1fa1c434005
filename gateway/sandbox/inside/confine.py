"""Confines the fork server, and then restricts each of its workers further."""

from __future__ import annotations

import contextlib
import errno
import os
import resource
import stat
import struct
import sys

from gateway.base.running import SessionPaths
from gateway.sandbox import linux
from gateway.sandbox.config import Filters, SandboxConfig, ancestors, is_within

_CREATE_RULESET, _ADD_RULE, _RESTRICT_SELF = 444, 445, 446  # the same on every architecture
_PATH_BENEATH = 1
_RULE = struct.Struct("=Qi")


def set_limit(kind: int, value: int) -> None:
    ceiling = resource.getrlimit(kind)[1]
    if ceiling != resource.RLIM_INFINITY:
        value = min(value, ceiling)
    resource.setrlimit(kind, (value, value))


def set_limits(config: SandboxConfig) -> None:
    set_limit(resource.RLIMIT_CORE, 0)
    set_limit(resource.RLIMIT_FSIZE, config.permissions.file_size)
    if linux.IS_LINUX:
        # RLIMIT_AS would also count address space that runtimes reserve but never use.
        set_limit(resource.RLIMIT_DATA, config.permissions.memory)


class Landlock:
    """Applies two layers of Landlock rules.

    The constructor applies the first layer, which enforces the permissions, to the fork server.
    `narrow` applies the second layer to a worker, to keep it away from the other workers. For a
    grant such as `data/${session.tenant}`, the first layer allows `data` and the second allows only
    the session's own folder.
    """

    def __init__(self, config: SandboxConfig, scratch_root: str, fork_server_scratch: str) -> None:
        rights = config.rights
        assert rights
        self._read, self._write, self._on_files = rights.read, rights.write, rights.on_a_file
        access = config.access
        rules = [
            *((path, rights.list) for path in access.listed),
            *((path, self._read) for path in access.read),
            *((path, self._write) for path in access.write),
        ]
        self._worker_attributes = struct.pack("QQQ", rights.files, 0, rights.scopes)
        templates = config.permissions.templates
        roots = {template.root for template in templates}
        above_roots = {step for root in roots for step in ancestors(root)}
        # Away from the roots, the first layer is exact, so the second can use a few wide rules.
        exact = [rule for rule in rules if rule[0] in above_roots or is_within(rule[0], roots)]
        barred = {"/proc", *ancestors(scratch_root), *above_roots}
        wide = _outermost({path for path, _ in rules} - {path for path, _ in exact}, barred)
        self._worker_rules = [
            rule
            for path, allowed in (*exact, *((path, self._write) for path in wide))
            if (rule := self._open_rule(path, allowed))
        ]
        shared = self._write if config.permissions.shares_scratch else self._read
        if rule := self._open_rule(fork_server_scratch, shared):
            self._worker_rules.append(rule)

        # The first layer allows /proc only so that the second can allow a worker's own part.
        rules += [(scratch_root, self._write), ("/proc", self._read)]
        rules += [(one.root, self._write if one.writable else self._read) for one in templates]
        attributes = struct.pack("QQQ", rights.files, rights.network, rights.scopes)
        ruleset = linux.syscall(_CREATE_RULESET, attributes, len(attributes), 0)
        for path, allowed in rules:
            self._allow(ruleset, path, allowed)
        linux.syscall(_RESTRICT_SELF, ruleset, 0)
        os.close(ruleset)

    def narrow(self, scratch: str, paths: SessionPaths) -> None:
        """Apply a worker's layer. This runs for every call, so the rules were opened in advance."""
        attributes = self._worker_attributes
        ruleset = linux.syscall(_CREATE_RULESET, attributes, len(attributes), 0)
        for descriptor, rule in self._worker_rules:
            linux.syscall(_ADD_RULE, ruleset, _PATH_BENEATH, rule, 0)
            os.close(descriptor)
        for group, rights in ((paths.read, self._read), (paths.write, self._write)):
            for path in group:
                self._allow(ruleset, path, rights)
        # A rule is tied to an inode. /proc makes a new inode unless the old one is held open.
        for path, rights, keep in ((scratch, self._write, False), ("/proc/self", self._read, True)):
            descriptor = os.open(path, os.O_PATH)
            linux.syscall(_ADD_RULE, ruleset, _PATH_BENEATH, _RULE.pack(rights, descriptor), 0)
            if not keep:
                os.close(descriptor)
        linux.syscall(_RESTRICT_SELF, ruleset, 0)
        os.close(ruleset)

    def _allow(self, ruleset: int, path: str, rights: int) -> None:
        if opened := self._open_rule(path, rights):
            linux.syscall(_ADD_RULE, ruleset, _PATH_BENEATH, opened[1], 0)
            os.close(opened[0])

    def _open_rule(self, path: str, rights: int) -> tuple[int, bytes] | None:
        try:
            descriptor = os.open(path, os.O_PATH)
        except (FileNotFoundError, NotADirectoryError, PermissionError):
            return None
        if os.readlink(f"/proc/self/fd/{descriptor}") != path:
            raise OSError(f"{path} has become a link to another place since the policy was loaded")
        if not stat.S_ISDIR(os.fstat(descriptor).st_mode):
            rights &= self._on_files
        return descriptor, _RULE.pack(rights, descriptor)


def _outermost(paths: set[str], barred: set[str]) -> set[str]:
    """Return a small set of paths that covers `paths`, and adds none of the `barred` folders."""
    return {
        next((step for step in reversed(list(ancestors(path))) if step not in barred), path)
        for path in paths
    }


def install_seccomp(filters: Filters) -> int | None:
    """Install the filter. Returns the broker's listener, or None if the kernel gives none."""
    if filters.brokered:
        for flags in (linux.NEW_LISTENER | linux.WAIT_KILLABLE, linux.NEW_LISTENER):
            try:
                return linux.install_filter(filters.seccomp_number, filters.brokered, flags)
            except OSError as error:
                if error.errno not in (errno.EINVAL, errno.EBUSY):
                    raise
    linux.install_filter(filters.seccomp_number, filters.static)
    return None


def apply_nono(config: SandboxConfig, scratch_root: str) -> None:
    """Confine this process with nono, which uses Seatbelt on macOS."""
    from nono_py import AccessMode, CapabilitySet, apply

    capabilities = CapabilitySet()
    permissions = (
        (config.access.read, AccessMode.READ),
        ({*config.access.write, scratch_root}, AccessMode.READ_WRITE),
    )
    for paths, mode in permissions:
        for path in paths:
            if os.path.realpath(path) != path:
                raise OSError(f"{path} has become a link since the policy was loaded")
            allow = capabilities.allow_path if os.path.isdir(path) else capabilities.allow_file
            with contextlib.suppress(FileNotFoundError):
                allow(path, mode)
    if sys.platform == "darwin":
        capabilities.platform_rule("(allow file-read-metadata)")  # imports rely on stat
    capabilities.block_network()
    apply(capabilities)
