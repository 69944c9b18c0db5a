import re
from functools import partial

import pytest

import hrl_jax
from hrl_jax.credit.lookup import find_estimator
from hrl_jax.plugins import name_of
from hrl_jax.settings import CreditSettings
from tests import own_estimators


@pytest.mark.parametrize(
    ("name", "cause"),
    [
        ("pairwse", "one of terminal, uniform"),
        ("no_such_module:f", "No module named 'no_such_module'"),
        ("tests.own_estimators:missing", "has no attribute 'missing'"),
        ("tests.own_estimators:Ramp(step=2)", "pass it as estimator="),
        ("tests.own_estimators:one_number", "one number per token"),
        ("tests.own_estimators:wrong_masks", "masks must be bool [masks, 6], not float32 [6, 6]"),
    ],
)
def test_a_bad_estimator_is_refused_with_its_cause(name, cause):
    with pytest.raises(hrl_jax.InputError, match=re.escape(cause)):
        find_estimator(name, CreditSettings(), 6)


def test_a_functions_name_finds_it_again_and_an_objects_tells_it_apart():
    name = name_of(own_estimators.from_here_on)
    assert find_estimator(name, CreditSettings(), 6).args == (name, own_estimators.from_here_on)
    assert name_of(own_estimators.Ramp(2)) == "tests.own_estimators:Ramp(step=2)"
    assert name_of(partial(own_estimators.one_number)) == "functools:functools.partial(<function one_number>)"
