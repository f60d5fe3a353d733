"""A dataset with one planted bad sample, for every framework."""

import torch

BAD = 13


class Rows(torch.utils.data.Dataset):
    def __init__(self, fault="raise"):
        self.fault = fault

    def __len__(self):
        return 32

    def __getitem__(self, index):
        if index == BAD and self.fault == "raise":
            raise OSError("unreadable")
        return torch.full((3,), float("nan") if index == BAD else float(index)), index
