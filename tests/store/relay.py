"""A network between a gateway and its test server, which fails on request."""

import contextlib
import socket
import threading


class Relay:
    """A context manager. Connect to `url`."""

    def __init__(self, store, port):
        self._port, self._sockets = port, []
        self._listener = socket.create_server(("127.0.0.1", 0))
        self.url = store.replace(f":{port}/", f":{self._listener.getsockname()[1]}/")
        self.down = self.silent = False
        self._trap = None

    def __enter__(self):
        threading.Thread(target=self._accept, daemon=True).start()
        return self

    def __exit__(self, *details):
        self.cut()
        _hang_up(self._listener)

    def cut(self):
        """Drop every connection, and refuse new ones until `down` is cleared."""
        self.down = True
        while self._sockets:
            _hang_up(self._sockets.pop())

    def cut_at(self, text, *, delivered, stay_down):
        """When a batch with this text is sent: before the server gets it, or before its answer."""
        self._trap = (text.encode(), delivered, stay_down)

    def _accept(self):
        with contextlib.suppress(OSError):
            while True:
                client = self._listener.accept()[0]
                if self.down:
                    client.close()
                    continue
                server = socket.create_connection(("127.0.0.1", self._port))
                self._sockets += [client, server]
                sprung = []
                for ends in ((client, server, sprung, True), (server, client, sprung, False)):
                    ends[0].setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
                    threading.Thread(target=self._pass_on, args=ends, daemon=True).start()

    def _pass_on(self, source, sink, sprung, inwards):
        with contextlib.suppress(OSError):
            while data := source.recv(1 << 16):
                if inwards and self._trap and self._trap[0] in data:
                    (_, delivered, stay_down), self._trap = self._trap, None
                    sprung.append(stay_down)
                    if not delivered:
                        self.cut()
                        self.down = stay_down
                        break
                if sprung and inwards:
                    sink.sendall(data)  # a batch may come in several packets
                elif sprung and data.endswith(b"Z\0\0\0\5I"):  # ready, and idle
                    self.cut()
                    self.down = sprung[0]
                elif not (self.silent or sprung):
                    sink.sendall(data)
        _hang_up(sink)


def _hang_up(connection):
    with contextlib.suppress(OSError):
        connection.shutdown(socket.SHUT_RDWR)
    connection.close()
