import math
from functools import partial

import pytest
import torch

from h3_common.model.attention import override_owner
from h3_common.model.detect import require_h3
from h3_common.model.fidelity import decibels
from h3_common.model.rows import Rows
from h3_common.model.schedule import Schedule
from h3_common.run.storage import Store


@pytest.mark.parametrize(("frames", "height", "width", "ticks"), [(2, 8, 8, 8), (7, 7, 9, 35)])
def test_rows_are_where_the_hosts_layout_has_them(frames, height, width, ticks):
    from comfy.ldm.minimax.model import PackedLayout

    refs = [{"kind": "image", "latent_h": 4, "latent_w": 4}, {"kind": "audio", "ref_audio_t": 3}]
    layout = PackedLayout(5, frames, height + height % 2, width + width % 2, ticks, refs=refs)
    rows = Rows.of([torch.empty(1, 24, frames, height, width), torch.empty(1, 32, 2, ticks)], (1, 2, 2))
    theirs = {kind: list(range(start, stop)) for start, stop, kind in layout.segments}
    indices = torch.arange(layout.seq_len)
    assert [stream.tolist() for stream in rows.split(indices)] == [theirs["video"], theirs["audio"]]
    assert rows.target(indices).tolist() == theirs["audio"] + theirs["video"]


def test_audios_clock_is_the_hosts():
    from comfy.ldm.minimax.model import time_shift_sigma

    schedule = Schedule((1.0, 0.9, 0.3, 0.0), video_shift=8.0, audio_shift=2.0)
    assert [schedule.audio_sigma(i) for i in range(4)] == pytest.approx(
        [time_shift_sigma(s, 8, 2) for s in schedule.sigmas]
    )


def test_decibels():
    signal = torch.ones(4)
    assert decibels(signal, signal * 1.1) == pytest.approx(20)
    assert decibels(signal, signal) == math.inf
    assert decibels(signal, signal * math.nan) == -math.inf


def test_the_overrides_owner_is_named():
    assert override_owner({}) is None
    assert override_owner({"optimized_attention_override": partial(decibels, 1)}) == "h3_common.model.fidelity.decibels"


@pytest.mark.parametrize("connected", [None, "model.safetensors", torch.nn.Linear(1, 1)])
def test_what_is_not_a_model_is_named(connected):
    with pytest.raises(TypeError, match=f"H3 MODEL, but got {type(connected).__name__}"):
        require_h3(connected, "Test")


@pytest.mark.parametrize(("place", "moves"), [("auto", True), ("model", False)])
def test_a_store_gives_way_unless_the_user_chose_its_place(card, place, moves):
    store, before = Store(place), card.used
    store.put("residual", torch.ones(256, device="cuda"))
    assert (store.give_way() is not None) == moves
    assert card.used - before == (0 if moves else 1024)
    assert store.get("residual").is_cuda and store.get("residual").sum() == 256
    store.close()


@pytest.mark.card
def test_spilled_tensors_come_back_right_and_their_pages_are_released():
    import comfy.model_management

    before, store = comfy.model_management.TOTAL_PINNED_MEMORY, Store("cpu")
    for value in range(4):
        store.put("residual", torch.full((4096, 4096), float(value), device="cuda"))
        assert (store.get("residual") == value).all()
    assert before + 4096 * 4096 * 4 == comfy.model_management.TOTAL_PINNED_MEMORY
    store.close()
    assert before == comfy.model_management.TOTAL_PINNED_MEMORY


def test_pinning_declines_sooner_than_unpin_the_running_models_weights(card, monkeypatch):
    import comfy.model_management as management

    from h3_common.host.memory import pin

    asked = []
    monkeypatch.setattr(management, "MAX_PINNED_MEMORY", 1)
    monkeypatch.setattr(management, "free_model_pins", lambda _size, *tier, **_: asked.append(tier) or 0)
    assert not pin(torch.empty(1024))
    assert asked == list(management.registration_eviction_tiers(evict_active=False))
