"""The same function in a new interpreter, which sees the system and Python, and no network."""

import json
import os
import subprocess
import sys

from benchmarks.subjects import job, payloads


def _caller(expression, *binds):
    """`expression` makes the tool's result from the arguments `a`."""
    folders = dict.fromkeys(("/usr", "/lib", "/lib64", "/bin", sys.base_prefix))
    command = ["bwrap", *(part for path in folders for part in ("--ro-bind-try", path, path))]
    command += ["--dev", "/dev", "--proc", "/proc", "--tmpfs", "/tmp", *binds]
    command += ["--unshare-all", "--die-with-parent", "--clearenv"]
    script = f"import json, sys; a = json.load(sys.stdin); print(json.dumps({expression}))"
    command += [os.path.realpath(sys.executable), "-I", "-S", "-c", script]

    def call(args):
        sent = json.dumps(args).encode()
        return json.loads(subprocess.check_output(command, input=sent))

    return call


def read(_folder):
    return job.refunds(_caller("{'refunded': a['amount'], 'order': a['order_id']}"), forbidden=())


def sized(folder, shape, way, size):
    if way == "argument":
        return payloads.calls(_caller("len(a['body'])"), shape, way, size)
    (folder / "value").write_text(json.dumps(payloads.payload(shape, size)))
    call = _caller("json.load(open('/value'))", "--ro-bind", folder / "value", "/value")
    return payloads.calls(call, shape, way, size)
