"""How a series was acquired and reconstructed, in terms that cannot name the patient."""

import re
from contextlib import suppress
from dataclasses import dataclass
from typing import Any

# Only names of these forms are shown, because the field is free text.
_KERNEL_PATTERN = re.compile(
    r"[A-Z][a-z]?\d\d[a-z]?|FC\d\d|[A-EL]|[UY][A-F]|(?i:(HD )?(BONE ?(PLUS)?2?|EDGE|LUNG|DETAIL"
    r"|STANDARD|STD|SOFT|SMOOTH|SHARP|BRAIN|SOFT_TISSUE))"
)
# Siemens numbers its kernels by sharpness. The others are Canon's, Philips's and GE's.
_BONE_KERNEL_PATTERN = re.compile(
    r"[A-Z][a-z]?(5[6-9]|[6-9]\d)[a-z]?|FC(3[015]|8[0-2])|D|Y[C-F]|(?i:.*(BONE|EDGE|SHARP).*)"
)
# JPEG baseline and extended, near-lossless JPEG-LS, and JPEG 2000 that may be lossy.
_LOSSY_SYNTAXES = tuple(f"1.2.840.10008.1.2.4.{end}" for end in (50, 51, 81, 91, 203))
_LOSSY_ONLY_SYNTAXES = _LOSSY_SYNTAXES[:2]


@dataclass(frozen=True)
class Protocol:
    kernel: str
    """Empty if the header names none of a known form."""
    has_contrast: bool
    is_lossy: bool
    time_s: float | None
    """The time of day of the acquisition."""
    frame_of_reference: str

    @property
    def has_bone_kernel(self) -> bool:
        return bool(_BONE_KERNEL_PATTERN.fullmatch(self.kernel))


def _find_kernel(reconstruction: Any) -> str:
    for keyword in ("ConvolutionKernel", "ConvolutionKernelGroup"):
        value = reconstruction.get(keyword) or ""
        name = str(value if isinstance(value, str) else value[0]).strip()
        if _KERNEL_PATTERN.fullmatch(name):
            return name
    return ""


def _parse_time_s(header: Any) -> float | None:
    text = str(header.get("AcquisitionTime") or str(header.get("AcquisitionDateTime") or "")[8:])
    digits = text.replace(":", "")
    with suppress(ValueError):
        return 3600 * int(digits[:2]) + 60 * int(digits[2:4]) + int(digits[4:6] or 0)
    return None


def parse_protocol(header: Any, reconstruction: Any) -> Protocol:
    """`reconstruction` is the frame's item of CTReconstructionSequence, or else `header`."""
    agent = str(header.get("ContrastBolusAgent") or "").strip().upper()
    syntax, lossy_flag = (
        header.file_meta.get("TransferSyntaxUID"),
        header.get("LossyImageCompression"),
    )
    return Protocol(
        kernel=_find_kernel(reconstruction),
        has_contrast=agent not in ("", "NO", "NONE")
        or bool(header.get("ContrastBolusAgentSequence")),
        is_lossy=lossy_flag == "01"
        or syntax in (_LOSSY_ONLY_SYNTAXES if lossy_flag == "00" else _LOSSY_SYNTAXES),
        time_s=_parse_time_s(header),
        frame_of_reference=str(header.get("FrameOfReferenceUID") or ""),
    )
