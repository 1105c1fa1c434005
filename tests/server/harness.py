"""Real servers on loopback, in a thread of the test's or in a process of their own."""

import contextlib
import http.client
import json
import socket
import subprocess
import sys
import threading
from urllib.parse import urlsplit

import httpx

from gateway.mcp.upstream import Proxying
from gateway.runtime.runtime import Runtime
from gateway.server.limits import Limits
from gateway.server.node import Node, listen
from gateway.server.service import Service
from tests.support import eventually


def client_for(url, secret=None):
    headers = {"authorization": f"Bearer {secret}"} if secret else {}
    # With no certificates to load, a client costs far less to make.
    return httpx.Client(base_url=url, headers=headers, timeout=90, trust_env=False, verify=False)


class Running:
    def __init__(self, node, url, stack):
        self.node, self.url, self._stack = node, url, stack
        self.service, self.runtime = node.service, node.service.runtime

    def token(self, role="agent", name=None, **options):
        """A new secret. Options: lifetime, principal, scopes, context, may."""
        return self.service.tokens.create(role, name or role, by="test", **options)[0]

    def revoke(self, secret):
        self.service.tokens.revoke(self.service.tokens.find(secret), by="test")

    def client(self, secret=None):
        return self._stack.enter_context(client_for(self.url, secret))

    def client_as(self, role="agent", name=None, **options):
        return self.client(self.token(role, name, **options))


@contextlib.contextmanager
def serving(policy, tools=(), *, store=None, url=None, **limits):
    """A node in a thread. `url` is its public address; other keywords are those of Limits."""
    with contextlib.ExitStack() as stack:
        runtime = Runtime(policy, tools, (), store, None, proxying=Proxying(shared=True))
        stack.callback(runtime.close)
        listener = stack.enter_context(listen("127.0.0.1", 0))
        local = f"http://127.0.0.1:{listener.getsockname()[1]}"
        node = Node(Service(runtime, url or local, Limits(**limits)))
        thread = threading.Thread(target=node.run, args=([listener],), daemon=True)
        thread.start()
        try:
            eventually(lambda: node.started or not thread.is_alive())
            assert node.started
            yield Running(node, local, stack)
        finally:
            node.should_exit = True
            thread.join(60)


@contextlib.contextmanager
def process(policy_file, *options, **popen):
    """`gateway serve`, as a Popen with `.url`."""
    command = [sys.executable, "-m", "gateway", "serve", policy_file, "--port", 0, *options]
    popen = {"stdin": subprocess.DEVNULL, "stdout": subprocess.PIPE, "text": True, **popen}
    with subprocess.Popen(list(map(str, command)), **popen) as child:
        try:
            child.url = child.stdout.readline().strip()
            assert child.url.startswith("http"), "It did not start."
            yield child
        finally:
            child.terminate()
            try:
                child.wait(30)
            finally:
                child.kill()


@contextlib.contextmanager
def raw(url, head, secret=None, body=b""):
    """A connection on which a request has begun. `head` is its first line, and any headers."""
    address = urlsplit(url)
    with socket.create_connection((address.hostname, address.port), timeout=60) as connection:
        if head:
            line, *headers = head.split("\n")
            headers += [f"host: {address.netloc}", f"authorization: Bearer {secret}"]
            if body:
                headers.append(f"content-length: {len(body)}")
            connection.sendall("\r\n".join([f"{line} HTTP/1.1", *headers, "", ""]).encode() + body)
        yield connection


def reply_on(connection):
    """The status, and the body as JSON."""
    with contextlib.closing(http.client.HTTPResponse(connection)) as response:
        response.begin()
        return response.status, json.loads(response.read() or "null")
