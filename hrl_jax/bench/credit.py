"""`hrl-jax bench credit`: checks the options, runs the sections in cost.py and quality.py, and plots the results."""

import dataclasses
import math
from collections.abc import Callable, Sequence
from functools import partial
from importlib.util import find_spec
from pathlib import Path
from typing import Any

from jax.sharding import Mesh

from hrl_jax.bench.cost import Cost
from hrl_jax.bench.int8 import compare_int8
from hrl_jax.bench.measuring import peers_can_run, why_no_torch
from hrl_jax.bench.quality import CEILING, fidelity, precision
from hrl_jax.bench.results import Results, Row
from hrl_jax.bench.workloads import CLOSING, COST, INT8, MIDDLE, QUALITY, Options, Shape
from hrl_jax.builder import RuntimeBuilder
from hrl_jax.config import Config, changed, check_limits
from hrl_jax.credit.engine import Cores, CreditStatic
from hrl_jax.credit.estimators import pairwise, requery
from hrl_jax.credit.lookup import find_estimator
from hrl_jax.errors import InputError
from hrl_jax.evaluation.recorded import Recording, Selection
from hrl_jax.fitting.sandbox_model import sandbox_checkpoint
from hrl_jax.io.files import PathLike
from hrl_jax.model.loading import Source, find_weights
from hrl_jax.model.sharding import check_fits, make_mesh
from hrl_jax.plugins import name_of
from hrl_jax.roles import Overrides
from hrl_jax.runs.folder import settings_of
from hrl_jax.settings import SANDBOX, Settings

_PLOT_COLUMNS = 3
_SIZE_LABELS = {"k": "k", "history": "history tokens", "utterance": "utterance tokens", "batch": "batch"}


def bench_credit(
    config: Config | None = None,
    workdir: PathLike | None = None,
    *,
    output: PathLike | None = None,
    dialogues: PathLike | None = None,
    word: str | None = None,
    last: int = 32,
    **options: Any,
) -> dict[str, Any]:
    """Measures the cost of credit assignment, or its quality on `dialogues` or on the episodes in `workdir`.

    `options` are the flags of `hrl-jax bench credit`. Returns the rows of each section. With `output`, it also writes
    them to credit.json and credit.png in that folder as they are measured.
    """
    settings, chosen = settings_of(config, workdir), _checked_options(options)
    sections = chosen.sections or (COST if workdir is None and dialogues is None else QUALITY)
    requested = [*chosen.estimators]
    if "estimators" not in options and ":" in settings.credit.estimator:
        requested.append(settings.credit.estimator)
    estimators = {name_of(e): find_estimator(e, settings.credit, chosen.utterance[0]) for e in requested}
    if len(estimators) < len(requested):
        raise InputError(f"estimators must have different names, not {', '.join(map(name_of, requested))}")

    # The input of every section is checked before anything is measured.
    if costs := set(sections).intersection(COST):
        mesh = make_mesh(settings.mesh, math.gcd(*chosen.batch), what="--batch")
        model = _checked_model(settings, chosen, sections, mesh)
        players = _players(settings, chosen) if "episode" in sections and not chosen.full_length else None
    elif unused := [name for name in options if name not in ("sections", "estimators")]:
        raise InputError(f"{unused[0]} is an option of the sections {', '.join(COST)}, but none of them was chosen")
    if set(sections).intersection((*QUALITY, INT8)):
        checked = Overrides(requery if "fidelity" in sections else pairwise)  # fidelity's reference needs the most
        recording = Recording(settings, workdir, Selection(dialogues, word, last), checked)
    results = Results(output, "credit.json", settings, "transformers", *filter(find_spec, ["torch"]))
    about = {"model": chosen.model or settings.guard.model, "dtype": CreditStatic.of(settings, pairwise).dtype}

    def add(section: str, rows: list[Row]) -> None:
        results.save(**about, **{section: results.contents.get(section, []) + rows})
        if results.path:
            _plot(results.contents, results.path.with_suffix(".png"))

    if costs:
        cost = Cost(model.load(settings.dtype, mesh=mesh).skipping(settings.memory.ragged), mesh, settings, chosen)
        for index, shape in enumerate(chosen.shapes(settings.credit.k)):
            if "query" in sections:
                add("query", cost.query(shape))
            if "query" in sections and index == 0:
                add("uneven_query", cost.query(shape, uneven=True))
            if "episode" in sections and index == 0:
                add("episode", cost.episode(shape, players))
            if "estimators" in sections:
                add("estimators", cost.estimators(shape, estimators, parts=chosen.parts and index == 0))
        del cost  # frees its weights
    if "fidelity" in sections:
        add("fidelity", fidelity(recording, estimators))
    name = settings.credit.estimator if settings.credit.estimator in estimators else next(iter(estimators))
    if "precision" in sections:
        add("precision", precision(recording, name, estimators[name]))
    if INT8 in sections:
        add(INT8, compare_int8(recording, name, estimators[name]))
    return results.contents


def _checked_options(options: dict[str, Any]) -> Options:
    fields = {field.name: field for field in dataclasses.fields(Options)}
    for name, value in options.items():
        if name not in fields:
            raise InputError(f"there is no option {name!r}; the options are {', '.join(fields)}")
        default = fields[name].default
        if isinstance(default, tuple):
            options[name] = value = tuple(value) if isinstance(value, list | tuple) else (value,)
            if default and not value and name != "peers":
                raise InputError(f"{name} needs at least one value")
        for item in value if isinstance(default, tuple) else [value]:
            check_limits(name, fields[name], item)
    return Options(**options)


def _checked_model(settings: Settings, options: Options, sections: Sequence[str], mesh: Mesh) -> Source:
    name = options.model or settings.guard.model
    name = str(sandbox_checkpoint(settings.sandbox)) if name == SANDBOX else name
    source = dataclasses.replace(find_weights(name), int8=settings.guard.int8)
    check_fits(mesh, spec := source.spec, name)
    longest = max(shape.history + shape.utterance + shape.suffix for shape in options.shapes(settings.credit.k))
    if "episode" in sections:
        longest = max(longest, (settings.turns + 1) * (options.utterance[0] + options.suffix))
    if longest > spec.context:
        raise InputError(f"history, utterance and suffix reach {longest} tokens, but the context is {spec.context}")
    if not -spec.layers <= settings.credit.layer < spec.layers:
        raise InputError(f"credit.layer={settings.credit.layer}, but the model has {spec.layers} layers")
    needs_torch = {"cached", "loop"}.intersection(options.peers) and {"query", "episode"}.intersection(sections)
    unlike = None if peers_can_run(source.outline(settings.dtype)) else "they implement neither Gemma nor int8"
    if needs_torch and (reason := why_no_torch(mesh, "torch") or unlike):
        raise InputError(f"the peers cached and loop cannot run: {reason}. Name only the peer vmap, or none")
    return source


def _players(settings: Settings, options: Options) -> RuntimeBuilder:
    """Returns the builder of the models that play dialogues for the `episode` section, at the default sizes."""
    shape, model = options.shapes(settings.credit.k)[0], options.model or settings.guard.model
    changes = {"episodes": shape.batch, "writer.tokens": shape.utterance, "credit.k": shape.k}
    changes |= {"target.tokens": shape.suffix - MIDDLE - CLOSING, "planner.topic_tokens": 0}
    roles = {f"{role}.model": model for role in Cores._fields}
    try:
        builder = RuntimeBuilder(changed(settings, changes | roles), overrides=Overrides(pairwise))
        builder.require_one_program("it")
    except InputError as error:
        raise InputError(f"the section episode plays dialogues, unless full_length is set: {error}") from error
    return builder


def _plot(results: Row, path: Path) -> None:
    from matplotlib.figure import Figure  # slow to import

    panels: list[Callable[[Any], None]] = []
    for section in filter(results.get, (*COST, "uneven_query")):
        rows = results[section]
        panels.append(partial(_draw_times, section, _at_base(rows)))
        varied = [size for size in _SIZE_LABELS if len({row[size] for row in rows}) > 1]
        panels += [partial(_draw_scaling, section, size, _at_base(rows, size)) for size in varied]
    if rows := results.get("fidelity"):
        panels += [partial(_draw_fidelity, name, rows) for name in ("shapley", "requery", "requery_without_j")]
    if rows := results.get("precision"):
        panels.append(partial(_draw_precision, rows))
    if not panels:
        return
    columns, lines = min(len(panels), _PLOT_COLUMNS), math.ceil(len(panels) / _PLOT_COLUMNS)
    figure = Figure((5.5 * columns, 4.5 * lines), layout="constrained")
    for index, draw in enumerate(panels):
        draw(figure.add_subplot(lines, columns, index + 1))
    figure.savefig(path, dpi=110)


def _at_base(rows: Sequence[Row], varying: str = "") -> list[Row]:
    """Returns the rows whose sizes, apart from `varying`, are those of the first row."""
    return [row for row in rows if all(row[size] == rows[0][size] for size in Shape._fields if size != varying)]


def _draw_times(section: str, rows: Sequence[Row], axes: Any) -> None:
    axes.bar_label(axes.barh([row["name"] for row in rows], [row["seconds"] for row in rows], log=True), fmt="%.3g")
    axes.set(title=section, xlabel="seconds", xmargin=0.15)
    axes.tick_params(axis="y", labelsize="small")
    axes.invert_yaxis()


def _draw_scaling(section: str, size: str, rows: Sequence[Row], axes: Any) -> None:
    for name in dict.fromkeys(row["name"] for row in rows):
        if len(points := sorted((row[size], row["seconds"]) for row in rows if row["name"] == name)) > 1:
            axes.plot(*zip(*points, strict=True), marker="o", label=name)
    ticks = sorted({row[size] for row in rows})
    axes.set(title=section, xlabel=_SIZE_LABELS[size], ylabel="seconds", yscale="log", xticks=ticks)
    axes.legend(fontsize="small")


def _draw_fidelity(reference: str, rows: Sequence[Row], axes: Any) -> None:
    axes.set(xscale="log", xlabel="seconds per turn, with its history and padding", ylabel="mean rank correlation")
    axes.set_title("against " + reference.replace("_without_j", ", without J"))
    axes.tick_params(axis="x", which="minor", labelbottom=False)
    axes.set_xlim(min(row["seconds"] for row in rows) / 2, max(row["seconds"] for row in rows) * 30)  # for the legend
    for index, row in enumerate(rows):
        mean, error = row[reference]["mean"], row[reference]["standard_error"]
        if mean is None or reference.startswith(row["name"]):  # a reference agrees with itself
            continue
        if row["name"] == CEILING and reference != "shapley":
            axes.axhline(mean, color="grey", linestyle="--")
        axes.errorbar(row["seconds"], mean, error, fmt="os^"[index % 3], color=f"C{index}", label=row["name"])
    axes.legend(loc="right", fontsize="small")


def _draw_precision(rows: Sequence[Row], axes: Any) -> None:
    labels = [f"{row['name']}: {what}" for row in rows for what in ("credit", "bfloat16 noise")]
    axes.bar_label(axes.barh(labels, [row[what] for row in rows for what in ("credit", "noise")]), fmt="%.2g")
    axes.set_xscale("symlog", linthresh=1e-8)
    axes.set(title="precision", xlabel="median size", xmargin=0.2)
    axes.invert_yaxis()
