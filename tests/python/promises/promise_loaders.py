"""Every kind of loader. Each has the samples 0 to 10, unless its entry says otherwise."""

import itertools
import random

import numpy as np
import torch
from promise_support import Numbers, noise
from torch.utils import data
from torch.utils.data import DataLoader

COUNT = 11
ALL = list(range(COUNT))


def uneven_shard():
    """For one rank or two."""
    if not torch.distributed.is_initialized():
        return list(ALL)
    return ALL[9:] if torch.distributed.get_rank() else ALL[:9]


class Shuffler(data.Sampler):
    def __init__(self, shuffle):
        self.shuffle = shuffle

    def __len__(self):
        return COUNT

    def __iter__(self):
        order = list(ALL)
        self.shuffle(self, order)
        return iter(order)


def with_generator(generator):
    sampler = Shuffler(lambda self, order: self.generator.shuffle(order))
    sampler.generator = generator
    return sampler


class ByEpoch(Shuffler):
    def __init__(self):
        super().__init__(lambda self, order: random.Random(self.epoch).shuffle(order))
        self.epoch = 0

    def set_epoch(self, epoch):
        self.epoch = epoch


class Counting(ByEpoch):
    """It counts its passes itself."""

    set_epoch = None

    def __iter__(self):
        self.epoch += 1
        return super().__iter__()


class Names(data.Dataset):
    def __getitem__(self, key):
        return int(key[0].removeprefix("n"))


class Buckets:
    """A batch sampler whose batches differ in size, and in number from one epoch to the next."""

    def __init__(self):
        self.generator = np.random.default_rng(1)

    def __len__(self):
        return 4

    def __iter__(self):
        order = self.generator.permutation(COUNT)
        cuts = sorted(self.generator.choice(range(1, COUNT), self.generator.integers(2, 7), replace=False))
        return (part.tolist() for part in np.split(order, cuts))


class OwnNoise(Numbers):
    def __init__(self):
        super().__init__(COUNT)
        self.generator = np.random.RandomState(2)

    def prepare_data(self, index):
        """A hook's name does not make it a data module."""
        return index + self.generator.rand() / 2

    def __getitem__(self, index):
        return self.prepare_data(index)


class DataFrame(list):
    """As that of polars, it has none of the accessors of pandas."""


class OwnParts(Numbers):
    def __init__(self):
        super().__init__(COUNT)
        self.table = DataFrame(range(COUNT))
        self.train = data.Subset(self, range(COUNT))


class Slices(data.Dataset):
    """Each item is a batch."""

    def __len__(self):
        return 6

    def __getitem__(self, index):
        return torch.arange(COUNT)[2 * index : 2 * index + 2]


class Wrapping(DataLoader):
    def __iter__(self):
        for batch in super().__iter__():
            yield batch + noise() / 4


class Stream(data.IterableDataset):
    """Its workers shuffle alike, and take turns."""

    def __init__(self, shards=False):
        self.shards = shards

    def __iter__(self):
        own = uneven_shard() if self.shards else list(ALL)
        if worker := data.get_worker_info():
            own = own[worker.id :: worker.num_workers]
        random.shuffle(own)
        return (sample + noise() / 4 for sample in own)


class SizedStream(Stream):
    def __len__(self):
        return COUNT


class StatefulStream(data.IterableDataset):
    """It goes on from its position, and starts a new epoch when it has been gone through."""

    def __init__(self, shards=False):
        self.shards, self.state = shards, {"epoch": 0, "position": 0}

    def __iter__(self):
        order = uneven_shard() if self.shards else list(ALL)
        random.Random(self.state["epoch"] + 3).shuffle(order)
        while self.state["position"] < len(order):
            self.state["position"] += 1
            yield order[self.state["position"] - 1] + noise() / 4
        self.state = {"epoch": self.state["epoch"] + 1, "position": 0}

    def state_dict(self):
        return dict(self.state)

    def load_state_dict(self, state):
        self.state = dict(state)


class SizedStatefulStream(StatefulStream):
    def __len__(self):
        return COUNT


class RestartingStream(StatefulStream):
    """As the streams of Hugging Face do, it starts from 0 unless a state has just been loaded."""

    loaded = 0

    def __iter__(self):
        first, self.loaded = self.loaded, 0
        for position in range(first, COUNT):
            self.state["position"] = position + 1
            yield position + noise() / 4

    def load_state_dict(self, state):
        super().load_state_dict(state)
        self.loaded = state["position"]


class Batches:
    """No DataLoader, and no tensors."""

    def __init__(self, form):
        self.form, self.generator = form, random.Random(3)

    def __iter__(self):
        order = self.generator.sample(ALL, COUNT)
        return (self.form(order[first : first + 2]) for first in range(0, COUNT, 2))


class Rewinding:
    """It is its own iterator, and starts again after its end."""

    position = 0

    def __iter__(self):
        return self

    def __len__(self):
        return COUNT

    def __next__(self):
        self.position = (self.position + 1) % (COUNT + 1)
        if self.position == 0:
            raise StopIteration
        return self.position - 1


def noisy(**options):
    return DataLoader(Numbers(COUNT, is_noisy=True), **options)


def tensors():
    return data.TensorDataset(torch.arange(-5, 20))


def part_of_part():
    return data.Subset(data.Subset(tensors(), range(3, 25)), [2, 3, 4, 5, 6, 7, 8, 9, 10, 11, -10])


WHOLE = {
    "plain": lambda: noisy(batch_size=2, shuffle=True),
    "workers": lambda: noisy(batch_size=2, shuffle=True, num_workers=2),
    "lasting workers": lambda: noisy(batch_size=2, shuffle=True, num_workers=1, persistent_workers=True),
    "subset": lambda: DataLoader(part_of_part(), 2, shuffle=True),
    "generator": lambda: DataLoader(part_of_part(), 2, shuffle=True, generator=torch.Generator()),
    "dataset's generator": lambda: DataLoader(OwnNoise(), 2, shuffle=True),
    "subset that its dataset holds": lambda: DataLoader(OwnParts().train, 2, shuffle=True),
    "no batch_size": lambda: DataLoader(Slices(), batch_size=None, shuffle=True),
    "global sampler": lambda: noisy(
        batch_size=2, sampler=Shuffler(lambda _, order: np.random.shuffle(order))
    ),
    "random's generator": lambda: noisy(batch_size=2, sampler=with_generator(random.Random(4))),
    "set_epoch": lambda: noisy(batch_size=2, sampler=ByEpoch()),
    "counting sampler": lambda: noisy(batch_size=2, sampler=Counting()),
    "names": lambda: DataLoader(Names(), 2, sampler=[(f"n{number}", None) for number in ALL]),
    "buckets": lambda: noisy(batch_sampler=Buckets()),
    "subclass": lambda: Wrapping(Numbers(COUNT), 2, shuffle=True, generator=torch.Generator()),
    "stream": lambda: DataLoader(Stream(), 2),
    "sized stream": lambda: DataLoader(SizedStream(), 2),
    "sharding stream": lambda: DataLoader(Stream(shards=True), 2),
    "stream's workers": lambda: DataLoader(Stream(), 2, num_workers=2),
    "stream's lasting workers": lambda: DataLoader(Stream(), 2, num_workers=1, persistent_workers=True),
    "stateful stream": lambda: DataLoader(StatefulStream(), 2),
    "sharding stateful stream": lambda: DataLoader(StatefulStream(shards=True), 2),
    "sized stateful stream": lambda: DataLoader(SizedStatefulStream(), 2),
    "restarting stream": lambda: DataLoader(RestartingStream(), 2),
    "rewinding": Rewinding,
    "arrays": lambda: Batches(np.array),
    "text": lambda: Batches(lambda batch: [str(sample) for sample in batch]),
}
OTHERS = {
    "weighted": lambda: noisy(batch_size=2, sampler=data.WeightedRandomSampler(range(1, 12), 9)),
    "list": lambda: [WHOLE["generator"](), DataLoader(Numbers(4, is_noisy=True), 1, shuffle=True)],
    "dictionary": lambda: {
        "long": WHOLE["sized stream"](),
        "short": DataLoader(Numbers(4), 1, shuffle=True, generator=torch.Generator()),
    },
}
ENDLESS = {
    "generator function": lambda: (torch.tensor([number + noise() / 4]) for number in itertools.count()),
}
