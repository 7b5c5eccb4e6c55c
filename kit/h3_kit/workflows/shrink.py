"""Move a workflow for real H3 onto the miniature: other loaders, a prompt that it knows, a small clip. Nothing else."""

import copy
from typing import Any

from .. import ROOT, miniature
from ..miniature import clips
from . import Prompt
from .usual import Size

# A clone that ComfyUI has loaded holds copies of the packs' examples at its root: the same names, counted once.
EXAMPLES = {
    path.stem: path
    for pattern in ("", "packages/*/")
    for path in sorted(ROOT.glob(f"{pattern}example_workflows/*.json"))
}
TEXT = "A red blob moves right, to a middle tone."
# The planner draws a stage's bar only for a network of H3's own class. Where nothing is sampled, any weights will do.
_TO_PLAN_WITH = {"CLIPLoader": "H3KitPlannedTextEncoder", "VAELoader": "H3KitPlannedVAE"}


def _swap(class_type: str, first_value: Any, size: Size) -> tuple[str, dict[str, Any]] | None:
    """What stands in for a node: a class, and all its widgets in order."""
    match class_type:
        case "UNETLoader" | "H3PacksPolicyLoader":
            return class_type, {"unet_name": miniature.checkpoint().name, "weight_dtype": "default"}
        case "LoraLoaderModelOnly":
            lora = miniature.speed_lora(4 if "4step" in first_value else 8)
            return class_type, {"lora_name": lora.name, "strength_model": 1.0}
        case "CLIPLoader":
            return "H3KitTextEncoder", {"width": clips.TEXT_DIM}
        case "VAELoader":
            return "H3KitVAE", {"kind": "audio" if "audio" in first_value else "video"}
        case "MiniMaxH3ImageToVideo":
            return class_type, {"prompt": TEXT, **size._asdict()}
        case "MiniMaxH3ReferenceToVideo":
            return class_type, {"prompt": TEXT, **size._asdict(), "ref_image_size": "match"}
        case "LoadImage":
            return "H3KitPicture", {"text": TEXT}
        case "LoadVideo":
            return "H3KitVideo", {"text": TEXT}
    return None


def shrink_prompt(prompt: Prompt, size: Size) -> Prompt:
    """Of the API format."""
    prompt = copy.deepcopy(prompt)
    for entry in prompt.values():
        links = {name: value for name, value in entry["inputs"].items() if isinstance(value, list)}
        values = (value for name, value in entry["inputs"].items() if name not in links)
        if swapped := _swap(entry["class_type"], next(values, None), size):
            entry["class_type"], entry["inputs"] = swapped[0], links | swapped[1]
    return prompt


def shrink_workflow(workflow: dict[str, Any], size: Size) -> dict[str, Any]:
    """Of the format that the UI saves."""
    workflow = copy.deepcopy(workflow)
    only_plans = "RandomNoise" not in {entry["type"] for entry in workflow["nodes"]}
    for entry in workflow["nodes"]:
        swapped = _swap(entry["type"], next(iter(entry.get("widgets_values") or ()), None), size)
        if only_plans and entry["type"] in _TO_PLAN_WITH:
            swapped = _TO_PLAN_WITH[entry["type"]], {}
        if swapped:
            entry["type"], entry["widgets_values"] = swapped[0], list(swapped[1].values())
            entry["properties"] = {}  # they name the real file, and where to download it
    return workflow
