"""finish.py CHECKPOINT [--lora]: loads the trained weights into Python's model, and saves that in tuned/."""

import sys

import torch
from prepare import load_model, report_perplexity

if __name__ == "__main__":
    model = load_model()
    frozen = {
        name: weight
        for name, weight in model.named_parameters(remove_duplicate=False)
        if not weight.requires_grad
    }
    model.load_state_dict(frozen | torch.load(sys.argv[1], mmap=True)["state_dict"])
    model.save_pretrained("tuned")
    report_perplexity(model)
