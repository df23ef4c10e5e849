"""Loads a compiled module, or says why there is none."""

from importlib import import_module, resources
from types import ModuleType

from gpm_fast._backends.interface import BackendBrokenError, BackendUnavailableError


def load_native(package: str, needs: str) -> ModuleType:
    try:
        return import_module(f"{package}._native")
    except ModuleNotFoundError as error:
        note = resources.files(package) / "native.build-error"  # written by setup.py
        cause = note.read_text(encoding="utf-8") if note.is_file() else "no build was tried"
        raise BackendUnavailableError(
            f"its kernels were not built ({cause}); install {needs}, then reinstall gpm-fast"
        ) from error
    except ImportError as error:
        raise BackendBrokenError(f"its kernels do not load ({error})") from error
