"""The nodes: schema and wiring."""

import json
from dataclasses import asdict
from typing import Any

import nodes as host_nodes
from comfy_api.latest import io

from ._common.node.extension import Pack
from ._common.node.legacy import Original
from ._common.node.report import Reporter
from ._common.node.schema import FOR_OLD_WORKFLOWS, MORE, check_widgets, reporting_schema
from .fit import MOST_LIMIT_GIB, STOP, WHEN_TOO_LARGE, apply_fit
from .policies.patch import apply_policy, load_with_policy
from .policies.policy import LAST_EPOCH, REPORT_ONLY, Policy
from .strategy import STRATEGIES, plan, summary
from .wiring import Wiring

VramPolicy = io.Custom("H3_T8_VRAM_POLICY")


def _policy_input() -> Any:
    return VramPolicy.Input("vram_policy", tooltip="From H3 Residency Strategy, or from the T8 pack's planners.")


class H3PacksFit(io.ComfyNode):
    @classmethod
    def define_schema(cls) -> io.Schema:
        return reporting_schema(
            node_id="H3PacksFit",
            display_name="H3 Fit",
            search_aliases=["memory", "oom", "out of memory", "vram", "longer clip"],
            description="Makes a MiniMax H3 clip fit in memory, with the fastest settings that fit. If memory runs "
            "out all the same, it saves more and goes on. There is nothing to set.",
            inputs=[
                io.Model.Input("model"),
                io.Float.Input(
                    "memory_limit_gib",
                    default=0.0,
                    min=0.0,
                    max=MOST_LIMIT_GIB,
                    step=0.000001,  # the front end rounds what is typed to this, and 0 is no limit
                    tooltip="The most memory that sampling may use, the model's weights included. Type a number to "
                    "leave room for other programs, or to try out a smaller card. At 0 there is no limit.",
                ),
                io.Combo.Input(
                    "when_too_large",
                    options=list(WHEN_TOO_LARGE),
                    default=STOP,
                    tooltip="What to do with a clip that is certain not to fit, or is over your limit. stop ends the "
                    "job before the first step, and says what would fit. try anyway runs it in the least memory.",
                ),
            ],
            outputs=[io.Model.Output()],
        )

    @classmethod
    def execute(cls, model: Any, memory_limit_gib: float = 0.0, when_too_large: str = STOP) -> io.NodeOutput:
        check_widgets(cls, locals())
        return io.NodeOutput(apply_fit(model, memory_limit_gib, when_too_large, Reporter.for_node(cls)))


class H3PacksResidencyStrategy(io.ComfyNode):
    @classmethod
    def define_schema(cls) -> io.Schema:
        return reporting_schema(
            node_id="H3PacksResidencyStrategy",
            display_name="H3 Residency Strategy",
            category=MORE,
            description="Says before sampling whether each stage of a MiniMax H3 job fits in VRAM and RAM, and makes "
            "a policy that reserves room for it. It changes nothing by itself.",
            inputs=[
                io.Combo.Input(
                    "strategy",
                    options=list(STRATEGIES),
                    default=REPORT_ONLY,
                    tooltip="How much VRAM the policy keeps free of the model's weights. report_only changes nothing. "
                    "minimum_memory keeps 6 GiB, balanced 4 GiB, faster 2 GiB, and auto what this clip needs.",
                ),
                io.Int.Input(
                    "policy_epoch",
                    default=0,
                    min=0,
                    max=LAST_EPOCH,
                    advanced=True,
                    tooltip="While another node applies the policy, change this number to make a new plan.",
                ),
                io.Model.Input("model", optional=True, tooltip="The model that goes to the guider, with all LoRAs."),
                io.Clip.Input("clip", optional=True, tooltip="H3's text encoder, to plan the text encoding."),
                io.Latent.Input("latent", optional=True, tooltip="The latent that goes to the sampler."),
                io.Conditioning.Input("conditioning", optional=True, tooltip="The prompt, with its references."),
                io.Vae.Input("vae", optional=True, tooltip="The video VAE, to plan the references and the decoding."),
            ],
            outputs=[
                VramPolicy.Output("vram_policy", tooltip="Takes effect only through H3 Apply Policy or a loader."),
                io.Float.Output("recommended_reserve_gib", tooltip="The VRAM that the strategy keeps free."),
                io.Boolean.Output("current_gate_pass", tooltip="Whether the job and the policy have their memory now."),
                io.String.Output("report_json", tooltip="Every figure, for scripts."),
            ],
            is_output_node=True,
        )

    @classmethod
    def fingerprint_inputs(cls, **_: Any) -> float | str:
        """NaN equals nothing, so the machine is read anew. That also runs all later nodes again, so not a policy's."""
        wiring = Wiring.queued()
        return repr(wiring) if wiring.policy_applied else float("nan")

    @classmethod
    def execute(
        cls,
        strategy: str = REPORT_ONLY,
        policy_epoch: int = 0,
        model: Any = None,
        clip: Any = None,
        latent: Any = None,
        conditioning: Any = None,
        vae: Any = None,
    ) -> io.NodeOutput:
        check_widgets(cls, locals())
        reporter = Reporter.for_node(cls)
        wiring = Wiring.of(cls.hidden.prompt if cls.hidden else None, reporter.node_id)  # an output node is given it
        report = plan(reporter.title, strategy, policy_epoch, model, clip, latent, conditioning, vae, wiring)
        reporter.show(summary(report))
        return io.NodeOutput(
            report["policy"],
            report["recommended_reserve_gib"],
            report["current_gate_pass"],
            json.dumps(report, indent=2, default=asdict),
        )


class H3PacksApplyPolicy(io.ComfyNode):
    @classmethod
    def define_schema(cls) -> io.Schema:
        return reporting_schema(
            node_id="H3PacksApplyPolicy",
            display_name="H3 Apply Policy",
            category=FOR_OLD_WORKFLOWS,
            description="Keeps as much VRAM free of weights as a policy asks for, while this MiniMax H3 model samples.",
            inputs=[io.Model.Input("model"), _policy_input()],
            outputs=[io.Model.Output()],
        )

    @classmethod
    def execute(cls, model: Any, vram_policy: Any) -> io.NodeOutput:
        return io.NodeOutput(apply_policy(model, Policy.read(vram_policy), Reporter.for_node(cls)))


class H3PacksPolicyLoader(io.ComfyNode):
    @classmethod
    def define_schema(cls) -> io.Schema:
        names, types = _loader_choices("unet_name"), _loader_choices("weight_dtype")
        return reporting_schema(
            node_id="H3PacksPolicyLoader",
            display_name="H3 Policy Loader",
            category=FOR_OLD_WORKFLOWS,
            description="Load Diffusion Model and H3 Apply Policy in one node.",
            inputs=[
                io.Combo.Input("unet_name", options=names, default=names[0] if names else ""),
                io.Combo.Input("weight_dtype", options=types, default="default", advanced=True),
                _policy_input(),
            ],
            outputs=[io.Model.Output()],
        )

    @classmethod
    def execute(cls, unet_name: str, weight_dtype: str = "default", vram_policy: Any = None) -> io.NodeOutput:
        check_widgets(cls, {"weight_dtype": weight_dtype})
        policy = Policy.read(vram_policy)

        def load() -> Any:
            return host_nodes.UNETLoader().load_unet(unet_name, weight_dtype)[0]

        return io.NodeOutput(load_with_policy(load, policy, Reporter.for_node(cls)))


def _loader_choices(name: str) -> list[str]:
    return list(host_nodes.UNETLoader.INPUT_TYPES()["required"][name][0])


ORIGINAL = Original(
    "MiniMaxH3ResidencyStrategyT8Advanced", sockets=["model", "clip"], widgets=["strategy", "policy_epoch"], outputs=4
)


def pack() -> Pack:
    return Pack(
        [H3PacksFit, H3PacksResidencyStrategy, H3PacksApplyPolicy, H3PacksPolicyLoader],
        {H3PacksResidencyStrategy: ORIGINAL},
    )
