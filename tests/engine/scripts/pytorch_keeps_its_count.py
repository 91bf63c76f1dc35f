import sys

from common import check

if sys.argv[1] == "prim":
    check()

import torch

assert torch.get_num_threads() == 1
check()
assert torch.get_num_threads() == 1
assert torch.ones(10**6).sum() == 10**6
