"""A stand-in for the Hugging Face Hub on a loopback port."""

import hashlib
import threading
from contextlib import contextmanager
from http.server import BaseHTTPRequestHandler, HTTPServer

import pytest
from huggingface_hub import constants

COMMIT = "0" * 40


@contextmanager
def local_hub(folder, gated=()):
    """Serve ``folder/ORG/REPO/FILE``. The token ``member``, unlike ``stranger``, opens ``gated``."""

    class Handler(BaseHTTPRequestHandler):
        def do_HEAD(self):
            repo, _, rest = self.path.strip("/").partition("/resolve/")
            file, token = folder / repo / rest.partition("/")[2], self.headers.get("Authorization", "")[7:]
            headers, content = {"X-Repo-Commit": COMMIT}, b""
            if token not in ("", "member", "stranger"):
                status, headers = 401, {"X-Error-Message": "Invalid credentials in Authorization header"}
            elif repo in gated and token != "member":
                status, headers = 403 if token else 401, {"X-Error-Code": "GatedRepo"}
            elif not (folder / repo).is_dir():
                status, headers = 404 if token else 401, {"X-Error-Code": "RepoNotFound"}
            elif not file.is_file():
                status, headers["X-Error-Code"] = 404, "EntryNotFound"
            else:
                status, content = 200, file.read_bytes()
                headers["ETag"] = hashlib.sha256(content).hexdigest()
            self.send_response(status)
            for name, value in {**headers, "Content-Length": len(content)}.items():
                self.send_header(name, value)
            self.end_headers()
            return content

        def do_GET(self):
            self.wfile.write(self.do_HEAD())

        def log_message(self, *arguments):
            pass

    with HTTPServer(("127.0.0.1", 0), Handler) as server, pytest.MonkeyPatch.context() as patch:
        threading.Thread(target=server.serve_forever, args=[0.01], daemon=True).start()
        address = f"http://127.0.0.1:{server.server_port}"
        patch.setattr(constants, "ENDPOINT", address)
        patch.setattr(
            constants, "HUGGINGFACE_CO_URL_TEMPLATE", address + "/{repo_id}/resolve/{revision}/{filename}"
        )
        patch.setattr(constants, "HF_HUB_CACHE", str(folder / ".cache"))
        patch.setattr(constants, "HF_TOKEN_PATH", str(folder / ".token"))
        patch.setattr(constants, "HF_HUB_OFFLINE", False)
        patch.setenv("no_proxy", "127.0.0.1")
        for name in ("HF_TOKEN", "HUGGING_FACE_HUB_TOKEN"):
            patch.delenv(name, raising=False)
        try:
            yield address
        finally:
            server.shutdown()
