import pytest
import torch

from h3_kit import host, weights
from h3_residency.policies import telemetry

GIB = 2**30


@pytest.fixture(scope="module")
def node():
    return host.pack_node("h3-residency", "H3PacksResidencyStrategy")


@pytest.fixture(scope="module")
def small():
    return weights.random_model(weights.SMALL, 1)


@pytest.fixture
def with_chunking():
    host.pack_node("h3-attn-chunk", "H3PacksLowVRAM")


@pytest.fixture
def without_chunking(monkeypatch):
    host.prompt_server()
    import nodes

    for node_id in ("H3PacksLowVRAM", "H3PacksAttentionChunking", "H3PacksChunkReport"):
        monkeypatch.delitem(nodes.NODE_CLASS_MAPPINGS, node_id, raising=False)


@pytest.fixture
def on_a_card(monkeypatch):
    """A stand-in for a GPU, and for a host with commit to spare."""

    import comfy.model_management as management

    def put(model, total, free, commit=32 * GIB):
        meminfo = f"MemTotal: 1 kB\nCommitLimit: {commit // 1024 + 5} kB\nCommitted_AS: 5 kB\n"
        read_text = telemetry.Path.read_text
        monkeypatch.setattr(
            telemetry.Path,
            "read_text",
            lambda path, **how: meminfo if path.name == "meminfo" else read_text(path, **how),
        )
        monkeypatch.setattr(management, "get_total_memory", lambda device: total)
        monkeypatch.setattr(management, "get_free_memory", lambda device: free)
        monkeypatch.setattr(management, "vram_state", management.VRAMState.NORMAL_VRAM)
        monkeypatch.setattr(management, "current_loaded_models", [])
        clone = model.clone()
        clone.load_device = torch.device("cuda", 0)
        return clone

    return put
