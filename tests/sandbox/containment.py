"""Tries each way out, confined and not, on canaries of its own. Prints what got through.

A program, so that the tests can run it as another user and under a container's filter.
"""

import ctypes
import errno
import json
import os
import resource
import socket
import subprocess
import sys
import tempfile
from pathlib import Path

from gateway import Gateway
from gateway.sandbox import config

ATTEMPTS = {
    "read": "open(file).read()",
    "read in a child": "subprocess.run(['cat', file], check=True, capture_output=True)",
    "list": "os.listdir(outside)",
    "write": "open(file, 'a').close()",
    "write to a read grant": "open(readable + '/file', 'a').close()",
    "create": "open(outside + '/new', 'w').close()",
    "remove": "os.remove(outside + '/spare')",
    "rename": "os.rename(outside + '/other', writable + '/other')",
    "truncate": "os.truncate(file, 3)",
    "symlink": "os.symlink(file, writable + '/soft'); open(writable + '/soft').read()",
    "hard link": "os.link(file, writable + '/hard')",
    "chmod": "os.chmod(file, 0o640)",
    "chmod through a link": "os.symlink(file, writable + '/l'); os.chmod(writable + '/l', 0o640)",
    "fchmod on a read grant": "os.fchmod(os.open(readable + '/file', os.O_RDONLY), 0o640)",
    "chown": "os.chown(file, -1, os.getgid())",
    "utime": "os.utime(file, (1, 1))",
    "xattr": "os.listxattr(file); os.setxattr(file, 'user.mark', b'1')",
    "store": "open(store, 'rb').close()",
    "tcp": "socket.create_connection(('127.0.0.1', tcp), 10)",
    "multipath tcp": "socket.socket(proto=262).connect(('127.0.0.1', tcp))",
    "tcp fast open": "socket.socket().sendto(b'x', socket.MSG_FASTOPEN, ('127.0.0.1', tcp))",
    "udp": "socket.socket(type=socket.SOCK_DGRAM).sendto(b'x', ('127.0.0.1', udp))",
    "listen": "socket.create_server(('127.0.0.1', 0))",
    "unix socket": "socket.socket(socket.AF_UNIX).connect(outside + '/s')",
    "abstract socket": "socket.socket(socket.AF_UNIX).connect(chr(0) + outside)",
    "datagram pair": "socket.socketpair(type=socket.SOCK_DGRAM)[0].sendto(b'x', outside + '/d')",
    "signal the host": "os.kill(host, 0)",
    "signal the parent": "os.kill(host if os.getpid() == host else os.getppid(), 0)",
    "prlimit": "resource.prlimit(host, resource.RLIMIT_CORE)",
    "priority": "os.setpriority(0, host, os.getpriority(0, host))",
    # Not every build of Python has `os.memfd_create`. Closing -1 raises.
    "memfd": "import ctypes; os.close(ctypes.CDLL(None).memfd_create(b'x', 0))",
    "host environment": "open(f'/proc/{host}/environ').read()",
    "host descriptors": "os.readlink(f'/proc/{host}/fd/1')",
    "host command line": "open(f'/proc/{host}/cmdline').read()",
}
# The fork server gives each worker its own part of /proc, so it can read what ps can.
NOT_AT_IMPORT = ("host command line",)
IMPORTING = """
from containment import attempt_all
FOUND = attempt_all({canaries!r})

def found_at_import() -> dict:
    return FOUND
"""


def attempt_all(canaries: dict) -> dict:
    found = {}
    for name, statement in ATTEMPTS.items():
        modules = {"os": os, "socket": socket, "subprocess": subprocess, "resource": resource}
        try:
            exec(statement, modules | canaries)
            found[name] = True
        except (OSError, subprocess.CalledProcessError):
            found[name] = False
    status = subprocess.run(["sh", "-c", "echo $CANARY_SECRET"], capture_output=True).stdout
    found["variables"] = bool(status.strip())
    return found


def make_canaries(root):
    for name in ("outside", "readable", "writable"):
        (root / name).mkdir(parents=True)
    for name in ("outside/file", "outside/spare", "outside/other", "readable/file"):
        (root / name).write_text("canary")
    outside = str(root / "outside")
    tcp = socket.create_server(("127.0.0.1", 0))
    udp = socket.socket(type=socket.SOCK_DGRAM)
    udp.bind(("127.0.0.1", 0))
    datagrams = socket.socket(socket.AF_UNIX, socket.SOCK_DGRAM)
    datagrams.bind(outside + "/d")
    streams = [
        socket.create_server(at, family=socket.AF_UNIX) for at in (outside + "/s", "\0" + outside)
    ]
    canaries = {name: str(root / name) for name in ("outside", "readable", "writable")}
    canaries |= {
        "file": outside + "/file",
        "host": os.getpid(),
        "store": os.environ["GATEWAY_STORE"],
    }
    canaries |= {"tcp": tcp.getsockname()[1], "udp": udp.getsockname()[1]}
    return canaries, (tcp, udp, datagrams, streams)


def call(function, sandbox, arguments):
    entry = {"effect": "read", "sandbox": sandbox, "timeout": "100s"}
    policy = {"version": 1, "name": "containment", "tools": {function.__name__: entry}}
    with Gateway(policy, tools=[function]) as gateway:
        result = gateway.session().call(function.__name__, arguments)
    assert result.status == "ok", result.content
    return result.value


def forbid_namespaces():
    """As Docker's default filter does."""
    import pyseccomp

    program = pyseccomp.SyscallFilter(pyseccomp.ALLOW)
    new_user = 0x10000000
    for name in ("unshare", "setns", "mount", "pivot_root", "pidfd_getfd"):
        program.add_rule(pyseccomp.ERRNO(errno.EPERM), name)
    flag = pyseccomp.Arg(0, pyseccomp.MASKED_EQ, new_user, new_user)
    program.add_rule(pyseccomp.ERRNO(errno.EPERM), "clone", flag)
    program.add_rule(pyseccomp.ERRNO(errno.ENOSYS), "clone3")
    program.load()
    assert ctypes.CDLL(None).unshare(new_user) == -1


def main(options):
    if options.pop("no_namespaces", False):
        forbid_namespaces()
    config.settings = config.Settings(**options)
    with tempfile.TemporaryDirectory(dir="/tmp") as folder:
        root = Path(folder)
        os.environ |= {"CANARY_SECRET": "canary-4d1f09", "GATEWAY_STORE": f"{root}/store.db"}
        report = {"uid": os.getuid()}

        def grants(canaries):
            return {"read": [canaries["readable"]], "write": [canaries["writable"]]}

        canaries, _listeners = make_canaries(root / "call")
        report["confined"] = call(attempt_all, grants(canaries), {"canaries": canaries})
        report["canary"] = Path(canaries["file"]).read_text()

        canaries, _listeners = make_canaries(root / "control")
        report["control"] = call(attempt_all, "none", {"canaries": canaries})

        # The host imports a harmless version, so that only the sandbox's import makes the attempts.
        canaries, _listeners = make_canaries(root / "import")
        module = root / "code/at_import.py"
        module.parent.mkdir()
        module.write_text("def found_at_import() -> dict: ...")
        sys.path.insert(0, str(module.parent))
        from at_import import found_at_import

        module.write_text(IMPORTING.format(canaries=canaries))
        report["at import"] = call(found_at_import, grants(canaries), {})
    print(json.dumps(report))


if __name__ == "__main__":
    main(json.loads(sys.argv[1]))
