"""Compiles one of flash-attn-4's one-CTA Blackwell kernels into a folder. It needs no GPU.

    python peer.py FOLDER forward|backward full|causal

This is a program of its own, as it needs PyTorch and sets the DSL's switches for its process.
"""

from __future__ import annotations

import importlib.metadata
import os
import sys
from unittest import mock

SHAPE = (4, 8192, 16, 128)
_B200_SMS = 148


def main(folder: str, direction: str, mask: str) -> None:
    os.environ.update(
        CUTE_DSL_ARCH="sm_100a",
        CUTE_DSL_DUMP_DIR=folder,
        CUTE_DSL_KEEP="cubin",
        FA_DISABLE_2CTA="1",
        FLASH_ATTENTION_ARCH="sm_100a",
        FLASH_ATTENTION_NUM_SMS=str(_B200_SMS),
    )
    import torch
    from flash_attn.cute import interface
    from torch._subclasses.fake_tensor import FakeTensorMode

    # Its persistent forward asks the driver for the number of SMs, which only sets the grid.
    with FakeTensorMode(), mock.patch("cutlass.utils.HardwareInfo") as hardware:
        hardware().get_device_multiprocessor_count.return_value = _B200_SMS
        q, k, v, out, dout = (
            torch.empty(SHAPE, dtype=torch.bfloat16, device="cuda") for _ in range(5)
        )
        if direction == "forward":
            interface._flash_attn_fwd(q, k, v, causal=mask == "causal", return_lse=True)
        else:
            lse = torch.empty((SHAPE[0], SHAPE[2], SHAPE[1]), device="cuda")
            interface._flash_attn_bwd(q, k, v, out, dout, lse, causal=mask == "causal")
    print(importlib.metadata.version("flash-attn-4"))


if __name__ == "__main__":
    main(*sys.argv[1:])
