import torch

from ..function.npu_functional import check_dropout


class DropoutWithByteMask(torch.nn.Dropout):
    def __init__(self, p: float = 0.5, inplace: bool = False, max_seed: int = 1023) -> None:
        check_dropout(p, inplace)
        super().__init__(p)
