"""H3 Resume in this process, where it would stand down for want of a queued prompt."""

from typing import Any

from h3_common.host.options import add_wrapper

from . import host
from .workflows.usual import node


def resuming(model: Any, job_name: object = "job", **settings: Any) -> Any:
    """With H3 Resume. Each run is a new prompt of one node, which holds `job_name` and the seed 7."""
    patched = host.pack_node("h3-cache", "H3PacksResume").execute(model, **settings).result[0]
    from comfy_execution.graph import DynamicPrompt
    from comfy_execution.progress import reset_progress_state
    from comfy_execution.utils import CurrentNodeContext

    def as_a_prompt(executor: Any, *args: Any, **kwargs: Any) -> Any:
        graph = {"sampler": node("KSampler", job_name=job_name, seed=7)}
        reset_progress_state("prompt", DynamicPrompt(graph))
        with CurrentNodeContext("prompt", "sampler"):
            return executor(*args, **kwargs)

    add_wrapper(patched.model_options["transformer_options"], "outer_sample", "prompt", as_a_prompt, outermost=True)
    return patched
