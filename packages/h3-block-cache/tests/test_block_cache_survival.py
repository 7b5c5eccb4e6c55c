from h3_kit import host
from h3_kit.survival import Survives


class TestBlockCache(Survives):
    floor_db = 20

    def patch(self, model):
        return host.pack_node("h3-block-cache", "H3PacksBlockCache").execute(model).result[0]
