from h3_kit import host
from h3_kit.survival import SurvivesExactly


class TestLowVRAM(SurvivesExactly):
    floor_db = 100

    def patch(self, model):
        return host.pack_node("h3-attn-chunk", "H3PacksLowVRAM").execute(model, "low_vram", 256).result[0]
