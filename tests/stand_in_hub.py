"""A model hub on a loopback port."""

import hashlib
import threading
from contextlib import contextmanager, suppress
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

COMMIT = "12fd25f77366fa6b3b4b768ec3050bf629380bac"


class Hub(BaseHTTPRequestHandler):
    def do_HEAD(self):
        _, owner, repository, _, revision, filename = self.path.split("/", 5)
        contents = self.server.files.get(f"{owner}/{repository}/{filename}", 404)
        body = contents if isinstance(contents, bytes) else b""
        self.server.requests.append((self.command, revision, filename))
        skipped = int(self.headers.get("Range", "bytes=0-").removeprefix("bytes=").partition("-")[0])
        self.send_response(206 if skipped else 200 if body else contents)
        self.send_header("X-Repo-Commit", COMMIT)
        self.send_header("ETag", hashlib.sha256(body).hexdigest())
        if skipped:
            self.send_header("Content-Range", f"bytes {skipped}-{len(body) - 1}/{len(body)}")
        self.send_header("Content-Length", str(len(body := body[skipped:])))
        self.end_headers()
        if self.command == "GET":
            with suppress(ConnectionError):  # the client may have been killed
                self.wfile.write(body[:1000])
                self.server.go_on.wait()
                self.wfile.write(b"" if self.server.cuts_off else body[1000:])

    do_GET = do_HEAD

    def log_message(self, *_):
        pass


@contextmanager
def serving():
    """Fill its `files`, by OWNER/REPO/NAME. While `go_on` is clear, every download stalls after its first bytes."""
    with ThreadingHTTPServer(("127.0.0.1", 0), Hub) as server:
        server.files, server.requests, server.cuts_off, server.go_on = {}, [], False, threading.Event()
        server.go_on.set()
        threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
        try:
            yield server
        finally:
            server.go_on.set()
            server.shutdown()
