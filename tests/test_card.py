"""The pretend card itself, and the survival suite on it."""

import re
from dataclasses import replace
from unittest.mock import Mock

import pytest
import torch
from comfy_kitchen.backends import eager

from h3_kit import miniature, quantised, stack, weights
from h3_kit.card import plugged_in
from h3_kit.sampling import sample
from h3_kit.summaries import collected_facts
from h3_kit.survival import JOBS, SHORT, Survives, unpatched


def test_the_card_comes_and_goes_within_one_process():
    import comfy.model_management as management

    before = management.get_torch_device(), management.vram_state, torch.cuda.is_available
    with plugged_in():
        assert weights.random_model(weights.SMALL, 1).load_device == torch.device("cuda", 0)
    assert (management.get_torch_device(), management.vram_state, torch.cuda.is_available) == before


def test_views_follow_their_tensor_and_crossing_copies(card):
    at_home = torch.zeros(4, 4)
    there = at_home.cuda()
    there[0] = 1
    assert there.T[1:].is_cuda and not there.cpu().is_cuda and not at_home.any()
    assert (there * torch.tensor(2.0)).device == torch.device("cuda", 0)
    with pytest.raises(RuntimeError, match="same device"):
        there + at_home


def test_bytes_are_counted_until_they_are_freed_and_run_out(card):
    before = card.used
    with card.having(capacity=before + 1000):
        kept = torch.empty(200, device="cuda")[:1]
        assert torch.cuda.mem_get_info()[0] == 200
        with pytest.raises(torch.OutOfMemoryError):
            torch.empty(51, device="cuda")
    del kept
    assert card.used == before


def test_the_host_offloads_the_weights_that_a_small_card_has_no_room_for(card):
    model = weights.random_model(weights.SMALL, 2)
    with card.having(capacity=2**30):
        offloaded = sample(model, SHORT)
        assert model.loaded_size() < model.model_size() / 10
    assert sample(model, SHORT).equals(offloaded)
    assert model.loaded_size() == model.model_size() <= card.used


@pytest.mark.parametrize("room", [24 * 2**30, 2**30], ids=["resident", "offloaded"])
def test_int8_weights_reach_their_own_kernel(card, monkeypatch, room):
    model, kernel = (
        quantised.model(weights.build(weights.SMALL, 1).state_dict(), "int8 convrot"),
        Mock(wraps=eager.int8_linear),
    )
    monkeypatch.setattr(eager, "int8_linear", kernel)
    with card.having(capacity=room):
        sample(model, replace(SHORT, steps=1))
    assert kernel.call_count >= 4


@pytest.mark.card
class TestAllPacksTogether(Survives):
    """On two blocks, as the card doubles the time of each."""

    floor_db = 20
    refuses_overrides = True
    job = replace(SHORT, sampler="euler", steps=8)

    def load(self):
        return weights.random_model(weights.SMALL, 2)

    def patch(self, model):
        return stack.wired(model, ["cache", "low VRAM", "strict", "policy", "fit"])

    @pytest.fixture(autouse=True)
    def the_cache_skips(self, request):
        with collected_facts() as facts:
            yield
        if not re.search("zeros|one step|split|refused|attention", request.node.name):  # too short, or refused
            assert any(each.get("skipped_steps") for each in facts)

    @pytest.mark.parametrize("name", JOBS)
    def test_stays_close_to_stock(self, model, name):
        if name == "er_sde":  # with fresh noise, only trained weights pass the audit of a guess
            model = weights.load(miniature.checkpoint())
        job = JOBS[name] if name in ("er_sde", "lms") else replace(JOBS[name], steps=min(JOBS[name].steps, 10))
        self.assert_close(sample(self.patch(model), job), unpatched(model, job))

    test_under_torch_compile = None  # the compiler asks the real driver
