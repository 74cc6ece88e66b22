"""The torch class that stands for each of Shardwise's optimizers."""

import torch
import torchrec.optim

from shardwise.core.optimizer import Optimizer

#: torch's class where there is one, and otherwise TorchRec's. Of TorchRec's, only `RowWiseAdagrad`
#: can take a step: the others just name a fused kernel. An optimizer with no class has no entry.
OPTIMIZER_CLASSES = {
    optimizer: getattr(torch.optim, name, None) or getattr(torchrec.optim, name)
    for optimizer in Optimizer
    if (name := optimizer.facts.class_name)
}
