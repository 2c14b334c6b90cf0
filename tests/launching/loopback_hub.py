"""As much of Hugging Face's Hub as a download needs, for one private model."""

import hashlib
import json
import re
import threading
from collections import Counter
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

NAME, TOKEN = "lab/private", "hf_token_of_the_tests"


class LoopbackHub(ThreadingHTTPServer):
    def __init__(self):
        super().__init__(("127.0.0.1", 0), _Handler)
        self.commits, self.downloads, self.requests = {}, [], 0
        self.busy = Counter()  # how often it answers 429 for a file
        self.variables = {"HF_ENDPOINT": f"http://127.0.0.1:{self.server_port}"}
        threading.Thread(target=self.serve_forever, daemon=True).start()

    def __exit__(self, *_):
        self.shutdown()
        self.server_close()

    def push(self, folder):
        """Make the folder's files the main branch, and return the commit."""
        self.main = hashlib.sha1(str(folder).encode()).hexdigest()
        self.commits[self.main] = {file.name: file.read_bytes() for file in folder.iterdir()}
        return self.main


class _Handler(BaseHTTPRequestHandler):
    def do_GET(self):
        match = re.fullmatch(
            rf"(?:/api/\w+)?/{NAME}(?:/(?:revision|resolve)/(\w+))?/?(.*)", self.path.partition("?")[0]
        )
        self.server.requests += 1
        if not match or self.headers["Authorization"] != f"Bearer {TOKEN}":
            return self.send_error(401)
        commit, name = self.server.main if match[1] in ("main", None) else match[1], match[2]
        if self.server.busy[name]:
            self.server.busy[name] -= 1
            return self.send_error(429)
        files = self.server.commits[commit]
        listing = {"id": NAME, "sha": commit, "siblings": [{"rfilename": name} for name in files]}
        body = files[name] if name else json.dumps(listing).encode()
        self.send_response(200)
        headers = {"X-Repo-Commit": commit, "ETag": hashlib.sha256(body).hexdigest(), "Content-Length": len(body)}
        for key, value in headers.items():
            self.send_header(key, value)
        self.end_headers()
        if self.command == "GET":
            self.server.downloads += [name] * bool(name)
            self.wfile.write(body)

    do_HEAD = do_GET

    def log_message(self, *_):
        pass
