"""H3 Cache with every sampler that the host lists: the gain, or the reason that it gives for none."""

from collections.abc import Iterator
from functools import partial

from ..sampling import DUAL_CLOCK
from ..stack import wired
from ..summaries import collected
from . import Settings, device_name, table
from .fidelity import Clips, miniatures, pair
from .sweep import CLIPS, SHAPE

STEPS = 20


def run(settings: Settings) -> None:
    from comfy.samplers import SAMPLER_NAMES

    models, count = miniatures(settings), 1 if settings.quick else CLIPS
    cached = partial(wired, names=["cache"])

    def rows() -> Iterator[list[object]]:
        for sampler in ("euler", "lcm") if settings.quick else (*SAMPLER_NAMES, DUAL_CLOCK):
            # Without a negative prompt the cfg_pp samplers make no clip, even uncached.
            job = {"shape": SHAPE, "sampler": sampler, "cfg": 1.5 if "cfg_pp" in sampler else 1.0}
            # One clip shows a reason, which comes from the rehearsal and so is the same for all.
            with collected() as texts:
                first = Clips(next(iter(models.values())), 1, **job).contest(cached, STEPS)
            if not first.changed:
                opening, second = texts[-1].splitlines()[:2]
                yield [
                    sampler,
                    "none",
                    "–",
                    "–",
                    (second if second.startswith("Stood") else opening).partition(": ")[2],
                ]
                continue
            found = [Clips(m, count, **job).contest(cached, STEPS) for m in models.values()]
            worst = min(found, key=lambda contest: contest.lead)
            gain = STEPS / max(contest.cost for contest in found)
            yield [sampler, f"{gain:.2f}×", pair(worst.decibels), pair(worst.fewer_steps), ""]

    table(
        f"{STEPS} steps of simple, on {device_name()}, means of {count} clips. CFG is 1.5 for cfg_pp samplers. "
        "The gain is in evaluations. Each figure "
        f"is the worse of these weights: {', '.join(models)}.",
        ["Sampler", "Gain", "Video / audio dB", "Fewer steps", "Why none"],
        rows(),
    )
