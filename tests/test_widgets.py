"""A script skips the server's check of a prompt, so each node must refuse what its own schema does not allow."""

import math
from inspect import signature

import pytest

from h3_kit import host
from h3_kit.server import PACKS

LOADED = {node_id: node for pack in PACKS for node_id, node in host.load_nodes(pack).items()}
WIDGETS = {
    f"{node_id}.{widget.id}": (node, widget)
    for node_id, node in LOADED.items()
    if node_id.startswith("H3Packs")
    for widget in node.define_schema().inputs
    if widget.get_io_type() in ("INT", "FLOAT", "COMBO")
}
del WIDGETS["H3PacksPolicyLoader.unet_name"]  # The host's loader looks for the file.


def wrong_values(widget):
    if widget.get_io_type() == "COMBO":
        return [math.nan, "", "none of these", True, None, widget.options[:1]]
    beyond = [widget.min - 1, widget.max + 1]
    if widget.get_io_type() == "INT":
        return [math.nan, str(widget.min), True, None, *beyond, widget.min + 0.5]
    return [math.nan, str(widget.min), True, None, *beyond, widget.min - 0.001, widget.max + 0.001]


def what_is_allowed(widget):
    if widget.get_io_type() == "COMBO":
        return f"Choose one of: {', '.join(widget.options)}."
    return f"{'whole number' if widget.get_io_type() == 'INT' else 'a number'} from {widget.min:.10g} to "


@pytest.mark.parametrize("name", WIDGETS)
def test_a_wrong_value_is_refused_with_its_widgets_name_and_what_is_allowed(name):
    node, widget = WIDGETS[name]
    required = {key: None for key, each in signature(node.execute).parameters.items() if each.default is each.empty}
    for value in wrong_values(widget):
        with pytest.raises(ValueError, match=f"^{widget.id} is ") as refusal:
            node.execute(**required | {widget.id: value})
        assert what_is_allowed(widget) in str(refusal.value)
