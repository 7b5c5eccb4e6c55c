from h3_kit import host
from h3_kit.cache_survival import SurvivesAsCache
from h3_kit.survival import Survives


class TestForecast(SurvivesAsCache):
    def patch(self, model):
        return host.pack_node("h3-cache", "H3PacksCache").execute(model).result[0]


class TestHold:
    """`hold` is not the default and promises no fidelity, but it must leave nothing behind either."""

    job, floor_db, assert_close, load = SurvivesAsCache.job, 10, Survives.assert_close, SurvivesAsCache.load
    model = SurvivesAsCache.model
    test_the_input_model_stays_stock = Survives.test_the_input_model_stays_stock
    test_nothing_outlives_a_run = Survives.test_nothing_outlives_a_run
    test_under_torch_compile = Survives.test_under_torch_compile

    def patch(self, model):
        return host.pack_node("h3-cache", "H3PacksCache").execute(model, reuse="hold", reuse_threshold=0.3).result[0]
