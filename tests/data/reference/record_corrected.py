"""Records, from a plain PyTorch loop, the cases of training.json in which Fulmen differs from Lightning.

An optimizer step takes the gradient of all its samples at once, and a scheduler's frequency counts the steps
of the whole run. Run it in the environment of tests/interop/environment.yml.
"""

import json
from collections import defaultdict
from pathlib import Path
from typing import Any

import torch
from safetensors.torch import load_file, save_file

HERE = Path(__file__).parent
INPUTS = load_file(HERE / "training.safetensors")
CASES = (
    "accumulate_4",
    "accumulate_4_clip_norm",
    "exponential_lr_accumulate_4",
    "exponential_lr_frequency_4",
)


def train(case: dict[str, Any]) -> tuple[dict[str, list[Any]], dict[str, torch.Tensor]]:
    model = torch.nn.ModuleDict({"fc1": torch.nn.Linear(4, 8), "fc2": torch.nn.Linear(8, 3)})
    model.load_state_dict({name: INPUTS[f"initial/{name}"] for name in model.state_dict()})
    optimizer = torch.optim.SGD(model.parameters(), **case["optimizer"]["args"])
    trainer, schedule = case["trainer"], case["scheduler"]
    history: dict[str, list[Any]] = defaultdict(list)

    def loss(rows: torch.Tensor) -> torch.Tensor:
        guess = model["fc2"](model["fc1"](INPUTS["data/x"][rows]).tanh())
        return torch.nn.functional.mse_loss(guess, INPUTS["data/y"][rows])

    everything = torch.arange(len(INPUTS["data/x"]))
    step = 0
    for epoch in range(trainer["max_epochs"]):
        total = 0.0
        for rows in everything.split(12 * trainer.get("accumulate_grad_batches", 1)):
            history["batch_loss"] += [loss(batch).item() for batch in rows.split(12)]
            total += loss(rows).item() * len(rows)
            optimizer.zero_grad()
            loss(rows).backward()
            norm = torch.nn.utils.clip_grad_norm_(
                model.parameters(), trainer.get("gradient_clip_val", torch.inf)
            )
            history["step_grad_norm"].append(norm.item())
            history["step_lr"].append(optimizer.param_groups[0]["lr"])
            optimizer.step()
            step += 1
            if schedule and step % schedule.get("frequency", 1) == 0:
                optimizer.param_groups[0]["lr"] *= schedule["args"]["gamma"]
            if step % trainer.get("log_every_n_steps", 50) == 0:
                row = {"epoch": epoch, "step": step - 1, "train_loss_step": history["batch_loss"][-1]}
                history["logger_rows"].append(row)
        for name, key, value in (
            ("epoch_val_loss", "val_loss", loss(everything).item()),
            ("epoch_train_loss", "train_loss_epoch", total / len(everything)),
        ):
            history[name].append(value)
            history["logger_rows"].append({"epoch": epoch, "step": step - 1, key: value})
    weights = {f"final/{case['name']}/{name}": value for name, value in model.state_dict().items()}
    return {name: values for name, values in history.items() if name in case["expected"]}, weights


if __name__ == "__main__":
    recorded = json.loads((HERE / "training.json").read_text())["cases"]
    results = {case["name"]: train(case) for case in recorded if case["name"] in CASES}
    lines = [f"{json.dumps(name)}: {json.dumps(history)}" for name, (history, _) in results.items()]
    (HERE / "corrected.json").write_text("{\n" + ",\n".join(lines) + "\n}\n")
    save_file(
        {k: v for _, weights in results.values() for k, v in weights.items()}, HERE / "corrected.safetensors"
    )
