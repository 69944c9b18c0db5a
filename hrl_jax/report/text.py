"""Turns model text, numbers and settings into text that is safe to show. The template does the escaping for HTML."""

import json
import re
from collections.abc import Iterator, Mapping
from pathlib import PurePath
from typing import Any

from hrl_jax.hardening.ledger import ANY
from hrl_jax.io.visible import visible
from hrl_jax.runs.records import Estimate
from hrl_jax.settings import SANDBOX
from hrl_jax.tasks.weak_spots import FORBIDDEN

# The only text settings that a report without dialogues shows. Any other may hold a prompt, a goal or an address.
_PUBLIC = {"model", "judge_model", "game", "kind", "dtype", "estimator", "judge", "split", "schedule", "horizon"}
_PUBLIC |= {"success", "null_token", "function", "adapter", "turn_adapter", "token_adapter"}
_PUBLIC |= {"world", "algorithm", "matchmaking", "scorer", "baseline", "base"}
_ADDRESS = re.compile(r"://|:\d+(/|$)")
_PLAIN_REVISION = re.compile(r"[0-9a-f]{7,}|recipe \d+, seed \d+")
_LOGIN = re.compile(r"(?<=://)[^/\s]*@")
_QUERY = re.compile(r"(://[^?\s]*)\?\S+")


def shortened(text: str, most: int, tail: int = 15) -> str:
    """Cuts the middle out of a label to fit `most` characters. The last `tail` stay, as names often differ there."""
    text = visible(text)
    return text if len(text) <= most else f"{text[: most - tail - 1]}…{text[len(text) - tail :]}"


def written(value: object) -> str:
    """Formats a table's cell for the HTML page: numbers are rounded, and an estimate is followed by its interval."""
    if isinstance(value, Estimate):
        interval = " [{:.2f}, {:.2f}]".format(*value.interval) if value.interval else ""
        return "n/a" if value.value is None else f"{value.value:.2f}{interval}"
    if isinstance(value, float):
        return f"{value:,.0f}" if abs(value) >= 100 else f"{value:.3g}"
    return "–" if value is None else str(value)


class Redactor:
    """Replaces private text by numbered placeholders. Equal texts get equal numbers in all of a report's runs."""

    def __init__(self, withhold: bool) -> None:
        self._withhold = withhold
        self._numbers: dict[str, dict[str, int]] = {}

    def settings(self, header: Mapping[str, Any]) -> dict[str, str]:
        """Returns the settings in a config.json or report.json by dotted name, with the revision of each model."""
        revisions = {f"{role}.revision": revision for role, revision in header.get("models", {}).items()}
        return {name: self._text(name, value) for name, value in [*_flatten(header["config"]), *revisions.items()]}

    def rule(self, game: str, name: str) -> str:
        """Returns a rule's name, or a placeholder if private text is withheld and the rule is the user's own."""
        shipped = FORBIDDEN if game == SANDBOX else game.split("+")
        return self._placeholder("rule", name) if self._withhold and name not in (ANY, *shipped) else str(name)

    def task(self, name: str) -> str:
        """Returns a co-evolution task's id, or a placeholder if private text is withheld."""
        return self._placeholder("task", name) if self._withhold else name

    def _text(self, name: str, value: Any) -> str:
        text = value if isinstance(value, str) else json.dumps(value, ensure_ascii=False)
        if isinstance(value, int | float) or value in (None, "", "{}", []):
            return text
        if not self._withhold:
            return _QUERY.sub(r"\1?…", _LOGIN.sub("…@", text))  # an address may carry a key
        field = name.rpartition(".")[2]
        if field in _PUBLIC and not _ADDRESS.search(text):
            return PurePath(text).name if text.startswith(("/", ".", "~")) else text
        if field == "revision" and _PLAIN_REVISION.fullmatch(text):
            return text
        return self._placeholder(name, text)

    def _placeholder(self, name: str, text: str) -> str:
        seen = self._numbers.setdefault(name, {})
        return f"(withheld {seen.setdefault(text, len(seen) + 1)})"


def folder_label(name: str, settings: Mapping[str, str]) -> str:
    """Relabels a sweep's run folder, such as "seed=1", with values from `settings`, which hides private ones."""
    fields = [part.partition("=")[0] for part in name.split(",")]
    if "=" not in name or fields[0] not in settings:
        return name
    return ", ".join(f"{field}={settings[field]}" for field in fields if field in settings)


def _flatten(section: Mapping[str, Any], prefix: str = "") -> Iterator[tuple[str, Any]]:
    for name, value in section.items():
        if isinstance(value, dict) and not prefix:  # deeper keys are the user's text, so they stay in the value
            yield from _flatten(value, f"{name}.")
        else:
            yield prefix + name, value
