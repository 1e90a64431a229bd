"""The vendors' packages that give torch a device. `import torch` loads torch_tpu by itself."""

import importlib
import warnings

import torch

from .. import _engine


def import_runtime(accelerator: str) -> None:
    if accelerator.lower() != "hpu":
        return
    try:
        importlib.import_module("habana_frameworks.torch")
    except ImportError as error:
        raise _engine.Error(
            f'Trainer: the accelerator "hpu" is unavailable: {error}; install Intel\'s habana-torch-plugin'
        ) from error


def tpu_awaits_start() -> bool:
    """Whether there is a TPU that nothing has used yet."""
    tpu = getattr(torch, "tpu", None)
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", ".*is_initialized is experimental")
        return tpu is not None and not tpu.is_initialized()
