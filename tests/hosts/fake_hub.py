"""A hub on the loopback interface, with a second server as its file storage."""

import collections
import contextlib
import hashlib
import http.server
import json
import threading
import urllib.parse

Request = collections.namedtuple("Request", "server method file token range")


class Handler(http.server.BaseHTTPRequestHandler):
    def log_message(self, *arguments):
        pass

    def do_HEAD(self):
        self.do_GET()

    def do_GET(self):
        hub = self.server.hub
        if self.path == f"/api/models/{hub.name}/revision/{hub.commit}":
            return (hub.take_fault("hub", "GET", "the list") or Handler.send_list)(self)
        name, _, rest = self.path[1:].partition("/resolve/")
        revision, file = map(urllib.parse.unquote, rest.split("/", 1))
        server = "storage" if self.server is hub.storage else "hub"
        token = self.headers["Authorization"]
        hub.requests.append(Request(server, self.command, file, token, self.headers["Range"]))
        if fault := hub.take_fault(server, self.command, file):
            return fault(self)
        if server == "storage":
            return self.send_file(hub.files[file])
        if name == hub.former_name:
            return self.reply(307, Location=self.path.replace(name, hub.name))
        if name != hub.name or (hub.token and token != f"Bearer {hub.token}"):
            return self.reply(401, X_Error_Message="Invalid credentials")
        if revision not in (*hub.revisions, hub.commit):
            return self.reply(404, X_Error_Code="RevisionNotFound", X_Error_Message="Invalid rev")
        if file not in hub.files:
            return self.reply(404, X_Error_Code="EntryNotFound", X_Repo_Commit=hub.commit)
        data = hub.files[file]
        if not file.endswith((".safetensors", ".gguf")):
            return self.send_file(data, ETag=f'W/"{hub.etag(file)}"', X_Repo_Commit=hub.commit)
        return self.reply(
            302,
            Location=hub.storage_url + self.path,
            X_Repo_Commit=hub.commit,
            X_Linked_ETag=f'"{hub.etag(file)}"',
            X_Linked_Size=len(data),
        )

    def send_list(self):
        siblings = [{"rfilename": file} for file in self.server.hub.files]
        return self.reply(200, json.dumps({"siblings": siblings}).encode())

    def reply(self, status, body=b"", **headers):
        self.send_response(status)
        for name, value in ({"Content_Length": len(body)} | headers).items():
            self.send_header(name.replace("_", "-"), value)
        self.end_headers()
        if self.command == "GET":
            with contextlib.suppress(ConnectionError):
                self.wfile.write(body)

    def send_file(self, data, **headers):
        if not self.headers["Range"]:
            return self.reply(200, data, **headers)
        start = int(self.headers["Range"].removeprefix("bytes=").rstrip("-"))
        span = f"bytes {start}-{len(data) - 1}/{len(data)}"
        return self.reply(206, data[start:], Content_Range=span, **headers)


class FakeHub:
    name = "owner/model"
    former_name = "owner/former"
    revisions = ("main", "refs/pr/1")

    def __init__(self, files):
        self.files = files
        self.commit = "a" * 40
        self.token = None
        self.requests = []
        self._faults = collections.defaultdict(list)
        self.front, self.storage = self._serve(), self._serve()
        self.url = f"http://127.0.0.1:{self.front.server_port}"
        self.storage_url = f"http://127.0.0.1:{self.storage.server_port}"

    def _serve(self):
        server = http.server.ThreadingHTTPServer(("127.0.0.1", 0), Handler)
        server.hub = self
        threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
        return server

    def close(self):
        for server in (self.front, self.storage):
            server.shutdown()
            server.server_close()

    def etag(self, file):
        return hashlib.sha256(self.files[file]).hexdigest()

    def add_faults(self, server, method, file, *faults):
        """Each fault is a function of the handler, and answers one request."""
        self._faults[server, method, file] += faults

    def take_fault(self, *key):
        return self._faults[key].pop(0) if self._faults[key] else None

    def downloads(self):
        return [r.file for r in self.requests if r.method == "GET" and r.server == "hub"]

    def storage_ranges(self):
        return [r.range for r in self.requests if r.server == "storage"]
