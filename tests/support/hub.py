"""A stand-in for the Hugging Face hub. It needs only the standard library, so a pod can run it.

python hub.py HOST PORT
"""

import hashlib
import json
import re
import sys
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

COMMIT = "c0ffee" * 6 + "abcd"
TOKEN = "hf_right"
MODEL, PRIVATE, GATED = "org/model", "org/private", "org/gated"
FIRST_SHARD, LAST_SHARD = "model-1.safetensors", "model-2.safetensors"
UNUSED = ("pytorch_model.bin", "metal/model.bin")
# The client writes in pieces of 10 MiB, and a cut loses the piece under way.
CUT_AT = 11 << 20
FILES = {
    "config.json": b"{}",
    "model.safetensors.index.json": json.dumps(
        {"weight_map": {"a": FIRST_SHARD, "b": LAST_SHARD}}
    ).encode(),
    FIRST_SHARD: b"weights" * 1000,
    LAST_SHARD: bytes(range(251)) * 50_000,
    **dict.fromkeys(UNUSED, b"the same weights again"),
}
API = re.compile(r"/api/models/(?P<repo>[^/]+/[^/?]+)(/(?P<view>revision|tree)/(?P<at>[^/?]+))?")
FILE = re.compile(r"/(?P<repo>[^/]+/[^/]+)/resolve/(?P<at>[^/]+)/(?P<name>[^?]+)")


class Hub(ThreadingHTTPServer):
    """`fault` is what the next download of the last shard meets partway: "drop" or "stall"."""

    def __init__(self, host="127.0.0.1", port=0, fault=None):
        super().__init__((host, port), Handler)
        self.url = f"http://{host}:{self.server_port}"
        self.fault, self.files = fault, FILES
        # Each file that was asked for, with the offset of its first byte.
        self.downloads = []


class Handler(BaseHTTPRequestHandler):
    def do_GET(self):
        asked = API.match(self.path) or FILE.match(self.path)
        if not asked:
            self.reply(404)
        elif refusal := self.refusal(asked["repo"], asked["at"], asked.re is FILE):
            self.reply(refusal[0], **{"X-Error-Code": refusal[1]})
        elif asked.re is FILE:
            self.send_file(asked["name"])
        else:
            listed = listing(self.server.files, asked["repo"], asked["view"])
            self.reply(200, json.dumps(listed).encode())

    def do_HEAD(self):
        self.do_GET()

    def refusal(self, repo, revision, is_file):
        token = self.headers.get("Authorization", "").removeprefix("Bearer ")
        if token and token != TOKEN:
            return 401, ""
        if repo not in (MODEL, PRIVATE, GATED) or (repo == PRIVATE and not token):
            return 404 if token else 401, "RepoNotFound"
        if revision not in (None, "main", COMMIT):
            return 404, "RevisionNotFound"
        return (401, "GatedRepo") if repo == GATED and is_file and not token else None

    def send_file(self, name):
        if (content := self.server.files.get(name)) is None:
            self.reply(404, **{"X-Error-Code": "EntryNotFound", "X-Repo-Commit": COMMIT})
            return
        start = int(re.search(r"\d+", self.headers.get("Range", "0"))[0])
        headers = {"ETag": f'"{hashlib.sha256(content).hexdigest()}"', "X-Repo-Commit": COMMIT}
        fault = None
        if self.command == "GET":
            self.server.downloads.append((name, start))
            print(name, start, flush=True)
            if name == LAST_SHARD:
                fault, self.server.fault = self.server.fault, None
        self.reply(206 if start else 200, content[start:], CUT_AT if fault else None, **headers)
        if fault == "stall":
            self.rfile.read()

    def reply(self, status, body=b"", cut_at=None, **headers):
        self.send_response(status)
        for name, value in (headers | {"Content-Length": len(body)}).items():
            self.send_header(name, value)
        self.end_headers()
        if self.command == "GET":
            self.wfile.write(body[:cut_at])

    def log_message(self, *_):
        pass


def listing(files, repo, view):
    if view == "tree":
        return [
            {"type": "file", "path": name, "size": len(data), "oid": hashlib.sha1(data).hexdigest()}
            for name, data in files.items()
        ]
    return {"id": repo, "sha": COMMIT, "siblings": [{"rfilename": name} for name in files]}


def serve_in_background(hub):
    threading.Thread(target=hub.serve_forever, kwargs={"poll_interval": 0.02}, daemon=True).start()


if __name__ == "__main__":
    Hub(sys.argv[1], int(sys.argv[2]), fault="stall").serve_forever()
