"""The pretend card itself, the survival suite on it, and the run of every test that is marked for it."""

import subprocess
import sys
from dataclasses import replace

import pytest
import torch

from h3_kit import ROOT, stack, weights
from h3_kit.sampling import sample
from h3_kit.survival import SHORT, Survives


def test_the_tests_for_the_card_pass_on_it():
    """ComfyUI chooses its device as it starts, so they need a process of their own."""
    command = [sys.executable, "-m", "pytest", "--card", "--quiet", "-p", "no:cacheprovider"]
    done = subprocess.run(command, cwd=ROOT, capture_output=True, text=True)
    assert done.returncode == 0, done.stdout[-20_000:] + done.stderr[-2_000:]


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
