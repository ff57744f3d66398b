"""bfloat16 within networks, where the hardware has it."""

from typing import Any

import torch


def use_mixed_precision(device: torch.device) -> torch.autocast:
    """Wrap a network's call in this; simulation, losses and geometry stay in float32."""
    # Without hardware for it, bfloat16 is far slower than float32.
    if device.type == "cuda":
        is_fast = torch.cuda.get_device_capability(device) >= (8, 0)
    else:
        capabilities: Any = getattr(torch.cpu, "get_capabilities", dict)()  # new in recent releases
        is_fast = capabilities.get("avx512_bf16", False)
    return torch.autocast(device.type, torch.bfloat16, enabled=is_fast)
