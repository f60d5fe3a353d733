"""Reports as data, text and log lines. Imports nothing from the rest of safeloader."""

from .model import Error, Field, File, Finding, Profile, Report, Sample, Step, Trace, Where

__all__ = ["Error", "Field", "File", "Finding", "Profile", "Report", "Sample", "Step", "Trace", "Where"]
