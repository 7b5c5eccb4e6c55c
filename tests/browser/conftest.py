import functools
from importlib.metadata import version

import pytest

from h3_kit import browser, host
from h3_kit.demo import serve


@pytest.fixture(scope="package")
def first_prompts():
    """What each front end had open once it had loaded."""
    return {}


@pytest.fixture(scope="package")  # and no longer, because Playwright holds this thread's event loop while it is open
def pages(live_server, first_prompts):
    """Opens each front end, "newest" or "oldest", once. The newest is opened at the address that the demo gives."""
    if browser.chromium() is None:
        pytest.skip("needs Chromium on PATH")
    server = live_server()
    with browser.launched() as chromium:

        @functools.cache
        def page(age):
            files = host.oldest_front_end() if age == "oldest" else None
            front_end = browser.new_page(chromium, server, files=files)
            server.request("/settings", {"Comfy.Workflow.Persist": True}).raise_for_status()
            front_end.visit(server.url if files else serve.address(server))
            wanted = host.OLDEST_FRONT_END if files else version("comfyui-frontend-package")
            assert front_end.page.evaluate("window.__COMFYUI_FRONTEND_VERSION__") == wanted
            if not files:
                front_end.page.wait_for_function("app.rootGraph.findNodesByType('H3PacksCache').length")
                first_prompts[age] = front_end.prompt()
            return front_end

        yield page


@pytest.fixture
def ui(request, pages):
    """A test may give it a front end and a kind of node, "classic" or "vue"."""
    age, kind = getattr(request, "param", "newest classic").split()
    with pages(age).without_script_errors() as front_end:
        front_end.set("Comfy.VueNodes.Enabled", kind == "vue")
        yield front_end
    front_end.clear()
