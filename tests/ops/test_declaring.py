"""One declaration makes one record in the registry."""

import pytest

from opforge.dispatch.declaring import declare
from opforge.dispatch.operators import OPERATORS


def test_a_name_keeps_its_first_operator():
    first = OPERATORS["aten::mm"]
    with pytest.raises(ValueError, match="aten::mm is declared twice"):
        declare("aten::mm")(lambda left, right: left)
    assert OPERATORS["aten::mm"] is first
