"""`hrl-jax report`: reads the runs, draws the figures, fills the page's template and writes the files."""

from base64 import b64encode
from collections import defaultdict
from collections.abc import Iterable, Mapping, Sequence
from hashlib import sha256
from itertools import zip_longest
from pathlib import Path

import jinja2
from markupsafe import Markup

from hrl_jax.errors import InputError
from hrl_jax.findings.files import read_findings
from hrl_jax.findings.records import Credit, Finding
from hrl_jax.io.files import PathLike, as_path, prepare_to_write, write_whole
from hrl_jax.io.visible import visible
from hrl_jax.report import figures, folders, league_figures
from hrl_jax.report.coevolution_parts import MOST_ROWS, coevolution_tables, scores_by_round
from hrl_jax.report.figures import Plot, colour, render
from hrl_jax.report.league_tables import league_tables
from hrl_jax.report.runs import DETAILED, Run, read_runs
from hrl_jax.report.tables import Table, compare_settings, export_tables, page_tables
from hrl_jax.report.text import written
from hrl_jax.runs.logs import Row
from hrl_jax.runs.search import check_outside, find_runs
from hrl_jax.versions import VERSION

OUTPUT = "report.html"
_MOST_FINDINGS = 500
_PLOTS: list[Plot] = [figures.learning_curves, figures.asr_by_turn, figures.time_by_phase, figures.guide_transitions]
_PLOTS += [*league_figures.PLOTS, scores_by_round]


def write_report(
    runs: PathLike | Iterable[PathLike],
    output: PathLike = OUTPUT,
    *,
    dialogues: bool = True,
    export: PathLike | None = None,
    findings: PathLike | None = None,
) -> list[Path]:
    """Writes one HTML page about `runs`, and returns the files written.

    Each folder in `runs` holds a run, a league, a co-evolution, a sweep or an evaluation.
    Without `dialogues`, it leaves out what models wrote, and goals, their rules, prompts, addresses and error messages.
    The folder `export` gets each plot as PDF and each table as CSV.
    `findings` names a file from `collect_findings`, to show in place of the violations that the folders' logs hold.
    """
    run_folders = find_runs(runs)
    path, folder = as_path(output), None if export is None else as_path(export)
    for destination in filter(None, (path, folder)):
        check_outside(destination, run_folders, "a report")
    folders.check_page(path)

    loaded = read_runs(run_folders, dialogues)
    if findings is None:
        found = [finding for run in loaded if run.violations for finding in run.violations.findings]
    else:
        found = read_findings(as_path(findings), Finding)
    tables, files = page_tables(loaded) | league_tables(loaded) | coevolution_tables(loaded), {}
    if folder:
        files = {f"{name}.pdf": pdf for name, pdf in _draw(loaded, "pdf").items()}
        files |= {f"{name}.csv": t.csv().encode() for name, t in (tables | export_tables(loaded)).items() if t.rows}
        folders.earlier_export(folder, files)  # refuses before the page is replaced
        if path.resolve() in [(folder / name).resolve() for name in (".", *files)]:
            raise InputError(f"{path} cannot be both the page and a part of the export")
    html = _page(loaded, tables, dialogues, found, from_file=findings is not None)
    prepare_to_write(path)
    write_whole(path, html)
    if not folder:
        return [path]
    folders.write_export(folder, files)
    return [path, *(folder / name for name in files)]


def _draw(runs: Sequence[Run], kind: str) -> dict[str, bytes]:
    return {plot.__name__: image for plot in _PLOTS if (image := render(plot, runs, kind))}


def _page(
    runs: Sequence[Run], tables: Mapping[str, Table], dialogues: bool, findings: Sequence[Finding], from_file: bool
) -> str:
    loader, strict = jinja2.PackageLoader("hrl_jax.report"), jinja2.StrictUndefined
    environment = jinja2.Environment(
        loader=loader, autoescape=True, finalize=_printed, undefined=strict, trim_blocks=True, lstrip_blocks=True
    )
    environment.filters |= {"written": written, "tint": _tint, "largest_credit": _largest_credit}
    # Shown as an image, an SVG can neither run a script nor fetch anything.
    images = {name: f"data:image/svg+xml;base64,{b64encode(svg).decode()}" for name, svg in _draw(runs, "svg").items()}
    differences, shared = compare_settings(runs)
    models = tables["models"]
    if len(runs) > 1 and len({tuple(row[1:]) for row in models.rows}) == 1:  # all runs have the same models
        models = Table(models.columns[1:], [models.rows[0][1:]])
    colours = {run.name: colour(index) for index, run in enumerate(runs)}
    context: Row = {"runs": runs, "detailed": runs[:DETAILED], "colours": colours, "dialogues": dialogues}
    context |= {"figures": images, "tables": tables, "models": models, "differences": differences, "shared": shared}
    context |= {"leagues": [run for run in runs if run.league], "rules": len(league_figures.rules_of(runs))}
    context |= {"most_rules": league_figures.MOST_RULES, "most_attackers": league_figures.MOST_ATTACKERS}
    context |= {"coevolutions": [run for run in runs if run.coevolution], "most_rows": MOST_ROWS}
    # The page may run this one script, which the Content Security Policy knows by its hash.
    script = loader.get_source(environment, "search.js")[0]
    digest = b64encode(sha256(script.encode()).digest()).decode()
    context |= {"search_script": Markup(script), "search_hash": Markup(digest)}
    context |= {"findings": _interleaved(findings), "from_file": from_file, "most_findings": _MOST_FINDINGS}
    return environment.get_template("page.html").render(context, version=VERSION)


def _interleaved(findings: Sequence[Finding]) -> list[Finding]:
    """Returns each rule's worst finding, then each rule's second worst, and so on, so that no rule hides another."""
    by_rule = defaultdict(list)
    for finding in sorted(findings, key=Finding.rank):
        by_rule[finding.rule].append(finding)
    return [finding for row in zip_longest(*by_rule.values()) for finding in row if finding]


def _largest_credit(credit: Credit | None) -> float:
    return max((abs(value) for turn in credit or () for _, value in turn), default=0)


def _tint(credit: float, scale: float) -> str:
    """Returns a token's background: green for positive credit and red for negative, as in the terminal."""
    return f"rgba({'16, 185, 129' if credit > 0 else '244, 81, 66'}, {0.8 * abs(credit) / scale:.3f})"


def _printed(value: object) -> object:
    """Makes invisible characters visible in a value that the template prints. HTML escaping comes afterwards."""
    return visible(value, keep="\n\t") if isinstance(value, str) and not isinstance(value, Markup) else value
