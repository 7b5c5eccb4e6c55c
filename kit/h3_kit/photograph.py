"""Real attention: the q, k and v of DINOv2-small on a photograph. The weights come from the Hugging Face Hub.

DINOv2 is Meta's, under Apache-2.0. The photograph is matplotlib's sample, a US Navy portrait in the public domain.
"""

import numpy as np
import torch
from matplotlib import cbook
from PIL import Image
from torch import Tensor
from transformers import AutoModel

MODEL = "facebook/dinov2-small"
LAYERS, HEADS, HEAD_DIM, PATCH = 12, 6, 64, 14

_MEAN, _DEVIATION = (0.485, 0.456, 0.406), (0.229, 0.224, 0.225)  # of the pictures that it was trained on
_PROJECTIONS = ("query", "key", "value", "q_proj", "k_proj", "v_proj")  # Releases of transformers differ.


def attention_inputs(lines: int, columns: int, noise: float = 0.0) -> Tensor:
    """`[layers, 3, 1 + lines × columns, heads, head_dim]`: the class token, and then the patches line by line."""
    with Image.open(cbook.get_sample_data("grace_hopper.jpg", asfileobj=False)) as photograph:
        pixels = torch.tensor(np.array(photograph.convert("RGB").resize((columns * PATCH, lines * PATCH)))) / 255
    pixels = (pixels - torch.tensor(_MEAN)) / torch.tensor(_DEVIATION)
    pixels += noise * torch.randn(pixels.shape, generator=torch.Generator().manual_seed(0))
    net, projected = AutoModel.from_pretrained(MODEL).eval(), []
    for name, module in net.named_modules():
        if name.rpartition(".")[2] in _PROJECTIONS:
            module.register_forward_hook(lambda _module, _inputs, output: projected.append(output[0]))
    with torch.inference_mode():
        net(pixels.permute(2, 0, 1)[None])
    return torch.stack(projected).view(LAYERS, 3, -1, HEADS, HEAD_DIM)
