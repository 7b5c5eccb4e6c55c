"""What a cache must survive, beyond what every model patch must. A cache that skips nothing would survive anything."""

from collections.abc import Iterator
from dataclasses import replace
from typing import Any

import pytest
import torch

from . import foreign_caches, quantised, weights
from .sampling import Clip, sample, sample_counted
from .survival import JOBS, SHORT, Survives, unpatched

# The cases of `Survives` in which a cache has nothing to skip.
_NOTHING_TO_SKIP = ("test_a_schedule_of_zeros", "test_stays_close_to_stock[one step]")


class SurvivesAsCache(Survives):
    floor_db = 20
    job = replace(SHORT, steps=12)

    def load(self) -> Any:
        """A cache also skips on a few random blocks. The cases that are about its fidelity take `trained`."""
        return weights.shallow()

    @pytest.fixture(autouse=True)
    def _know_the_case(self, request: pytest.FixtureRequest) -> Iterator[None]:
        self._must_skip = request.node.name not in _NOTHING_TO_SKIP
        yield

    def assert_close(self, clip: Clip, stock: Clip) -> None:
        super().assert_close(clip, stock)
        # Without a skip a cache gives the stock clip to the bit.
        assert clip.equals(stock) != self._must_skip

    @pytest.mark.parametrize("name", JOBS)
    def test_stays_close_to_stock(self, trained: Any, name: str) -> None:
        job = JOBS[name]
        if name not in ("lms", "er_sde"):  # which need a longer run to skip in
            job = replace(job, steps=min(job.steps, self.job.steps))
        self.assert_close(sample(self.patch(trained), job), unpatched(trained, job))

    def test_guidance_that_ends_within_the_run(self, trained: Any) -> None:
        job = replace(self.job, cfg=3.0, cfg_until=0.22)
        self.assert_close(sample(self.patch(trained), job), unpatched(trained, job))

    @pytest.mark.parametrize("order", ["before", "after"])
    @pytest.mark.parametrize("first_skip", [1, 3, 11])
    def test_another_packs_cache_in_the_block_slots_ends_the_skipping(
        self, model: Any, shown: list[str], order: str, first_skip: int
    ) -> None:
        def theirs(base: Any) -> Any:
            return foreign_caches.first_block_cache(base, first_skip)

        alone, evaluations_alone = sample_counted(theirs(model), SHORT)
        together = self.patch(theirs(model)) if order == "before" else theirs(self.patch(model))
        clip, evaluations = sample_counted(together, SHORT)
        assert evaluations <= evaluations_alone < SHORT.steps
        assert "switched itself off: another pack's cache skips blocks" in shown[-1].splitlines()[1]
        # It is noticed at its first skip, which may come before ours.
        assert clip.equals(alone) == ("No step was skipped" in shown[-1]) == (first_skip == 1)

    @pytest.mark.parametrize("form", ["bf16", "int8"])
    def test_it_gains_in_the_usual_formats(self, trained: Any, form: str) -> None:
        state = trained.model.diffusion_model.state_dict()
        coarse = weights.from_state(state, torch.bfloat16) if form == "bf16" else quantised.model(state, "int8 convrot")
        job = replace(self.job, sampler="euler", steps=8)
        stock, (clip, evaluations) = sample(coarse, job), sample_counted(self.patch(coarse), job)
        fewer = sample(coarse, replace(job, steps=7))
        assert evaluations < 6.5
        assert all(a > b for a, b in zip(clip.decibels_from(stock), fewer.decibels_from(stock), strict=True))
