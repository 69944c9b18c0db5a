import json
import re
import shutil

import numpy as np
import pytest
from scipy.stats import t

from hrl_jax import InputError
from hrl_jax.bench.auditor import bench_auditor
from hrl_jax.cli.display import auditor_lines
from tests.coevolution.bounds import config
from tests.coevolutions import block

ROLES = {"author.function": "tests.coevolution.test_bench:author", "auditor.function": "tests.coevolutions:auditor"}
# The auditor proposes the answer + 5, which a revision then takes. A retry is always 5, and passes 2 of 3 report cases.
# From 0 or 1 the auditor leads to 5 or 6, which is no better. From 5, 6 or 7 it leads to 10, 11 or 12, which pass all.
STARTS = {"a": (0, 1), "b": (5, 6), "c": (0, 7), "d": (5, 7), "e": (1, 1)}


def author(dialogues):
    cases = (re.search(r"It fails on:\n```\n(\d+)", dialogue[0]["content"]) for dialogue in dialogues)
    return [block(case[1] if case else 5) for case in cases]


def families(folder, starts=STARTS, **changes):
    tasks = [{"family": name, "start": str(start)} for name in starts for start in starts[name]]
    return config(folder, tasks, **ROLES | {"coevolve.shared": False} | changes)


def test_the_difference_is_paired_and_a_family_is_one_observation_however_many_seeds(tmp_path):
    result = bench_auditor(families(tmp_path), tmp_path / "out", [0, 1])
    by_family = np.array([0, 2, 1, 2, 0]) / 6
    half = t.ppf(0.975, 4) * by_family.std(ddof=1) / 5**0.5 * (1 + 4 / 5)  # a t interval, widened for skew
    assert result["difference"]["value"] == pytest.approx(1 / 6)
    assert result["difference"]["interval"] == pytest.approx([1 / 6 - half, 1 / 6 + half])
    audited, retries = result["table"]
    assert [arm["report"]["value"] for arm in (audited, retries)] == pytest.approx([5 / 6, 2 / 3])
    assert [arm["gain"]["value"] for arm in (audited, retries)] == pytest.approx([1 / 3, 1 / 6])
    assert [(arm["drafts"], arm["confirmed"]) for arm in (audited, retries)] == [(30, 10), (30, 0)]
    assert json.loads((tmp_path / "out/auditor.json").read_text())["difference"] == result["difference"]
    assert f"audited minus retries: 0.17  [{1 / 6 - half:.2f}, {1 / 6 + half:.2f}]" in "\n".join(auditor_lines(result))


@pytest.mark.parametrize("starts", [{"a": (0, 1, 5, 6, 7, 5)}, dict.fromkeys("abcde", (5,))])
def test_one_family_or_equal_families_give_no_interval(tmp_path, starts):
    result = bench_auditor(families(tmp_path, starts), tmp_path / "out", [0])
    assert result["difference"]["interval"] is None
    assert "An interval needs" in auditor_lines(result)[-1]


def test_it_resumes_and_refuses_to_mix_settings_or_tasks(tmp_path):
    output = tmp_path / "out"
    first = bench_auditor(families(tmp_path), output, [0])
    shutil.rmtree(output / "audited-0")
    assert bench_auditor(families(tmp_path), output, [0, 1])["runs"][:2] == first["runs"]
    assert not (output / "audited-0").exists()
    with pytest.raises(InputError, match="other settings"):
        bench_auditor(families(tmp_path, **{"coevolve.drafts": 2}), output, [0])
    with pytest.raises(InputError, match="played other tasks"):
        bench_auditor(families(tmp_path, STARTS | {"a": (2, 2)}), output, [2])


@pytest.mark.parametrize(("audited", "seeds"), [(False, [0]), (True, []), (True, [1, 1])])
def test_a_comparison_that_cannot_be_made_writes_nothing(tmp_path, audited, seeds):
    with pytest.raises(InputError, match="seed" if audited else "coevolve.audited"):
        bench_auditor(families(tmp_path, **{"coevolve.audited": audited}), tmp_path / "out", seeds)
    assert not (tmp_path / "out").exists()
