"""Random generators: the global ones of `random` and NumPy, and those that the user's objects hold.

The engine looks after torch's global one.
"""

import contextlib
import json
import random
import sys
import types
from collections.abc import Iterator
from typing import Any

import torch

from .overrides import has_data_hooks, is_ours

_DEEPEST, _LONGEST = 6, 64
"""How far to look for generators. A longer list holds data."""


def _numpy() -> Any:
    """torch has imported it, if it is installed."""
    return sys.modules.get("numpy")


def seed_generators(seed: int) -> None:
    """Seeds torch's generator for the CPU as well."""
    torch.default_generator.manual_seed(seed % 2**64)
    random.seed(seed)
    if numpy := _numpy():
        numpy.random.seed(seed % 2**32)


def stir_generators(seed: int) -> None:
    """Seeds each of the three from its own state too, so that those which are alike stay alike."""
    torch.default_generator.manual_seed(hash((seed, int(torch.randint(2**62, ())))) % 2**64)
    random.seed(hash((seed, random.getrandbits(62))))
    if numpy := _numpy():
        numpy.random.seed(hash((seed, int(numpy.random.randint(2**31)))) % 2**32)


def save_generators() -> dict[str, Any]:
    """As plain data."""
    version, words, gauss = random.getstate()
    saved: dict[str, Any] = {"random": (version, torch.tensor(words), gauss)}
    if numpy := _numpy():
        name, key, *rest = numpy.random.get_state()
        saved["numpy"] = (name, torch.from_numpy(key.astype("int64")), *rest)
    return saved


def save_all_generators() -> dict[str, Any]:
    return save_generators() | {"torch": torch.get_rng_state()}


def load_generators(saved: dict[str, Any]) -> None:
    version, words, gauss = saved["random"]
    random.setstate((version, tuple(words.tolist()), gauss))
    if "numpy" in saved and (numpy := _numpy()):
        name, key, *rest = saved["numpy"]
        numpy.random.set_state((name, key.numpy().astype("uint32"), *rest))
    if "torch" in saved:
        torch.set_rng_state(saved["torch"].clone())  # A view of a larger storage would crash it.


def is_generator(value: Any) -> bool:
    numpy = _numpy()
    if numpy and isinstance(value, numpy.random.Generator | numpy.random.RandomState):
        return value is not numpy.random.mtrand._rand
    if isinstance(value, torch.Generator):
        return value is not torch.default_generator
    return isinstance(value, random.Random) and not isinstance(value, random.SystemRandom)


def state_of(generator: Any) -> str:
    """As text, since NumPy's numbers have more bits than plain data holds."""
    if isinstance(generator, torch.Generator):
        return bytes(generator.get_state().tolist()).hex()
    if isinstance(generator, random.Random):
        return json.dumps(generator.getstate())
    bits = getattr(generator, "bit_generator", None)
    return json.dumps(bits.state if bits else generator.get_state(legacy=False), default=lambda a: a.tolist())


def set_state_of(generator: Any, state: str) -> None:
    if isinstance(generator, torch.Generator):
        generator.set_state(torch.frombuffer(bytearray.fromhex(state), dtype=torch.uint8))
    elif isinstance(generator, random.Random):
        version, words, gauss = json.loads(state)
        generator.setstate((version, tuple(words), gauss))
    elif hasattr(generator, "bit_generator"):
        generator.bit_generator.state = json.loads(state)
    else:
        generator.set_state(json.loads(state))


def _members(value: Any) -> dict[Any, Any]:
    if isinstance(value, list | tuple | dict):
        return {} if len(value) > _LONGEST else value if isinstance(value, dict) else dict(enumerate(value))
    is_of_the_run = has_data_hooks(value) or is_ours(type(value))
    if is_of_the_run or isinstance(value, type | types.ModuleType | torch.Tensor):
        return {}  # A model, a data module or the Trainer would lead to all other loaders.
    return getattr(value, "__dict__", {})


def _generators_in(owner: Any) -> dict[str, Any]:
    """By their paths."""
    found, seen, level = {}, set(), [("", owner)]
    for _ in range(_DEEPEST):
        below: list[tuple[str, Any]] = []
        for path, value in level:
            if id(value) in seen:
                continue
            seen.add(id(value))
            if is_generator(value):
                found[path] = value
            else:
                below += ((f"{path}.{name}", member) for name, member in _members(value).items())
        level = below
    return found


def save_held_generators(owner: Any) -> dict[str, str]:
    """The states of those that a loader holds, itself or in its sampler, its dataset or their parts."""
    return {path: state_of(generator) for path, generator in _generators_in(owner).items()}


def load_held_generators(owner: Any, saved: dict[str, str]) -> None:
    for path, generator in _generators_in(owner).items():
        if path in saved:
            set_state_of(generator, saved[path])


@contextlib.contextmanager
def keeping_held_generators(owner: Any) -> Iterator[None]:
    before = save_held_generators(owner)
    try:
        yield
    finally:
        load_held_generators(owner, before)


def _swap(states: tuple[Any, Any, Any] | None) -> tuple[Any, Any, Any]:
    """Returns the states of all three, and gives them those others. It is quicker than plain data."""
    numpy = _numpy()
    before = (torch.get_rng_state(), random.getstate(), numpy.random.get_state() if numpy else None)
    if states:
        torch.set_rng_state(states[0])
        random.setstate(states[1])
        if numpy:
            numpy.random.set_state(states[2])
    return before


class OwnGenerators:
    """A sequence of random numbers of its own, for code that draws from the three global generators."""

    def __init__(self, seed: int) -> None:
        outside = _swap(None)
        seed_generators(seed)
        self._states = _swap(outside)

    @contextlib.contextmanager
    def in_use(self) -> Iterator[None]:
        outside = _swap(self._states)
        try:
            yield
        finally:
            self._states = _swap(outside)

    def save(self) -> dict[str, Any]:
        with self.in_use():
            return save_all_generators()

    def load(self, saved: dict[str, Any]) -> None:
        with self.in_use():
            load_generators(saved)
