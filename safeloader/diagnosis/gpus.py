"""Whether this build of torch has kernels for each GPU: the cause of "no kernel image is available"."""

from __future__ import annotations

import re
from collections.abc import Iterator, Sequence

import torch

from ..report import Finding
from ..report.sanitize import clean

_ARCHITECTURE = re.compile(r"(sm|compute)_(\d+)(\d)([af]?)")


def has_kernels(capability: tuple[int, int], architectures: Sequence[str]) -> bool:
    """Machine code runs on later minor versions of its major one, and PTX on anything later.

    A suffix narrows both: "a" to that very version, and "f" to its major one.
    """
    for found in filter(None, map(_ARCHITECTURE.fullmatch, architectures)):
        form, built, suffix = found[1], (int(found[2]), int(found[3])), found[4]
        reaches = (
            built == capability if suffix == "a" else built[0] == capability[0] or (form == "compute" and not suffix)
        )
        if built <= capability and reaches:
            return True
    return False


def gpu_findings() -> Iterator[Finding]:
    """Reads only the devices' properties, which is safe after a CUDA error."""
    try:
        architectures = torch.cuda.get_arch_list()
        count = torch.cuda.device_count() if torch.cuda.is_available() else 0
        devices = [(torch.cuda.get_device_name(n), torch.cuda.get_device_capability(n)) for n in range(count)]
    except Exception as error:
        yield Finding("gpu-unreadable", "warning", f"the GPUs cannot be queried: {clean(str(error))}")
        return
    for number, (name, capability) in enumerate(devices):
        gpu = f"GPU {number}, {clean(name)}, has compute capability {capability[0]}.{capability[1]}"
        if torch.version.hip or not architectures or has_kernels(capability, architectures):
            yield Finding(
                "gpu",
                "note",
                gpu + ("" if torch.version.hip or not architectures else ", and this torch has kernels for it"),
            )
        else:
            message = (
                f'{gpu}, but this torch has kernels only for {", ".join(architectures)}: "no kernel image is available"'
            )
            advice = (
                f"install a build of torch with sm_{capability[0]}{capability[1]}: a newer "
                "CUDA for a new GPU, an older one for an old GPU"
            )
            yield Finding("no-kernel-image", "error", message, help=advice)
    if not devices:
        yield Finding(
            "gpu",
            "note",
            "no GPU is visible" if torch.version.cuda or torch.version.hip else "this torch is built for the CPU only",
        )
