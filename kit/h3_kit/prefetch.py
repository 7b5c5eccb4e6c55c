"""Run the host's own Dynamic VRAM queue on any device. Only the transfers, which need a GPU, are stood in for."""

from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from types import SimpleNamespace
from typing import Any
from unittest.mock import patch


@contextmanager
def dynamic_vram(model: Any) -> Iterator[tuple[Any, list[tuple[str, int]]]]:
    """A clone for which the host asks for prefetching, and a trace of ("fetch" | "run" | "release", block index)."""
    import comfy.memory_management
    import comfy.model_management
    import comfy.model_prefetch

    events: list[tuple[str, int]] = []

    def fetch(modules: list[Any], *_: Any, return_faulted: bool = False) -> Any:
        (module,) = modules
        events.append(("fetch", module._v))
        module._prefetch = {"signature": True}
        return (None, False) if return_faulted else None

    def ask_for_prefetch(executor: Any, x: Any, timestep: Any, context: Any, options: Any, **kwargs: Any) -> Any:
        return executor(x, timestep, context, {**options, "prefetch_dynamic_vbars": True}, **kwargs)

    # What the queue asks about the device, for the queue alone.
    gpu = {"NUM_STREAMS": 2, "is_device_cpu": lambda _: False, "device_supports_non_blocking": lambda _: True}
    seen_by_queue = SimpleNamespace(
        model_management=SimpleNamespace(
            **vars(comfy.model_management) | gpu | {"ensure_pin_registerable": lambda _: True}
        ),
        memory_management=comfy.memory_management,
        ops=SimpleNamespace(cast_modules_with_vbar=fetch),
    )
    with ExitStack() as stack:
        stack.enter_context(patch("comfy.model_prefetch.comfy", seen_by_queue))
        # Held to aimdo's real signature. It pins a weight when it is fetched, and must be told once to let go.
        unpin = stack.enter_context(patch("comfy_aimdo.model_vbar.vbar_unpin", autospec=True))
        unpin.side_effect = lambda allocation: events.append(("release", allocation))
        for index, block in enumerate(model.model.diffusion_model.blocks):
            # The queue streams modules that have a `_v`. q_norm is the one whose forward the block never calls.
            stack.enter_context(patch.object(block.attn.q_norm, "_v", index, create=True))
            stack.enter_context(
                block.adaln_proj.register_forward_pre_hook(lambda *_, i=index: events.append(("run", i)))
            )
        stack.callback(comfy.model_prefetch.cleanup_prefetch_queues)
        clone = model.clone()
        clone.add_wrapper_with_key("diffusion_model", "dynamic vram", ask_for_prefetch)
        yield clone, events
