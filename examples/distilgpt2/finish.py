"""finish.py CHECKPOINT: loads the trained weights into transformers' model, and saves that in tuned/."""

import sys

import torch
import transformers
from prepare import MODEL, report_perplexity

if __name__ == "__main__":
    model = transformers.AutoModelForCausalLM.from_pretrained(MODEL)
    model.load_state_dict(torch.load(sys.argv[1], mmap=True)["state_dict"])
    model.save_pretrained("tuned")
    report_perplexity(model)
