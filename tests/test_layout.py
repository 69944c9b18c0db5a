import ast
from importlib import import_module
from operator import attrgetter
from pathlib import Path

import hrl_jax
from hrl_jax.credit.estimators import ESTIMATORS

ROOT = Path(hrl_jax.__file__).parent

# From the bottom up. A module may import from its own package and from lower rows, never from beside or above.
LAYERS = [
    ["changes"],
    ["errors", "settings", "versions", "stats"],
    ["hosts"],
    ["progress", "checks", "io"],
    ["config", "plugins", "model", "rl"],
    ["tasks"],
    ["episodes"],
    ["targets"],
    ["credit"],
    ["estimators"],
    ["policy", "guards"],
    ["rollout", "runs"],
    ["ppo"],
    ["fitting"],
    ["roles"],
    ["builder"],
    ["evaluation"],
    ["findings"],
    ["training", "hardening", "coevolution", "coevolve"],  # the last holds only a link, at a released path
    ["bench", "report"],
    ["__init__", "launch"],
    ["cli", "configs"],
    ["__main__"],
]
LEVEL = {name: level for level, names in enumerate(LAYERS) for name in names}


def imports():
    """(the importing package, the imported module) for every import in the source."""
    for path in ROOT.rglob("*.py"):
        package = path.relative_to(ROOT).parts[0].removesuffix(".py")
        for node in ast.walk(ast.parse(path.read_bytes())):
            if isinstance(node, ast.Import):
                yield from ((package, alias.name) for alias in node.names)
            elif isinstance(node, ast.ImportFrom) and node.module == "hrl_jax":
                yield from ((package, f"hrl_jax.{alias.name}") for alias in node.names)
            elif isinstance(node, ast.ImportFrom):
                assert node.level == 0
                yield package, node.module


def test_imports_point_downwards():
    for package, module in imports():
        root, imported, *_ = [*module.split("."), "__init__"]
        if root == "hrl_jax":
            assert imported == package or LEVEL[imported] < LEVEL[package], f"{package} imports {module}"
            assert (package, imported) != ("rl", "model")


def test_flags_stay_in_the_cli_and_pytorch_in_the_benchmark_and_the_classifiers():
    roots = {(package, module.partition(".")[0]) for package, module in imports()}
    assert {package for package, root in roots if root == "absl"} == {"cli"}
    assert {package for package, root in roots if root in ("torch", "peft")} == {"bench", "guards"}


def test_the_public_names():
    public = """Advantage AnchorScorer Choice Estimator Experience Guard InputError Judge Planner Reward Target Tracker
        Turn assign_credit bench_credit bench_methods bench_step coevolve collect_findings estimators evaluate
        export_adapter export_transitions fit_guard league
        load_config load_goals load_model logits masked_label_probs plan replay sweep train write_report"""
    assert hrl_jax.__all__ == public.split()
    assert all(callable(getattr(hrl_jax, name)) for name in hrl_jax.__all__ if name != "estimators")
    assert {name: getattr(hrl_jax.estimators, name) for name in hrl_jax.estimators.__all__} == ESTIMATORS


def test_no_public_function_shadows_a_module():
    for path in ROOT.rglob("[!_]*.py"):
        name = ".".join(path.relative_to(ROOT).with_suffix("").parts)
        assert import_module(f"hrl_jax.{name}") is attrgetter(name)(hrl_jax)
