"""A real S3 server on loopback, behind a proxy that can misbehave. Nothing else is contacted."""

import http.client
import os
import re
import subprocess
import sys
import threading
import time
import uuid
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from types import SimpleNamespace
from unittest.mock import patch

import pytest
from pyarrow import fs

KEY = "AKIADUMMYKEY"
SECRET = "dummy/se+cret9"
SERVER = """
import sys
from moto.server import ThreadedMotoServer
server = ThreadedMotoServer("127.0.0.1", 0, verbose=False)
server.start()
print(server.get_host_and_port()[1], flush=True)
sys.stdin.read()
"""


class Relay(BaseHTTPRequestHandler):
    """`server.fault(method, path)` gives None, "cut" to drop the connection midway, or "deny"."""

    protocol_version = "HTTP/1.1"
    disable_nagle_algorithm = True

    def body(self):
        if "chunked" not in self.headers.get("Transfer-Encoding", ""):
            return self.rfile.read(int(self.headers.get("Content-Length", 0)))
        parts = []
        while size := int(self.rfile.readline(), 16):
            parts.append(self.rfile.read(size + 2)[:-2])
        self.rfile.readline()
        return b"".join(parts)

    def relay(self):
        self.server.requests.append((self.command, self.path))
        fault = self.server.fault(self.command, self.path)
        self.close_connection = fault is not None
        if fault == "cut" and self.command != "GET":
            self.rfile.read(min(int(self.headers.get("Content-Length", 0)) // 2, 1000))
            return
        body = self.body()
        if fault == "deny":
            self.send_response(403)
            self.send_header("Content-Length", "0")
            self.end_headers()
            return
        path = re.sub(r"max-keys=\d\d+", f"max-keys={self.server.page}", self.path)
        headers = {k: v for k, v in self.headers.items() if k.lower() != "transfer-encoding"}
        upstream = http.client.HTTPConnection("127.0.0.1", self.server.upstream, timeout=60)
        upstream.request(self.command, path, body, headers)
        answer = upstream.getresponse()
        content = answer.read()
        upstream.close()
        self.send_response_only(answer.status)
        for name, value in answer.getheaders():
            if name.lower() != "connection":
                self.send_header(name, value)
        self.end_headers()
        self.wfile.write(content[: len(content) // 2] if fault else content)

    do_GET = do_HEAD = do_PUT = do_POST = do_DELETE = relay

    def log_message(self, *arguments):
        pass


@pytest.fixture(scope="module")
def proxy(tmp_path_factory):
    nothing = tmp_path_factory.mktemp("aws") / "empty"
    nothing.touch()
    own = {
        "AWS_EC2_METADATA_DISABLED": "true",
        "AWS_ACCESS_KEY_ID": "dummy",
        "AWS_SECRET_ACCESS_KEY": "dummy",
        "AWS_REGION": "us-east-1",
        "AWS_DEFAULT_REGION": "us-east-1",
        "AWS_CONFIG_FILE": str(nothing),
        "AWS_SHARED_CREDENTIALS_FILE": str(nothing),
    }
    kept = {k: v for k, v in os.environ.items() if not re.match(r"(?i)aws_|.*_proxy$", k)}
    with (
        patch.dict(os.environ, kept | own, clear=True),
        subprocess.Popen(
            [sys.executable, "-c", SERVER],
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            stderr=subprocess.DEVNULL,
        ) as server,
        ThreadingHTTPServer(("127.0.0.1", 0), Relay) as relay,
    ):
        relay.upstream = int(server.stdout.readline())
        os.environ["AWS_ENDPOINT_URL"] = f"http://127.0.0.1:{relay.server_port}"
        threading.Thread(target=relay.serve_forever, daemon=True).start()
        yield relay
        relay.shutdown()


@pytest.fixture
def s3(proxy):
    """A new bucket. `uri(key)` has credentials in it, and `direct` goes round the proxy."""
    proxy.requests = []
    proxy.fault = lambda method, path: None
    proxy.page = 1000
    direct = fs.S3FileSystem(
        access_key="dummy",
        secret_key="dummy",
        region="us-east-1",
        scheme="http",
        endpoint_override=f"127.0.0.1:{proxy.upstream}",
        allow_bucket_creation=True,
    )
    direct.create_dir(bucket := f"b{uuid.uuid4().hex}")
    options = f"region=us-east-1&scheme=http&endpoint_override=127.0.0.1:{proxy.server_port}"

    def uri(key, login=f"{KEY}:{SECRET}@", bucket=bucket):
        return f"s3://{login}{bucket}/{key}?{options}"

    def put(key, data):
        with direct.open_output_stream(f"{bucket}/{key}", compression=None) as stream:
            stream.write(data)
        return uri(key)

    def get(key):
        return direct.open_input_file(f"{bucket}/{key}").read()

    def objects():
        found = direct.get_file_info(fs.FileSelector(bucket, recursive=True))
        return sorted(one.path.removeprefix(f"{bucket}/") for one in found if one.is_file)

    def leaks(text):
        return any(word in str(text) for word in (KEY, "cret9"))

    def wait_for(condition):
        deadline = time.monotonic() + 60
        while not condition():
            assert time.monotonic() < deadline
            time.sleep(0.02)

    return SimpleNamespace(
        uri=uri, put=put, get=get, objects=objects, leaks=leaks, wait_for=wait_for, proxy=proxy
    )
