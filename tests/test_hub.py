"""Downloads, against a loopback server that stands in for the Hub."""

import hashlib
import json
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path

import pytest
from huggingface_hub import constants, hf_api

import crispseg
from crispseg import CrispsegError
from crispseg.hub import fetch
from crispseg.inference.finding import find_folder
from crispseg.model_folder import DETR, DETR_REVISION, SHIPPED
from crispseg.models.backbones.pretrained import make_backbone
from crispseg.training.starts import read_start
from tests.evaluation.scenes import photo_set, write
from tests.samples import COFFEE
from tests.stubs import command

COMMIT = "a" * 40
SHARDED_FILES = {"config.json": b"{}", "a.safetensors": b"first", "b.safetensors": b"second"}


class HubHandler(BaseHTTPRequestHandler):
    def do_GET(self):
        server = self.server
        server.requests.append((self.path, self.headers["Authorization"]))
        if server.is_stalled:
            server.stopped.wait()
            return
        name = self.path.rpartition("/")[2]
        siblings = [{"rfilename": file} for file in server.files]
        listing = json.dumps({"id": "owner/name", "sha": COMMIT, "siblings": siblings}).encode()
        body = listing if self.path.startswith("/api/") else server.files[name]
        self.send_response(403 if name == server.failing_file else server.status)
        self.send_header("X-Repo-Commit", COMMIT)
        self.send_header("ETag", hashlib.sha256(body).hexdigest())
        self.send_header("Content-Length", str(len(body)))
        self.end_headers()
        if self.command == "GET":
            self.wfile.write(body)

    do_HEAD = do_GET

    def log_message(self, *_):
        pass


@pytest.fixture
def hub(tmp_path, monkeypatch):
    with ThreadingHTTPServer(("127.0.0.1", 0), HubHandler) as server:
        server.requests, server.files, server.status = [], SHARDED_FILES, 200
        server.failing_file, server.is_stalled, server.stopped = None, False, threading.Event()
        endpoint = f"http://127.0.0.1:{server.server_port}"
        template = constants.HUGGINGFACE_CO_URL_TEMPLATE.replace(constants.ENDPOINT, endpoint)
        monkeypatch.setattr(constants, "HUGGINGFACE_CO_URL_TEMPLATE", template)
        monkeypatch.setattr(constants, "ENDPOINT", endpoint)
        monkeypatch.setattr(hf_api.api, "endpoint", endpoint)
        monkeypatch.setattr(constants, "HF_HUB_CACHE", str(tmp_path / "cache"))
        monkeypatch.setattr(constants, "HF_HUB_OFFLINE", False)
        monkeypatch.setattr(constants, "HF_HUB_ETAG_TIMEOUT", constants.DEFAULT_ETAG_TIMEOUT)
        monkeypatch.setattr(constants, "HF_HUB_DISABLE_TELEMETRY", True)
        monkeypatch.setenv("NO_PROXY", "127.0.0.1")
        monkeypatch.setenv("HF_TOKEN", "hf_test")
        monkeypatch.chdir(tmp_path)
        threading.Thread(target=server.serve_forever, args=[0.01], daemon=True).start()
        yield server
        server.stopped.set()
        server.shutdown()


@pytest.mark.parametrize("open_model", [crispseg.load, crispseg.load_refiner, read_start])
@pytest.mark.parametrize("name", ["runs/train-2", "my-model", "./a/b", Path("runs/train-2")])
def test_a_missing_model_path_sends_no_request(hub, open_model, name):
    with pytest.raises(CrispsegError, match=r"no such directory.* write hf:"):
        open_model(name)
    assert hub.requests == []


def test_a_missing_baseline_or_backbone_sends_no_request(hub, tmp_path):
    data, predictions = photo_set(tmp_path / "data"), write(tmp_path / "results.json", [])
    status = command("eval", data, "--predictions", predictions, "--against", "runs/train-2")
    assert "write hf:runs/train-2" in status
    with pytest.raises(CrispsegError, match="unknown backbone"):
        make_backbone("runs/train-2", pretrained=True)
    assert hub.requests == []


@pytest.mark.parametrize("name", ["detectors/typo", "typo", "./a/b", "a/b/c"])
def test_a_detector_name_that_is_a_path_sends_no_request(hub, name):
    Path("detectors").mkdir()
    with pytest.raises(CrispsegError, match="no such directory"):
        fetch(name, "config.json")
    assert hub.requests == []


@pytest.mark.parametrize(("name", "token"), [("a/b", None), ("hf:a/b", "Bearer hf_test")])
def test_only_the_prefix_sends_the_token(hub, name, token):
    assert (fetch(name, "config.json") / "b.safetensors").read_bytes() == b"second"
    assert {authorization for _, authorization in hub.requests} == {token}


def test_a_prefixed_model_is_downloaded_once(hub):
    hub.files = {"crispseg.json": (SHIPPED / "crispseg.json").read_bytes(), "a.safetensors": b"a"}
    first = find_folder("hf:owner/name")
    hub.requests.clear()
    assert (find_folder("hf:owner/name"), hub.requests) == (first, [])


@pytest.mark.parametrize("failing_file", SHARDED_FILES)
def test_an_interrupted_download_is_completed_on_retry(hub, failing_file):
    hub.failing_file = failing_file
    with pytest.raises(CrispsegError, match="HTTP 403"):
        fetch("hf:owner/name", "config.json")
    hub.failing_file = None
    directory = fetch("hf:owner/name", "config.json")
    assert {file.name: file.read_bytes() for file in directory.iterdir()} == SHARDED_FILES


def test_a_cached_snapshot_with_a_missing_shard_is_completed(hub):
    index = json.dumps({"weight_map": {"x": "a.safetensors", "y": "b.safetensors"}}).encode()
    hub.files = SHARDED_FILES | {"model.safetensors.index.json": index}
    (shard := fetch("hf:owner/name", "config.json") / "b.safetensors").unlink()
    fetch("hf:owner/name", "config.json")
    assert shard.read_bytes() == b"second"


@pytest.mark.parametrize(
    ("name", "status", "message"),
    [
        ("hf:a/b", 401, "rejected your access token"),
        ("a/b", 401, "no such repository.*add the prefix hf:"),
        ("hf:a/b", 404, "no such repository"),
        ("hf:a/b", 429, "rate limit"),
        ("hf:a/b", 503, "HTTP 503"),
        ("hf:a/b/c", 200, "expected hf:OWNER/NAME"),
    ],
)
def test_each_failure_is_named(hub, name, status, message):
    hub.status = status
    with pytest.raises(CrispsegError, match=message):
        fetch(name, "config.json")


def test_a_stalled_server_times_out(hub, monkeypatch):
    hub.is_stalled = True
    monkeypatch.setattr("crispseg.hub.MAX_METADATA_TIMEOUT", 0.05)
    with pytest.raises(CrispsegError, match="timed out"):
        fetch(DETR, "config.json", DETR_REVISION)


def test_no_network_on_first_use_is_one_line(hub, tmp_path, monkeypatch):
    hub.shutdown()
    hub.server_close()
    monkeypatch.setenv("CRISPSEG_CACHE", str(tmp_path / "compiled"))
    status = command("predict", COFFEE)
    assert status.startswith(f"error: cannot download {DETR}")
    assert "cannot be reached" in status
    assert "\n" not in status
    assert not (tmp_path / "runs").exists()


def test_the_cached_default_detector_sends_no_request(request, monkeypatch):
    directory, cache = fetch(DETR, "config.json", DETR_REVISION), constants.HF_HUB_CACHE
    hub = request.getfixturevalue("hub")
    monkeypatch.setattr(constants, "HF_HUB_CACHE", cache)
    assert (fetch(DETR, "config.json", DETR_REVISION), hub.requests) == (directory, [])
