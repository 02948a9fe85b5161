"""A PyTorch training loop on one CPU thread. TORCH_FOLDER is the folder that holds torch.

Each line of input is a number of steps to take. The answer is the seconds that they took.
"""

import os
import sys

from turn_taker import requests

if __name__ == "__main__":
    sys.path.append(os.environ["TORCH_FOLDER"])
    import torch
    from torch import nn

    torch.manual_seed(0)
    torch.set_num_threads(1)
    model = nn.Sequential(
        nn.Linear(128, 256), nn.ReLU(), nn.Linear(256, 256), nn.ReLU(), nn.Linear(256, 10)
    )
    optimizer = torch.optim.SGD(model.parameters(), lr=1e-4, momentum=0.9)
    inputs, labels = torch.randn(64, 128), torch.randint(10, (64,))
    for steps in requests():
        for _ in range(steps):
            optimizer.zero_grad()
            nn.functional.cross_entropy(model(inputs), labels).backward()
            optimizer.step()
