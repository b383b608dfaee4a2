"""Judges measured figures: whether a build is slower beyond noise, and whether a goal holds."""

import statistics
from collections import Counter
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass
from math import log

# Pairs of runs that pick out suspects, and fresh pairs that then judge each.
SCREENING_PAIRS, JUDGING_PAIRS = 5, 14
# The most often that a whole comparison of equal builds may fail.
FALSE_ALARMS = 0.01

# For each figure of a workload, the new build's cost over the old one's, from one pair of runs.
Pair = Mapping[str, float]


@dataclass
class Finding:
    workload: str
    figure: str
    ratios: Sequence[float]
    # "ok", "slower", or "unsure" where the median is past the tolerance but noise could explain it.
    verdict: str


def chance_of(excesses: Sequence[float]) -> float:
    """How often noise that is symmetric about zero leans this far above it: Wilcoxon's signed-rank test, exact."""
    ranked = list(enumerate(sorted(excesses, key=abs), start=1))
    ways = Counter({0: 1})
    for rank, _ in ranked:
        ways += Counter({total + rank: count for total, count in ways.items()})
    observed = sum(rank for rank, excess in ranked if excess > 0)
    return sum(count for total, count in ways.items() if total >= observed) / (1 << len(ranked))


def compare(workloads: Iterable[str], pair: Callable[[str], Pair], tolerance: float) -> list[Finding]:
    """The pairs that raise a suspicion take no part in judging it, since they were picked for looking bad."""

    def measure(names: Iterable[str], rounds: int) -> dict[tuple[str, str], list[float]]:
        ratios: dict[tuple[str, str], list[float]] = {}
        # By rounds, so that one spell of noise cannot cover all the pairs of a workload.
        for name in list(names) * rounds:
            for figure, ratio in pair(name).items():
                ratios.setdefault((name, figure), []).append(ratio)
        return ratios

    def is_past(ratios: Sequence[float]) -> bool:
        return statistics.median(ratios) > 1 + tolerance

    screened = measure(workloads, SCREENING_PAIRS)
    suspects = [key for key, ratios in screened.items() if is_past(ratios)]
    judged = measure(dict.fromkeys(name for name, _ in suspects), JUDGING_PAIRS)
    findings = []
    for key, ratios in {**screened, **{key: judged[key] for key in suspects}}.items():
        verdict = "ok"
        if is_past(ratios):
            chance = chance_of([log(ratio / (1 + tolerance)) for ratio in ratios])
            verdict = "slower" if chance <= FALSE_ALARMS / len(suspects) else "unsure"
        findings.append(Finding(*key, ratios, verdict))
    return findings


def rate_needed(goal: Mapping[str, float], others: Mapping[str, float]) -> float:
    """The least rate that meets a goal, given the rates of RabbitMQ, the relay and the disk loop."""
    needs = {name: share * others[name] for name, share in goal.items()}
    return needs["relay"] if "relay" in needs else min(needs.values())
