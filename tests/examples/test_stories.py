"""The four stories, under each way of starting ranks."""

import re
from pathlib import Path

import pytest
from jobs import BUILD, STRATEGIES, Job


@pytest.mark.parametrize("strategy", STRATEGIES)
class TestStories:
    def tell(self, story, strategy):
        return Job(BUILD / "examples" / story, strategy).succeed(280).out.splitlines()

    def test_periodic_work(self, strategy):
        cleared = [f"step {step}: rank 0 clears the bias" for step in (10000, 20000)]
        assert self.tell("periodic_work", strategy) == [*cleared, "largest bias on any rank: 0"]

    def test_search_score(self, strategy):
        scores = [float(line.split()[-1]) for line in self.tell("search_score", strategy)]
        assert scores == sorted(set(scores)) and len(scores) == 3 and scores[-1] > 0.9
        best = max(
            float(row.split(",")[-1] or 0)
            for row in Path("runs/version_2/metrics.csv").read_text().split()[1:]
        )
        assert best == pytest.approx(scores[-1])

    def test_top_k(self, strategy):
        printed = self.tell("top_k", strategy)
        assert sorted(printed) == sorted(str(path) for path in Path.cwd().glob("runs/*/*/*"))
        kept = [re.findall(r"[\d.]+\d", Path(path).name) for path in printed]
        assert len(kept) == 6 and sorted(kept[:3]) == sorted(kept[3:])

    def test_grow_and_refit(self, strategy):
        rounds = self.tell("grow_and_refit", strategy)
        assert (
            len(rounds) == 10 and float(re.match(r"round 10: 9 layers, val_acc (.*?),", rounds[-1])[1]) > 0.9
        )
        assert rounds[-1].endswith("100 validation and 100 test guesses")
