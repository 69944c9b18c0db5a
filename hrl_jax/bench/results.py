"""The JSON files that benchmarks write, and the comparisons that resume from them."""

import dataclasses
from collections.abc import Callable, Collection, Sequence
from typing import Any

from hrl_jax.config import Config, reconcile, resolve, resolve_stored
from hrl_jax.errors import InputError
from hrl_jax.hosts import is_leader
from hrl_jax.io.files import PathLike, as_path, prepare_to_write, read_json, write_json
from hrl_jax.model.products import cpu_lacks_bfloat16
from hrl_jax.progress import progress, quiet
from hrl_jax.settings import Settings
from hrl_jax.stats import mean_over_seeds
from hrl_jax.versions import hardware, versions

FORMAT = 1
Row = dict[str, Any]


class Results:
    """A benchmark's results, with its config, hardware and versions. With `output`, the first host writes them."""

    def __init__(self, output: PathLike | None, name: str, settings: Settings, *libraries: str) -> None:
        self.path = as_path(output) / name if output is not None and is_leader() else None
        if self.path:
            prepare_to_write(self.path)
        self.contents: Row = {"format": FORMAT, "config": dataclasses.asdict(settings), "hardware": hardware()}
        self.contents["hardware"]["cpu_lacks_bfloat16"] = cpu_lacks_bfloat16()
        self.contents["versions"] = versions("jax", *libraries)

    def save(self, **entries: Any) -> Row:
        """Adds `entries`, rewrites the file, and returns all the results so far."""
        self.contents |= entries
        if self.path:
            write_json(self.path, self.contents)
        return self.contents


class Comparison(Results):
    """The results of training several arms (variants of one config) with several seeds. It resumes from its file."""

    def __init__(self, output: PathLike | None, name: str, settings: Settings, **options: Any) -> None:
        """`options` are saved with the results. Like the settings, they may not change when the comparison resumes."""
        super().__init__(output, name, settings)
        self.contents |= {**options, "runs": []}
        if earlier := _earlier_results(output, name):
            if resolve_stored(earlier.get("config", {})) != settings or any(
                earlier.get(k) != options[k] for k in options
            ):
                raise InputError(f"{output}/{name} holds results for other settings; use those, or name another output")
            self.contents = {key: earlier[key] for key in self.contents}
        self.runs = {(run["arm"], run["seed"]): run for run in self.contents["runs"]}

    def complete(self, label: str, wanted: Collection[tuple[str, int]], run: Callable[[str, int], Row]) -> None:
        """Calls `run(arm, seed)` for each pair that has no result yet, and saves after every one."""
        with progress(label, len(wanted), len(self.runs.keys() & wanted)) as bar, quiet():
            for arm, seed in wanted:
                if (arm, seed) not in self.runs:
                    bar.set_postfix_str(f"{arm}, seed {seed}")
                    self.runs[arm, seed] = run(arm, seed) | {"arm": arm, "seed": seed}
                    self.save(runs=list(self.runs.values()))
                    bar.update()


def comparison_settings(config: Config, output: PathLike | None, name: str) -> Settings:
    """Resolves `config`. A comparison that an earlier release began keeps that release's defaults."""
    earlier = _earlier_results(output, name)
    return reconcile(config, resolve_stored(earlier.get("config", {}))) if earlier else resolve(config)


def _earlier_results(output: PathLike | None, name: str) -> Row:
    """Reads the results file, if there is one. Every host reads it, so that all skip the same runs."""
    return read_json(path, FORMAT) if output is not None and (path := as_path(output) / name).exists() else {}


def over_seeds(values: list[float], bounds: tuple[float, float]) -> Row:
    return mean_over_seeds(values, bounds) | {"seeds": values}


def check_arms(arms: Sequence[str], known: Sequence[str]) -> None:
    if unknown := [arm for arm in arms if arm not in known]:
        raise InputError(f"there is no arm {unknown[0]!r}; the arms are {', '.join(known)}")
