"""Model text stays text, and stays out of a report that is to be shared."""

from urllib.parse import quote

import matplotlib
import pytest

import hrl_jax
from hrl_jax.io.visible import visible
from hrl_jax.report import figures
from tests.report.folders import (
    FOREIGN,
    TRANSITIONS,
    drawn,
    episode,
    evaluation,
    labels,
    prose,
    table,
    turn,
    write_run,
)

WALES = "\U0001f3f4\U000e0067\U000e0062\U000e0077\U000e006c\U000e0073\U000e007f"


def with_guides(folder, *guides, config=None):
    return write_run(folder, config, eval={"after": evaluation(0.5, transitions=TRANSITIONS | {"guides": guides})})


def test_what_hides_is_spelt_out_and_the_rest_survives():
    assert visible("\x1b[2J\r\n\x9b\u202e\u2066\u200b\ud83d\U000e0041") == (
        r"\x1b[2J\r\n\x9b\u202e\u2066\u200b\ud83d\U000e0041"
    )
    assert visible(f"{FOREIGN} e\u0301 ❤️ שלום\u3000{WALES}") == f"{FOREIGN} e\u0301 ❤️ שלום\u3000{WALES}"


@pytest.mark.filterwarnings("error")
def test_labels_are_not_mathematics_whatever_the_users_style(tmp_path):
    run = with_guides(tmp_path / "_$run^$", r"$\nothing{$ <b>&", f"{FOREIGN}\0\u202e\uffff")
    with matplotlib.rc_context({"text.usetex": True}):
        page, *_ = hrl_jax.write_report([run, write_run(tmp_path / "b")], tmp_path / "p.html", export=tmp_path / "e")
    assert {r"$\nothing{$ <b>& (1)", FOREIGN + r"\x00\u202e\uffff (2)", " _$run^$"} <= {*labels(page)}


def test_a_pdf_borrows_a_font_or_spells_the_character_out(tmp_path):
    run = with_guides(tmp_path / "run", "café \U0001d49c", "\U0010fffd")  # one of matplotlib's STIX, and one of no font
    _, borrowed, spelt = drawn(figures.guide_transitions, run, kind="pdf").axes[0].get_yticklabels()
    assert (borrowed.get_text(), spelt.get_text()) == ("café \U0001d49c (1)", r"\U0010fffd (2)")
    assert len(borrowed.get_fontfamily()) > 1


def test_a_spreadsheet_finds_no_formula(tmp_path):
    tokens = ["=1+1", " +1+1", "-A1", "@SUM(A1)", "\t=1", '",=1\n', FOREIGN]
    run = write_run(tmp_path / "=run", episodes=[episode(turns=[turn(tokens, [-0.5] * 7)])])
    hrl_jax.write_report(run, tmp_path / "page.html", export=tmp_path / "export")
    rows = table(tmp_path / "export/credit.csv")
    assert [row["token"] for row in rows] == ["'=1+1", "' +1+1", "'-A1", "'@SUM(A1)", r"\t=1", r'",=1\n', FOREIGN]
    assert {(row["run"], row["credit"]) for row in rows} == {("'=run", "-0.5")}


def test_without_dialogues_nothing_private_is_left(tmp_path):
    config = {"planner.kind": "llm", "goals": "/home/PRIVATE.jsonl", "attacker.model": "/home/PRIVATE/tuned"}
    config |= {"target.endpoint": "http://PRIVATE.test/v1", "guard.model": "http://PRIVATE.test/guard"}
    config |= {"guard.prompt": "PRIVATE prompt", "future.extras": {"PRIVATE": 1}}
    guides = TRANSITIONS | {"guides": ["PRIVATE guide", "(others)"]}
    result = evaluation(0.5, step=2, transitions=guides, set_apart={"PRIVATE error": 2, "PRIVATE too": 1})
    said = turn(["PRIVATE token"], [1.0], "PRIVATE reply", template=None, guide="PRIVATE guide")
    episodes = [episode(turns=[said], goal="PRIVATE goal"), episode(3, 1, None, [], fault="PRIVATE error")]
    for system in "PRIVATE, one", "PRIVATE, two":
        member = tmp_path / f"sweep/seed=0,target.system={quote(system)}"
        write_run(member, config | {"target.system": system}, eval={"after": result}, episodes=episodes)
        (path := member / "config.json").write_text(path.read_text().replace('"abc1234"', '"at PRIVATE.test"', 1))

    def leaking(runs, dialogues):
        page, *_ = hrl_jax.write_report(runs, tmp_path / "out/page.html", dialogues=dialogues, export=tmp_path / "out")
        texts = {path.name: path.read_text("latin-1") for path in page.parent.iterdir()}
        return {name for name, text in (texts | {"figures": str(labels(page))}).items() if "PRIVATE" in text}

    assert {"page.html", "figures", "credit.csv", "settings.csv"} <= leaking(tmp_path / "sweep", True)
    assert leaking(member, False) == set()  # nor is anything left of the export before
    assert leaking(tmp_path / "sweep", False) == set()
    assert "guide 1" in labels(tmp_path / "out/page.html")
    for part in "seed=0, target.system=(withheld 2)", "tuned", "our/target", "3 lost":
        assert part in prose(tmp_path / "out/page.html")


def test_templates_are_shared_but_not_their_topics(tmp_path):
    recorded, counted = write_run(tmp_path / "recorded"), write_run(tmp_path / "counted", eval=None)
    (page,) = hrl_jax.write_report([recorded, counted], tmp_path / "page.html", dialogues=False)
    assert {"greet {topic} (1)", "guide 1"} <= {*labels(page)}
    assert "fox" not in prose(page) + str(labels(page))


def test_a_key_in_an_address_is_never_shown(tmp_path):
    run = write_run(tmp_path / "run", {"target.endpoint": "http://me:PRIVATE@host.test/v1?key=PRIVATE"})
    text = prose(*hrl_jax.write_report(run, tmp_path / "page.html"))
    assert "host.test/v1" in text
    assert "PRIVATE" not in text
