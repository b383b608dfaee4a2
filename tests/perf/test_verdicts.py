"""The verdicts of perf/regress and perf/targets, on made-up figures."""

import random
import sys
import unittest
from pathlib import Path

sys.path.insert(0, str(Path(__file__).parents[2] / "perf"))
from lib.verdicts import chance_of, compare, rate_needed  # noqa: E402

WORKLOADS = [f"workload-{n}" for n in range(13)]


def slower(seed, noise, slowdown=1.0, stalls=0.0):
    """The workloads found slower, when the first is so by that factor and some runs stall."""
    dice = random.Random(seed)

    def run():
        return dice.lognormvariate(0, noise) * (3 if dice.random() < stalls else 1)

    def pair(name):
        return {figure: (slowdown if name == WORKLOADS[0] else 1) * run() / run() for figure in ("time", "CPU")}

    return {finding.workload for finding in compare(WORKLOADS, pair, 0.03) if finding.verdict == "slower"}


class Regressions(unittest.TestCase):
    def test_chances_are_those_of_the_published_tables(self):
        self.assertEqual(chance_of([1, 2, 3, 4, 5]), 1 / 32)
        self.assertEqual(chance_of([-1, -2, -3]), 1)
        # Ten pairs, with ranks that add up to 8 on the other side.
        self.assertEqual(chance_of([1, 2, 3, 4, 5, 6, 7, -8, 9, 10]), 25 / 1024)

    def test_equal_builds_rarely_fail_however_noisy_the_machine(self):
        for noise in 0.02, 0.2, 1.0:
            alarms = sum(bool(slower(seed, noise, stalls=0.1)) for seed in range(1000))
            self.assertLessEqual(alarms, 10, noise)

    def test_slowdown_well_above_the_noise_is_found_in_its_workload_alone(self):
        for seed in range(50):
            self.assertEqual(slower(seed, 0.04, 1.2), {WORKLOADS[0]})

    def test_slowdown_within_the_tolerance_and_speed_up_both_pass(self):
        self.assertEqual(slower(0, 0.001, 1.02) | slower(0, 0.001, 0.5), set())

    def test_bad_spell_during_screening_is_cleared_by_fresh_pairs(self):
        ratios = iter([2.0] * 5 + [1.0] * 14)
        (finding,) = compare(["only"], lambda _: {"time": next(ratios)}, 0.03)
        self.assertEqual((finding.verdict, finding.ratios), ("ok", [1.0] * 14))

    def test_slowdown_that_noise_could_explain_is_called_unsure(self):
        ratios = iter([1.5, 1.4, 0.6] * 7)
        (finding,) = compare(["only"], lambda _: {"time": next(ratios)}, 0.03)
        self.assertEqual(finding.verdict, "unsure")


class Goals(unittest.TestCase):
    def test_share_of_the_relay_decides_whether_it_asks_more_or_less(self):
        for rabbitmq in 1, 1000:
            self.assertEqual(rate_needed({"rabbitmq": 2, "relay": 0.5}, {"rabbitmq": rabbitmq, "relay": 100}), 50)

    def test_row_that_syncs_needs_the_lower_of_its_two_goals(self):
        for disk, needed in (100, 50), (1000, 200):
            self.assertEqual(rate_needed({"rabbitmq": 20, "disk": 0.5}, {"rabbitmq": 10, "disk": disk}), needed)


if __name__ == "__main__":
    unittest.main()
