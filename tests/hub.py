"""A mock of the Hugging Face Hub on loopback, with the calls that an upload makes."""

import base64
import json
import re
from contextlib import contextmanager
from dataclasses import dataclass, field
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from threading import Thread
from unittest.mock import patch

from huggingface_hub import constants

TOKEN = "hf_mock"


@dataclass
class Hub:
    url: str = ""
    is_refusing: bool = False
    created: dict = field(default_factory=dict)
    commits: list = field(default_factory=list)  # Each is the repository, the revision, the message and the files.

    def answer(self, path, body):
        if path == "/api/repos/create":
            request = json.loads(body)
            self.created[name := f"{request.get('organization') or 'me'}/{request['name']}"] = request
            return {"url": f"{self.url}/{name}"}
        if "/preupload/" in path:
            return {
                "files": [each | {"uploadMode": "regular", "shouldIgnore": False} for each in json.loads(body)["files"]]
            }
        if commit := re.match(r"/api/models/(.*)/commit/([^?]*)", path):
            header, *files = (json.loads(line)["value"] for line in body.splitlines())
            contents = {each["path"]: base64.b64decode(each["content"]) for each in files}
            self.commits.append((*commit.groups(), header["summary"], contents))
            return {"commitUrl": f"{self.url}/{commit[1]}/commit/0", "commitOid": "0"}
        return {}


@contextmanager
def hub():
    state = Hub()

    class Handler(BaseHTTPRequestHandler):
        def do_POST(self):
            body = self.rfile.read(int(self.headers.get("Content-Length", 0)))
            is_allowed = self.headers["Authorization"] == f"Bearer {TOKEN}" and not state.is_refusing
            reply = json.dumps(state.answer(self.path, body) if is_allowed else {"error": "No."}).encode()
            self.send_response(200 if is_allowed else 401)
            self.send_header("Content-Length", str(len(reply)))
            self.end_headers()
            self.wfile.write(reply)

        def log_message(self, *_):
            pass

    with ThreadingHTTPServer(("127.0.0.1", 0), Handler) as listener:
        Thread(target=listener.serve_forever, args=(0.01,), daemon=True).start()
        state.url = f"http://127.0.0.1:{listener.server_port}"
        with patch.multiple(constants, ENDPOINT=state.url, HF_HUB_OFFLINE=False, HF_HUB_DISABLE_XET=True):
            yield state
        listener.shutdown()
