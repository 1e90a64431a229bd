"""Records what timm's own ResNet-18 gives for the pattern that examples/resnet probes with. It needs timm."""

from pathlib import Path

import timm
import torch

if __name__ == "__main__":
    pattern = (torch.arange(3 * 224 * 224) % 97 / 48 - 1).view(1, 3, 224, 224)
    with torch.no_grad():
        scores = timm.create_model("resnet18.a1_in1k", pretrained=True).eval()(pattern)
    torch.save(scores, Path(__file__).with_name("resnet18-scores.pt"))
