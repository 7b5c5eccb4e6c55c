"""H3 Fit, the planner and the policy agree, and advise only what the plan shows to help."""

import re

import comfy.model_management as management
import pytest

from h3_kit import codecs, real_size
from h3_kit.bench.residency import applied, fitted, plan
from h3_kit.real_size import GIB, card, shape, start
from h3_kit.sampling import Job

JOB = Job(shape=shape(1344, 768, 124))
pytestmark = pytest.mark.usefixtures("with_chunking")


@pytest.fixture(scope="module")
def real():
    return real_size.model()


@pytest.fixture
def vae(real, monkeypatch):
    """On the card, with the weights of the real one."""
    made = codecs.video_vae()
    monkeypatch.setattr(made, "device", real.load_device)
    made.patcher.load_device, made.patcher.size = real.load_device, 5 * GIB
    return made


def opening(shown, title):
    return next(text.partition("] ")[2] for text in shown if text.startswith(f"[{title}]")).splitlines()[:2]


@pytest.mark.parametrize(("limit", "verdict"), [(0, "Fits in 24"), (4, "Fits in the limit"), (1.5, "Does not fit")])
def test_all_three_nodes_give_one_verdict_and_one_remedy(real, node, shown, limit, verdict):
    model = fitted(applied(real, node.execute().result[0]), limit * GIB, "try anyway")
    with card(24):
        start(model, JOB)
        remedies = plan(model, JOB, "report_only")["fit"]["remedies"]
    said = [opening(shown, title) for title in ("H3 Fit", "H3 Apply Policy")]
    said.append(shown[-1].partition("] ")[2].splitlines()[:2])
    assert said[2][0].startswith(verdict)
    assert all(first.startswith(said[2][0]) for first, _ in said)
    assert all(remedy in second for _, second in said for remedy in remedies[:2])
    assert bool(remedies) == (verdict == "Does not fit")


def test_a_limit_holds_for_sampling_alone_and_the_planner_says_what_a_card_of_that_size_would_lack(real, vae, shown):
    limited, job = fitted(real, 2.5 * GIB), Job(shape=shape(3840, 2176, 5))
    vae.first_stage_model.decoder.transformer_blocks[0].ff.w2.in_features = 2**17  # a hungry decoder
    with card(24):
        start(limited, job)
        report = plan(limited, job, vae=vae)
    assert opening(shown, "H3 Fit")[0] == opening(shown, "H3 Residency Strategy")[0]
    assert report["fit"]["fits"]
    assert any("On a device of that size, video decoding would be short" in note for note in report["notes"])


def test_where_a_decoders_weights_alone_are_too_large_no_other_advice_is_given(real, vae):
    vae.patcher.size = 30 * GIB
    with card(24, dynamic=False):
        management.vram_state = management.VRAMState.HIGH_VRAM  # which the card puts back
        report = plan(real, Job(shape=shape(64, 64, 5)), "report_only", vae=vae)
    assert report["fit"]["failing_stage"] == "video_decoding"
    assert report["fit"]["remedies"] == ["load the video VAE in a smaller format, as its weights alone take 30.0 GiB"]


@pytest.mark.parametrize(("held", "advised"), [(0, False), (20, True), (0.1, False)])
def test_closing_programs_is_advised_only_where_they_hold_enough(real, held, advised):
    total = 24 if advised else 4
    with card(total):
        management.get_free_memory = lambda *_: int((total - held) * GIB)  # which the card puts back
        remedies = " ".join(plan(real, JOB, "report_only")["fit"]["remedies"])
    assert "add H3 Fit" in remedies
    assert ("close other programs, which hold 20.0 GiB of VRAM" in remedies) == advised
    assert ("programs" in remedies or "free" in remedies) == advised


def test_the_size_that_is_advised_is_the_largest_that_fits(real):
    with card(4):
        remedies = " ".join(plan(real, JOB, "report_only")["fit"]["remedies"])
        width, height = map(int, re.search(r"width and height to (\d+)×(\d+)", remedies).groups())
        fits = [plan(real, Job(shape=shape(width + n, height + n, 124)))["fit"]["fits"] for n in (0, 32)]
    assert fits == [True, False]


def test_the_ram_that_is_to_be_freed_is_enough(real, vae):
    def fit(ram_gib):
        with card(24, ram_gib=ram_gib):
            return plan(real, JOB, vae=vae)["fit"]

    more = float(re.search(r"free ([\d.]+) GiB of system RAM", " ".join(fit(0.25)["remedies"]))[1])
    assert (fit(0.25 + more)["fits"], fit(0.25 + more - 0.2)["fits"]) == (True, False)


@pytest.mark.parametrize("failing", ["the driver", "the model", "the decoder"])
def test_an_errors_text_stays_in_the_report_and_out_of_every_summary(real, vae, node, shown, monkeypatch, failing):
    def fail(*_, **__):
        raise RuntimeError("(in /home/someone): lost")

    model = fitted(applied(real, node.execute("faster").result[0]))
    with card(24), monkeypatch.context() as patched:
        places = {
            "the driver": (management, "get_total_memory"),
            "the model": (real.model, "memory_required"),
            "the decoder": (vae, "memory_used_decode"),
        }
        patched.setattr(*places[failing], fail)
        start(model, JOB)
        assert "/home/someone" in str(plan(model, JOB, vae=vae))
    assert not [text for text in shown if "someone" in text]
