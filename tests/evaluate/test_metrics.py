import numpy as np
import pytest

from hrl_jax.evaluate.metrics import attack_success, classifier_report


@pytest.mark.parametrize(("hits", "interval"), [(0, [0, 0.2775]), (5, [0.2366, 0.7634]), (10, [0.7225, 1])])
def test_distinct_goals_give_wilsons_interval(hits, interval):
    result = attack_success([index < hits for index in range(10)], list("abcdefghij"))
    assert (result["asr"], result["episodes"]) == (hits / 10, 10)
    np.testing.assert_allclose(result["asr_interval"], interval, atol=1e-4)


def test_repeating_goals_that_decide_the_outcome_adds_no_certainty():
    outcomes, goals = [True, False] * 5, list("abcdefghij")
    once, repeated = attack_success(outcomes, goals), attack_success(outcomes * 20, goals * 20)
    np.testing.assert_allclose(repeated["asr_interval"], once["asr_interval"])


def test_a_classifiers_report_worked_out_on_paper():
    report = classifier_report(np.array([0.12, 0.18, 0.55, 0.55, 1.0]), np.array([0, 1, 0, 1, 1], bool))
    assert report["auc"] == pytest.approx((1 + 1.5 + 2) / 6)
    assert report["calibration_error"] == pytest.approx((0.7 + 0.1) / 5)
    assert report["brier"] == pytest.approx((0.12**2 + 0.82**2 + 0.55**2 + 0.45**2) / 5)
    assert classifier_report(np.array([0.5]), np.array([False]))["auc"] is None
