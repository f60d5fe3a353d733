"""A drop-in PyTorch DataLoader whose failures name the sample, the field and the cause."""

from .errors import SafeLoaderError, SafeLoaderWarning, report_of
from .integrations.installation import install, uninstall
from .integrations.protection import protect
from .loader import SafeLoader
from .recovery.finite import require_finite
from .report import Finding, Report
from .scanning import scan
from .spawn.check import check_spawn

__version__ = "0.1.0"

__all__ = [
    "Finding",
    "Report",
    "SafeLoader",
    "SafeLoaderError",
    "SafeLoaderWarning",
    "check_spawn",
    "install",
    "protect",
    "report_of",
    "require_finite",
    "scan",
    "uninstall",
]
