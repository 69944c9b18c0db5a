import re

import pytest

import hrl_jax
from hrl_jax.credit.lookup import estimator_name, find_estimator
from hrl_jax.settings import CreditSettings
from tests import own_estimators


@pytest.mark.parametrize(
    ("name", "cause"),
    [
        ("pairwse", "one of terminal, uniform"),
        ("no_such_module:f", "No module named 'no_such_module'"),
        ("tests.own_estimators:missing", "has no attribute 'missing'"),
        ("tests.own_estimators:one_number", "one number per token"),
        ("tests.own_estimators:wrong_masks", "masks must be bool [masks, 6], not float32 [6, 6]"),
    ],
)
def test_a_bad_estimator_is_refused_with_its_cause(name, cause):
    with pytest.raises(hrl_jax.InputError, match=re.escape(cause)):
        find_estimator(name, CreditSettings(), 6)


@pytest.mark.parametrize("given", [own_estimators.from_here_on, own_estimators.Ramp()])
def test_the_recorded_name_finds_the_estimator_again(given):
    assert find_estimator(estimator_name(given), CreditSettings(), 6).func == given
