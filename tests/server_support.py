"""Real Ollama and llama-server processes, and a scripted stand-in, each on a loopback port of its own."""

import json
import os
import shutil
import socket
import subprocess
import threading
import time
from contextlib import contextmanager, suppress
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import gguf
import httpx
import psutil
import pytest
from support import fixture


def write_model(path):
    """The llama fixture, kept to ASCII and from ending. Random weights write broken UTF-8, which servers refuse."""
    shutil.copyfile(fixture("llama.gguf"), path)
    reader = gguf.GGUFReader(path, "r+")
    table = next(tensor.data for tensor in reader.tensors if tensor.name == "token_embd.weight")
    for row, token in enumerate(reader.fields["tokenizer.ggml.tokens"].contents()):
        if not token.replace("Ġ", "").isascii() or token.startswith("<"):
            table[row] *= 0.01  # it is also the output head
    reader.data.flush()
    return path


def free_port():
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        return probe.getsockname()[1]


def program(name):
    return shutil.which(name) or pytest.skip(f"needs {name} on PATH (conda-forge has it; see docs/servers.md)")


@contextmanager
def running(command, health, folder, env=None):
    log = folder / "server.log"
    with log.open("wb") as output:
        process = subprocess.Popen(command, stdout=output, stderr=output, env=os.environ | (env or {}))
    try:
        deadline = time.monotonic() + 120
        while not _answers(health):
            assert process.poll() is None and time.monotonic() < deadline, log.read_text(errors="replace")
            time.sleep(0.1)
        yield process
    finally:
        with suppress(psutil.NoSuchProcess):
            for child in psutil.Process(process.pid).children(recursive=True):
                child.kill()
        process.kill()
        process.wait()


def _answers(url):
    try:
        return httpx.get(url, trust_env=False).status_code == 200
    except httpx.HTTPError:
        return False


@contextmanager
def llama_server(folder, model, *options):
    """Yields its URL."""
    url = f"http://127.0.0.1:{(port := free_port())}"
    command = [program("llama-server"), "-m", model, "--host", "127.0.0.1", "--port", str(port), "-t", "1", *options]
    with running(command, f"{url}/health", folder):
        yield url


@contextmanager
def ollama(folder, model, **others):
    """Serves `model` as "tiny", and others by their keywords. Yields the environment that finds it and its store."""
    host = f"127.0.0.1:{free_port()}"
    env = {"OLLAMA_HOST": host, "OLLAMA_MODELS": str(folder / "store")}
    own = env | {"HOME": str(folder), "OLLAMA_NO_CLOUD": "1"}
    with running([program("ollama"), "serve"], f"http://{host}/api/version", folder, own):
        for name, path in {"tiny": model, **others}.items():
            (folder / "Modelfile").write_text(f"FROM {path}\n")
            create = [program("ollama"), "create", name, "-f", folder / "Modelfile"]
            subprocess.run(create, env=os.environ | own, check=True, capture_output=True, timeout=120)
        yield env


@contextmanager
def scripted(routes):
    """Yields a URL, and a list of the (path, body) that it is sent.

    A route is a reply, or a function from the body to one. A reply is a JSON value, a (status, reply) pair, bytes, or
    an iterator that streams those: a float in it is a pause, and None drops the connection.
    """
    seen, closed = [], threading.Event()

    class Handler(BaseHTTPRequestHandler):
        protocol_version = "HTTP/1.1"

        def answer(self):
            body = json.loads(self.rfile.read(int(self.headers.get("Content-Length", 0))) or "null")
            seen.append((self.path, body))
            reply = routes.get(self.path, (404, b"<html>Not found</html>"))
            reply = reply(body) if callable(reply) else reply
            status, reply = reply if isinstance(reply, tuple) else (200, reply)
            self.close_connection = True
            with suppress(OSError):  # the client may have given up
                self.send_response(status)
                self.send_header("Transfer-Encoding", "chunked")
                self.send_header("Connection", "close")
                self.send_header("ETag", '"0"')
                self.send_header("X-Linked-Size", "1")  # these three are what a client of the model hub looks for
                self.send_header("X-Repo-Commit", "0" * 40)
                self.end_headers()
                if self.command == "HEAD":
                    return
                for item in reply if hasattr(reply, "__next__") else [reply]:
                    if item is None or (isinstance(item, float) and closed.wait(item)):
                        return
                    if not isinstance(item, float):
                        data = (
                            item if isinstance(item, bytes) else json.dumps(item, ensure_ascii=False).encode() + b"\n"
                        )
                        self.wfile.write(b"%x\r\n%s\r\n" % (len(data), data))
                self.wfile.write(b"0\r\n\r\n")

        do_GET = do_HEAD = do_POST = answer

        def log_message(self, *_):
            pass

    with ThreadingHTTPServer(("127.0.0.1", 0), Handler) as server:
        threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
        try:
            yield f"http://127.0.0.1:{server.server_port}", seen
        finally:
            closed.set()
            server.shutdown()
