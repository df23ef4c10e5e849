"""The settings that decide what a recording keeps. They are saved with the memory."""

from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple

from gpm_fast._bases import settings
from gpm_fast._model.patterns import check_setting, setting_for
from gpm_fast._model.scan import ModelScan

Threshold = float | Mapping[str, float]
MaxRank = int | Mapping[str, int | None] | None


class MemorySettings(NamedTuple):
    """The settings of a whole `GPM`. `threshold` and `max_rank` may differ by layer."""

    threshold: Threshold = settings.DEFAULT_THRESHOLD
    max_rank: MaxRank = None
    method: str = "auto"
    normalize: bool = True
    memory_budget: float = settings.DEFAULT_MEMORY_BUDGET
    rebalance: bool | None = None  # None means that it rebalances only under a `max_rank`.

    def checked(self) -> "MemorySettings":
        """Return the settings as plain data, or raise an error that names the wrong one."""
        rebalance = False if self.rebalance is None else self.rebalance
        own = settings.Settings(1.0, None, self.method, self.normalize, None, self.memory_budget)
        own = own._replace(rebalance=rebalance).checked()
        return MemorySettings(
            _plain("threshold", self.threshold, settings.check_threshold, float),
            _plain("max_rank", self.max_rank, settings.check_max_rank, int),
            own.method,
            own.normalize,
            float(own.memory_budget),
            None if self.rebalance is None else bool(rebalance),
        )

    def overridden(self, given: Mapping[str, Any]) -> "MemorySettings":
        """Return these settings with the given ones in their place, and a cap set to rebalance."""
        own = self._replace(**given)
        is_capped = own.rebalance is None and own.max_rank is not None
        return own._replace(rebalance=True) if is_capped else own

    def of_layer(self, names: Sequence[str], backend: str | None) -> settings.Settings:
        """Return the settings for the layer that has these names."""
        return settings.Settings(
            setting_for(names, self.threshold, settings.DEFAULT_THRESHOLD),
            setting_for(names, self.max_rank, None),
            self.method,
            self.normalize,
            backend,
            self.memory_budget,
            rebalance=bool(self.rebalance),
        )


def check_for_layers(scan: ModelScan, threshold: Threshold, max_rank: MaxRank) -> None:
    """Refuse a wrong value, and a pattern that names no layer."""
    check_setting("threshold", threshold, scan.site_names(), settings.check_threshold)
    check_setting("max_rank", max_rank, scan.site_names(), settings.check_max_rank)


def _plain(role: str, setting: Any, check: Callable[[object, str], None], kind: type) -> Any:
    """Return a checked number, or a mapping of them, in built-in types that JSON can hold."""
    if not isinstance(setting, Mapping):
        check(setting, role)
        return None if setting is None else kind(setting)
    for pattern, value in setting.items():
        check(value, f"{role}[{pattern!r}]")
    return {pattern: _plain(role, value, check, kind) for pattern, value in setting.items()}
