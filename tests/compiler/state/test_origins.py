"""Code that cannot say where it comes from is not trusted."""

import pytest

from ppl.compiler.state.origins import Origin, origin_of_native


@pytest.mark.parametrize("module", [None, property(lambda self: "torch"), "some_extension"])
def test_native_class_of_no_known_module_is_unvetted(module):
    assert origin_of_native(type("Function", (), {"__module__": module})) is Origin.UNVETTED
