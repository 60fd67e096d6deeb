"""Hub models, from a stand-in for the hub on the loopback address."""

import hashlib
import json
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import pytest
import torch
from huggingface_hub import constants
from huggingface_hub.utils import _http
from torchvision.models import SqueezeNet1_1_Weights
from transformers import BertConfig, BertModel

from tunemill.errors import ModelError, TunemillError
from tunemill.export import stage
from tunemill.export.exported import Exported
from tunemill.models.build import build, pinned
from tunemill.pipeline.supervisor import _classify

OLD, NEW = "a" * 40, "b" * 40
TINY = {"hidden_size": 8, "intermediate_size": 8, "num_attention_heads": 1, "vocab_size": 9}
MODEL = {"model": "huggingface:org/net", "weights": "pretrained", "seq_len": 4}


class Handler(BaseHTTPRequestHandler):
    def do_GET(self):
        hub, path = self.server, self.path.partition("?")[0]
        if hub.fault and path.endswith(hub.faulty_files):
            return None if hub.fault == "hang up" else self.answer(hub.fault)
        if "/org/net" not in path:
            return self.answer(404, {"X-Error-Code": "RepoNotFound"})
        _, _, revision, name, *_ = f"{path.partition('/org/net')[2]}///".split("/")
        commit = hub.branches.get(revision or "main", revision)
        if not (hub.folder / commit).is_dir():
            return self.answer(404, {"X-Error-Code": "RevisionNotFound"})
        if path.startswith("/api/"):
            return self.answer(200, body=json.dumps({"id": "org/net", "sha": commit}).encode())
        if not (file := hub.folder / commit / name).is_file():
            return self.answer(404, {"X-Error-Code": "EntryNotFound", "X-Repo-Commit": commit})
        body = file.read_bytes()
        self.answer(200, {"X-Repo-Commit": commit, "ETag": hashlib.sha256(body).hexdigest()}, body)

    do_HEAD = do_GET

    def answer(self, status, headers=None, body=b""):
        self.send_response(status)
        for name, value in {"Content-Length": len(body), **(headers or {})}.items():
            self.send_header(name, value)
        self.end_headers()
        if self.command == "GET":
            self.wfile.write(body)

    def log_message(self, *arguments):
        pass


@pytest.fixture
def hub(tmp_path, monkeypatch):
    from transformers.utils.hub import hf_api

    with ThreadingHTTPServer(("127.0.0.1", 0), Handler) as server:
        server.folder, server.branches, server.fault = tmp_path, {"main": NEW, "v1": OLD}, None
        server.url = f"http://127.0.0.1:{server.server_port}"
        server.models, server.faulty_files = {}, ""
        for layers, commit in enumerate((OLD, NEW), start=1):
            server.models[commit] = BertModel(BertConfig(**TINY, num_hidden_layers=layers))
            server.models[commit].save_pretrained(tmp_path / commit)
        template = constants.HUGGINGFACE_CO_URL_TEMPLATE.replace(constants.ENDPOINT, server.url)
        monkeypatch.setattr(hf_api(), "endpoint", server.url)
        monkeypatch.setattr(constants, "ENDPOINT", server.url)
        monkeypatch.setattr(constants, "HUGGINGFACE_CO_URL_TEMPLATE", template)
        monkeypatch.setattr(constants, "HF_HUB_CACHE", str(tmp_path / "cache"))
        monkeypatch.setattr(constants, "HF_HUB_OFFLINE", False)
        monkeypatch.setattr(constants, "HF_HUB_DISABLE_TELEMETRY", True)
        monkeypatch.setattr(constants, "HF_HUB_DISABLE_IMPLICIT_TOKEN", True)
        monkeypatch.setattr(_http.time, "sleep", lambda seconds: None)  # between retries
        monkeypatch.setenv("no_proxy", "127.0.0.1")
        monkeypatch.setenv("TORCH_HOME", str(tmp_path / "torch"))
        threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
        yield server
        server.shutdown()


def fault_of(entry, folder):
    with pytest.raises(ModelError) as caught:
        stage.export(pinned(entry), folder / "export")
    return _classify(caught.value)


@pytest.mark.parametrize(("revision", "commit"), [(None, NEW), ("v1", OLD), (OLD, OLD)])
def test_a_revision_is_resolved_to_its_commit(hub, entries, revision, commit):
    entry = pinned(*entries(MODEL | {"revision": revision}))
    assert entry.revision == commit
    torch.testing.assert_close(build(entry).module.state_dict(), hub.models[commit].state_dict())


@pytest.mark.slow
def test_an_export_keeps_its_commit_when_the_branch_moves_or_the_hub_is_down(
    hub, entries, tmp_path
):
    stage.export(pinned(*entries(MODEL)), tmp_path / "export")
    exported = Exported(tmp_path / "export")
    hub.branches["main"] = OLD
    assert (exported.info.entry.revision, len(exported.module().encoder.layer)) == (NEW, 2)
    hub.fault = 503
    assert len(exported.module().encoder.layer) == 2


@pytest.mark.parametrize("fault", [503, 429, "hang up"])
@pytest.mark.parametrize("files", ["", ".safetensors"])
def test_a_network_fault_is_the_machines(hub, entries, tmp_path, fault, files):
    hub.fault, hub.faulty_files = fault, files
    found = fault_of(*entries(MODEL), tmp_path)
    assert found.of_machine and found.reason.startswith("cannot download org/net")


@pytest.mark.parametrize(
    ("changes", "reason"),
    [({"model": "huggingface:org/other"}, "not a valid model"), ({"revision": "v9"}, "v9 is not")],
)
def test_what_the_hub_lacks_is_the_models_failure(hub, entries, tmp_path, changes, reason):
    found = fault_of(*entries(MODEL | changes), tmp_path)
    assert (found.status, found.of_machine, reason in found.reason) == ("fail_load", False, True)


@pytest.mark.parametrize(("fault", "of_machine"), [("hang up", True), (502, True), (404, False)])
def test_torchvisions_downloads_are_judged_alike(
    hub, entries, tmp_path, monkeypatch, fault, of_machine
):
    hub.fault = fault
    monkeypatch.setattr(SqueezeNet1_1_Weights.DEFAULT.value, "url", f"{hub.url}/weights.pth")
    (entry,) = entries({"model": "torchvision:squeezenet1_1", "weights": "pretrained"})
    assert fault_of(entry, tmp_path).of_machine == of_machine


def test_a_revision_needs_a_hub_id(entries):
    with pytest.raises(TunemillError, match="`revision` does not apply to the class BertModel"):
        entries({"model": "huggingface:BertModel", "revision": "v1"})
