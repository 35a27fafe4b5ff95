"""Servers on loopback that can be told to misbehave."""

import hashlib
import re
import socket
import struct
import threading
import time
from email.utils import formatdate
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from urllib.parse import quote, unquote


class Handler(BaseHTTPRequestHandler):
    protocol_version = "HTTP/1.1"
    disable_nagle_algorithm = True
    fault = None

    def do_GET(self):
        server, path = self.server, unquote(self.path.partition("?")[0])
        server.requests.append((self.command, path))
        self.fault = server.fault(self.command, path)
        if self.fault == "stall":
            time.sleep(0.5)
        if self.fault in ("reset", "stall"):
            self.connection.setsockopt(socket.SOL_SOCKET, socket.SO_LINGER, struct.pack("ii", 1, 0))
            self.close_connection = True
        elif isinstance(self.fault, int):
            self.answer(self.fault, headers=server.error_headers)
        else:
            server.respond(self, path)

    do_HEAD = do_GET

    def answer(self, status, body=b"", headers=None):
        self.send_response_only(status)
        date = {} if self.server.clock is None else {"Date": formatdate(self.server.clock(), usegmt=True)}
        for name, value in {"Content-Length": len(body), **date, **(headers or {})}.items():
            self.send_header(name, value)
        self.end_headers()
        if self.command == "GET":
            self.close_connection |= self.fault == "cut"
            self.wfile.write(body[: len(body) // 2] if self.fault == "cut" else body)

    def answer_with_file(self, content, headers):
        span = self.server.ranges and re.fullmatch(r"bytes=(\d*)-(\d*)", self.headers.get("Range", ""))
        if not span:
            return self.answer(200, content, headers)
        size = len(content)
        start, stop = (int(span[1]), int(span[2] or size) + 1) if span[1] else (size - int(span[2]), size)
        start, stop = max(start, 0), min(stop, size)
        if start >= size:
            return self.answer(416)
        self.answer(206, content[start:stop], {"Content-Range": f"bytes {start}-{stop - 1}/{size}"} | headers)

    def log_message(self, *args):
        pass


class Server(ThreadingHTTPServer):
    """`fault(method, path)` may give a status, "reset", "stall" or "cut" in place of the right answer."""

    request_queue_size = 128

    def __init__(self):
        super().__init__(("127.0.0.1", 0), Handler)
        self.url = f"http://127.0.0.1:{self.server_port}"
        self.requests, self.fault, self.error_headers = [], lambda method, path: None, {}
        self.ranges, self.clock = True, time.time

    def __enter__(self):
        threading.Thread(target=self.serve_forever, args=(0.01,), daemon=True).start()
        return self

    def __exit__(self, *_):
        self.shutdown()
        self.server_close()

    def handle_error(self, *_):
        """Clients hang up on answers that they do not want."""

    def fail(self, fault, where="", times=None, method=None):
        """Have the requests for paths that match `where` fail, always or just so many times."""
        failed = []

        def decide(asked, path):
            if re.search(where, path) and method in (None, asked) and len(failed) != times:
                failed.append(path)
                return fault
            return None

        self.fault = decide
        return failed


class Website(Server):
    """Serves a folder, with the validators that `headers` names. Its clock is `skew` seconds ahead."""

    def __init__(self, folder):
        super().__init__()
        self.folder, self.headers, self.skew, self.absent, self.lists = folder, {"ETag"}, 0, 404, False
        self.clock = lambda: time.time() + self.skew

    def respond(self, handler, path):
        file = self.folder / path.lstrip("/")
        if file.is_dir() and self.lists:
            names = (quote(each.name) + "/" * each.is_dir() for each in file.iterdir())
            page = "".join(f'<a href="{name}">{name}</a>' for name in names)
            return handler.answer(200, page.encode(), {"Content-Type": "text/html"})
        if not file.is_file():
            return handler.answer(self.absent)
        content = file.read_bytes()
        validators = {
            "ETag": f'"{hashlib.sha256(content).hexdigest()[:16]}"',
            "Last-Modified": formatdate(file.stat().st_mtime + self.skew, usegmt=True),
        }
        handler.answer_with_file(content, {name: validators[name] for name in self.headers})

    def as_s3(self):
        """Storage options that take its top folders for buckets, which may be read and not listed."""
        self.absent, self.headers = 403, {"ETag", "Last-Modified"}
        retries = {"retries": {"total_max_attempts": 2, "mode": "standard"}}
        return {"endpoint_url": self.url, "key": "dummy-key", "secret": "dummy", "config_kwargs": retries}
