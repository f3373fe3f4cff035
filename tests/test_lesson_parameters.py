"""A lesson's parameters are checked before anything runs."""

import pytest

from ctxlab.course import parameters, rot

LOCAL = "smollm3-3b"


def test_a_key_pasted_for_a_variables_name_is_not_shown():
    with pytest.raises(ValueError, match="name of an environment variable") as raised:
        parameters.key_in("sk-dummy-pasted")
    assert "sk-dummy" not in str(raised.value)


@pytest.mark.parametrize(
    "setting",
    [{"lengths": [250]}, {"lengths": 250}, {"lengths": ["1", "2"]}, {"documents": 0}, {"preset": "x"}],
)
def test_a_bad_design_is_refused_by_name(setting):
    with pytest.raises(ValueError, match=next(iter(setting))):
        rot.design(LOCAL, **setting)
