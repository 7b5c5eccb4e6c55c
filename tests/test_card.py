"""The pretend card itself, and the survival suite on it."""

from dataclasses import replace

import pytest
import torch

from h3_kit import stack, weights
from h3_kit.card import plugged_in
from h3_kit.sampling import sample
from h3_kit.survival import SHORT, Survives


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


@pytest.fixture(scope="module")
def model():
    return weights.random_model(weights.SMALL, 2)


@pytest.mark.card
class TestAllPacksTogether(Survives):
    """On two blocks, as the card doubles the time of each."""

    floor_db = 20
    refuses_overrides = True
    job = replace(SHORT, sampler="euler", steps=6)

    def load(self):
        return weights.random_model(weights.SMALL, 2)

    def patch(self, model):
        return stack.wired(model, ["cache", "low VRAM", "strict", "policy"])

    test_under_torch_compile = None  # the compiler asks the real driver
