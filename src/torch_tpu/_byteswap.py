"""Swaps a storage's bytes on the host. PyTorch's own code would follow our made-up address."""

from __future__ import annotations

import torch


def install() -> None:
    swap_in_place = torch.UntypedStorage._byteswap

    def byteswap(self: torch.UntypedStorage, element_size: int) -> None:
        if self.device.type != "tpu":
            swap_in_place(self, element_size)
            return
        on_host = self.cpu()
        swap_in_place(on_host, element_size)
        self.copy_(on_host)

    torch.UntypedStorage._byteswap = byteswap  # type: ignore[method-assign,assignment]
