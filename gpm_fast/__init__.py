"""Gradient Projection Memory on fused kernels."""

from gpm_fast import reference
from gpm_fast._backends.registry import available_backends
from gpm_fast._bases.builder import BasisBuilder, update_basis
from gpm_fast._model.layers import register_layer
from gpm_fast._projection.functional import project, project_
from gpm_fast._projection.projector import Projector
from gpm_fast._training.adamw import AdamW
from gpm_fast._training.gpm import GPM
from gpm_fast._training.row_adamw import RowAdamW
from gpm_fast._warnings import (
    CapacityWarning,
    CoverageWarning,
    DriftWarning,
    GPMWarning,
    PrivacyWarning,
)

__version__ = "0.1.0"

__all__ = [
    "GPM",
    "AdamW",
    "BasisBuilder",
    "CapacityWarning",
    "CoverageWarning",
    "DriftWarning",
    "GPMWarning",
    "PrivacyWarning",
    "Projector",
    "RowAdamW",
    "available_backends",
    "project",
    "project_",
    "reference",
    "register_layer",
    "update_basis",
]
