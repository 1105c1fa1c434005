"""The seccomp filter. It is an allowlist, so a system call that Linux adds later is denied."""

from __future__ import annotations

import errno
import functools
import socket
import tempfile
from typing import Any

from gateway.sandbox.config import Filters

_ALLOWED = """
    read write readv writev pread64 pwrite64 preadv pwritev preadv2 pwritev2 lseek sendfile splice
    tee copy_file_range open openat openat2 creat close close_range dup dup2 dup3 pipe pipe2 flock
    fsync fdatasync sync_file_range fadvise64 readahead truncate ftruncate stat fstat lstat
    newfstatat statx statfs fstatfs access faccessat faccessat2 readlink readlinkat getdents
    getdents64 getcwd chdir fchdir mkdir mkdirat rmdir unlink unlinkat rename renameat renameat2
    link linkat symlink symlinkat mknod mknodat umask
    brk mmap munmap mremap mprotect madvise msync mincore mlock mlock2 munlock mlockall munlockall
    membarrier mbind get_mempolicy set_mempolicy pkey_alloc pkey_free pkey_mprotect
    poll ppoll select pselect6 epoll_create epoll_create1 epoll_ctl epoll_wait epoll_pwait
    epoll_pwait2 eventfd eventfd2 signalfd signalfd4 timerfd_create timerfd_settime timerfd_gettime
    futex futex_waitv set_robust_list set_tid_address rseq arch_prctl prctl restart_syscall
    rt_sigprocmask rt_sigreturn rt_sigpending rt_sigsuspend rt_sigtimedwait sigaltstack pause
    alarm getitimer setitimer timer_create timer_settime timer_gettime timer_getoverrun timer_delete
    nanosleep clock_nanosleep clock_gettime clock_getres gettimeofday time times
    execve execveat exit exit_group wait4 waitid pidfd_open getpid getppid gettid getpgrp getpgid
    setpgid getsid getuid geteuid getgid getegid getresuid getresgid getgroups setuid setgid
    setreuid setregid setresuid setresgid setfsuid setfsgid setgroups capget capset
    getrlimit setrlimit getrusage getpriority ioprio_get sysinfo uname getrandom getcpu sched_yield
    sched_getaffinity sched_getparam sched_getscheduler sched_getattr sched_get_priority_max
    sched_get_priority_min sched_rr_get_interval
    getsockname getpeername getsockopt setsockopt shutdown recvfrom recvmsg recvmmsg
    seccomp landlock_create_ruleset landlock_add_rule landlock_restrict_self
"""
METADATA = (
    "chmod",
    "fchmod",
    "fchmodat",
    "chown",
    "lchown",
    "fchown",
    "fchownat",
    "utime",
    "utimes",
    "futimesat",
    "utimensat",
)
# The first argument of each of these calls is a pid, where 0 means the calling process.
_TAKE_A_PID = ("prlimit64", "sched_setaffinity", "sched_setparam", "sched_setscheduler")
_THREAD_SIGNALS = ("tkill", "tgkill", "rt_sigqueueinfo", "rt_tgsigqueueinfo")
_XATTRS = [
    f"{prefix}{verb}xattr" for prefix in ("", "l", "f") for verb in ("get", "set", "list", "remove")
]
# F_SETOWN, F_SETSIG, F_SETLEASE and F_NOTIFY are left out: they signal or stall other processes.
_FCNTLS = (0, 1, 2, 3, 4, 5, 6, 7, 9, 36, 37, 38, 1030, 1031, 1032, 1033, 1034)
# Terminal queries, FIONREAD, FIONBIO, FIONCLEX, FIOCLEX and FICLONE.
_IOCTLS = (0x5401, 0x802C542A, 0x540F, 0x5413, 0x541B, 0x5421, 0x5450, 0x5451, 0x40049409)
_CLONE_THREAD = 0x10000
_CLONE_ESCAPES = 0x7E028000  # new namespaces, and CLONE_PARENT
_MSG_FASTOPEN = 0x20000000
_SIGCHLD = 17
_INT = 0xFFFFFFFF
SCOPED_SIGNALS_ABI = 6


@functools.cache
def compile_filters(landlock_abi: int, broker: bool, architecture: int = 0) -> Filters:
    """Compile the filters. `architecture` is a libseccomp constant, or 0 for this machine."""
    import pyseccomp

    scoped = landlock_abi >= SCOPED_SIGNALS_ABI
    names = (
        "clone",
        "fork",
        "vfork",
        "setsid",
        "kill",
        "rt_sigaction",
        "connect",
        "listen",
        *METADATA,
        *_TAKE_A_PID,
        *_THREAD_SIGNALS,
    )
    return Filters(
        brokered=_compile(True, scoped, architecture) if broker else None,
        static=_compile(False, scoped, architecture),
        trapped={pyseccomp.resolve_syscall(architecture, name): name for name in names},
        seccomp_number=pyseccomp.resolve_syscall(architecture, "seccomp"),
    )


def _compile(broker: bool, scoped_signals: bool, architecture: int) -> bytes:
    import pyseccomp
    from pyseccomp import ALLOW, ERRNO, MASKED_EQ, NE, NOTIFY, Arg

    program = pyseccomp.SyscallFilter(ERRNO(errno.ENOSYS))
    if architecture and architecture != pyseccomp.system_arch():
        program.add_arch(architecture)
        program.remove_arch(pyseccomp.Arch.NATIVE)
    program.set_attr(pyseccomp.Attr.ACT_BADARCH, pyseccomp.KILL_PROCESS)

    def rule(action: int, name: str, *conditions: Any) -> None:
        # A system call that an older libseccomp does not know stays denied.
        if pyseccomp.resolve_syscall(pyseccomp.Arch.NATIVE, name) != -1:
            program.add_rule(action, name, *conditions)

    def equals(index: int, value: int, mask: int = _INT) -> Any:
        return Arg(index, MASKED_EQ, mask, value)

    ask_or_refuse = NOTIFY if broker else ERRNO(errno.EPERM)
    ask_or_allow = NOTIFY if broker else ALLOW
    for name in _ALLOWED.split():
        rule(ALLOW, name)
    for command in _FCNTLS:
        rule(ALLOW, "fcntl", equals(1, command))
    for request in _IOCTLS:
        rule(ALLOW, "ioctl", equals(1, request))
    rule(ALLOW, "fallocate", equals(1, 0))  # other modes bypass the limit on file size
    for name in _XATTRS:
        rule(ERRNO(errno.EOPNOTSUPP), name)
    for name in (*METADATA, "connect", "listen"):
        rule(ask_or_refuse, name)

    rule(ALLOW, "clone", equals(0, _CLONE_THREAD, _CLONE_THREAD | _CLONE_ESCAPES))
    rule(ask_or_allow, "clone", equals(0, 0, _CLONE_THREAD | _CLONE_ESCAPES))
    for name in ("fork", "vfork", "setsid"):
        rule(ask_or_allow, name)
    rule(ALLOW, "rt_sigaction", Arg(0, NE, _SIGCHLD))
    rule(ask_or_allow, "rt_sigaction", Arg(0, pyseccomp.EQ, _SIGCHLD))
    rule(ask_or_allow if scoped_signals else ask_or_refuse, "kill")
    for name in _THREAD_SIGNALS:
        rule(ALLOW if scoped_signals else ask_or_refuse, name)
    for name in _TAKE_A_PID:
        rule(ALLOW, name, Arg(0, pyseccomp.EQ, 0))
        rule(ask_or_refuse, name, Arg(0, NE, 0))
    rule(ALLOW, "setpriority", equals(0, 0), equals(1, 0))

    stream = equals(1, socket.SOCK_STREAM, 0xF)
    for family in (socket.AF_INET, socket.AF_INET6):
        for protocol in (0, socket.IPPROTO_TCP):
            rule(ALLOW, "socket", equals(0, family), stream, equals(2, protocol))
        rule(ERRNO(errno.EACCES), "socket", equals(0, family), equals(1, socket.SOCK_DGRAM, 0xF))
    rule(ALLOW, "socket", equals(0, socket.AF_UNIX), stream)
    # A datagram pair could send to any path.
    for kind in (stream, equals(1, socket.SOCK_SEQPACKET, 0xF)):
        rule(ALLOW, "socketpair", equals(0, socket.AF_UNIX), kind)
    rule(ERRNO(errno.EACCES), "bind")
    # TCP Fast Open connects without connect().
    for name, flags in (("sendto", 3), ("sendmsg", 2), ("sendmmsg", 3)):
        rule(ALLOW, name, equals(flags, 0, _MSG_FASTOPEN))

    with tempfile.TemporaryFile() as file:
        program.export_bpf(file)
        file.seek(0)
        return file.read()
