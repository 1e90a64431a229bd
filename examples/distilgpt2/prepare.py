"""prepare.py TEXT_FILE [--lora]: exports DistilGPT2, and cuts a text into rows of tokens."""

import sys
from pathlib import Path

import fulmen_export
import numpy
import torch
import transformers

MODEL = "distilbert/distilgpt2"
LENGTH = 64


def load_model() -> torch.nn.Module:
    """With --lora, the model is frozen, and has low-rank adapters to train."""
    model: torch.nn.Module = transformers.AutoModelForCausalLM.from_pretrained(MODEL, use_cache=False)
    if "--lora" in sys.argv:
        import peft

        layers = ["c_attn", "c_proj"]
        model = peft.get_peft_model(model, peft.LoraConfig(target_modules=layers, fan_in_fan_out=True))
    return model


def report_perplexity(model: torch.nn.Module) -> None:
    rows = torch.from_numpy(numpy.load("val.npz")["tokens"])
    with torch.no_grad():
        losses = [model.eval()(row, labels=row).loss for row in rows.split(1)]
    print(f"Perplexity: {torch.stack(losses).mean().exp():.3f}")


def main(text_file: Path) -> None:
    tokens = transformers.AutoTokenizer.from_pretrained(MODEL)(text_file.read_text(), verbose=False).input_ids
    rows = numpy.array(tokens[: len(tokens) // LENGTH * LENGTH]).reshape(-1, LENGTH)
    if len(rows) < 10:
        sys.exit(f"{text_file} has {len(tokens)} tokens; give a text of {10 * LENGTH} or more")
    held_out = numpy.arange(len(rows)) % 10 == 9
    numpy.savez("train.npz", tokens=rows[~held_out])
    numpy.savez("val.npz", tokens=rows[held_out])

    model = load_model().train()
    example = {name: torch.from_numpy(rows[:2]) for name in ("input_ids", "labels")}
    shapes = {name: {0: torch.export.Dim.DYNAMIC, 1: torch.export.Dim.DYNAMIC} for name in example}
    fulmen_export.export(model, (), "distilgpt2.pt2", dynamic_shapes=shapes, kwargs=example)
    report_perplexity(model)


if __name__ == "__main__":
    main(Path(sys.argv[1]))
