from dataclasses import replace

from h3_kit import host
from h3_kit.survival import SHORT, Survives


class TestLowVRAM(Survives):
    floor_db = 100
    job = replace(SHORT, steps=4)

    def patch(self, model):
        return host.pack_node("h3-attn-chunk", "H3PacksLowVRAM").execute(model, "low_vram", 256).result[0]
