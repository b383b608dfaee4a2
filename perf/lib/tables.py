"""The tables of perf/targets: each figure with its goal, and whether that holds."""

from collections.abc import Iterator
from configparser import ConfigParser
from statistics import median

from lib import harness
from lib.measurements import SMALLER, Runs, Values
from lib.verdicts import rate_needed

Row = dict[str, str]
Sides = dict[str, list[harness.Run]]

NAMES = {
    "leveret": "leveret",
    "busy-poll": "leveret, busy polling",
    "rabbitmq": "RabbitMQ",
    "relay": "Relay",
    "disk": "Disk loop",
}
MARKS = {
    "†": "The generator was over 90% busy, so the rate is a lower bound.",
    "‡": "RabbitMQ ran with a tenth of the objects or fewer, since it takes minutes to set them all up.",
    "§": "Paced, so the ratio is that of the CPU for each delivery.",
}


class Goals(ConfigParser):
    def optionxform(self, optionstr: str) -> str:
        return optionstr


GOALS = Goals(interpolation=None, delimiters="=")
GOALS.read(harness.PERF / "goals.ini")


def shares(goal: str) -> dict[str, float]:
    return {name: float(share) for name, share in map(str.split, goal.split(","))}


def feature_goal(name: str) -> dict[str, float]:
    return shares(GOALS["features"].get(name, GOALS["features"]["others"]))


def rate(runs: list[harness.Run]) -> float:
    return median(run.rate for run in runs)


def cpu(runs: list[harness.Run]) -> float:
    return median(run.cpu for run in runs)


def nanos_each(runs: list[harness.Run]) -> float:
    return median(run.nanos_each for run in runs)


def load(runs: list[harness.Run]) -> str:
    return f"{cpu(runs):.0%}, {harness.duration(nanos_each(runs))}"


def is_paced(sides: Sides) -> bool:
    return bool(sides["leveret"][0].fields["workload"]["rate"])


def speeds(sides: Sides) -> dict[str, float]:
    """What the ratios are made of. On a schedule all rates are the same, and the CPU tells brokers apart."""
    return {side: 1 / nanos_each(runs) if is_paced(sides) else rate(runs) for side, runs in sides.items()}


def verdict(holds: bool) -> str:
    return "yes" if holds else "**no**"


def rate_row(name: str, sides: Sides) -> Row:
    def shown(side: str) -> str:
        is_floor = median(run.fields["generator_busy"] for run in sides[side]) > 0.9 and not is_paced(sides)
        return harness.scaled(rate(sides[side])) + " †" * is_floor + " ‡" * (side == "rabbitmq" and name in SMALLER)

    ours, speed = sides["leveret"], speeds(sides)
    rates = [run.rate for run in ours]
    row = {
        "Workload": name,
        "leveret": shown("leveret"),
        "Spread": f"±{(max(rates) - min(rates)) / 2 / rate(ours):.0%}" if len(ours) > 1 else "",
        "Its CPU": load(ours),
        **dict.fromkeys(
            ["RabbitMQ", "RabbitMQ's CPU", "× RabbitMQ", "Relay or disk", "Relay's CPU", "Share of that"], ""
        ),
    }
    if peer := sides.get("rabbitmq"):
        row["RabbitMQ"] = shown("rabbitmq")
        row["RabbitMQ's CPU"] = load(peer)
        row["× RabbitMQ"] = harness.digits(speed["leveret"] / speed["rabbitmq"]) + " §" * is_paced(sides)
    for limit in {"relay", "disk"} & set(sides):
        row["Relay or disk"] = shown(limit)
        row["Relay's CPU"] = load(sides[limit]) if limit == "relay" else ""
        row["Share of that"] = f"{speed['leveret'] / speed[limit]:.0%}"
    return row


def judged_rate(name: str, sides: Sides, goal: dict[str, float]) -> Row:
    if not set(goal) <= set(sides):
        return rate_row(name, sides)
    words = {side: f"{share:g} ×" if side == "rabbitmq" else f"{share:.0%} of {side}" for side, share in goal.items()}
    wording = f"{words.pop('relay')} ({''.join(words.values())})" if "relay" in goal else " or ".join(words.values())
    speed = speeds(sides)
    holds = speed["leveret"] >= rate_needed(goal, speed)
    return {**rate_row(name, sides), "Goal": wording.removesuffix(" ()"), "Holds": verdict(holds)}


def crossing(runs: Runs) -> Iterator[Row]:
    for name, sides in runs.items():
        if "two-shards" in sides:
            one, moved, two = (nanos_each(sides[side]) for side in ("leveret", "two-shards", "crossing"))
            figures = {"One shard": one, "Two shards": moved, "Two, with fixed connections": two}
            most = GOALS["crossing"][name]
            yield {
                "Workload": name,
                **{column: harness.duration(nanos) for column, nanos in figures.items()},
                "Ratio": f"{two / one:.2f}",
                "Goal": most,
                "Holds": verdict(two / one <= float(most)),
            }


def latency(runs: Runs) -> Iterator[Row]:
    def micros(sides: Sides, side: str, percentile: str) -> float:
        return float(median(run.latency[percentile] for run in sides[side]))

    for key, text in GOALS["latency"].items():
        (name, percentile, mode), goal = key.split(), shares(text)
        if not (sides := runs.get(name)):
            continue
        row = {"Workload": f"{name}, {percentile}" + ", busy polling" * (mode == "busy-poll")}
        for column, side in ("leveret", mode), ("RabbitMQ", "rabbitmq"), ("Relay", "relay"):
            row[column] = f"{harness.duration(micros(sides, side, percentile) * 1e3)} at {cpu(sides[side]):.0%}"
        most_cpu = goal.pop("cpu", None)
        ((other, most),) = goal.items()
        ratio = micros(sides, mode, percentile) / micros(sides, other, percentile)
        yield {
            **row,
            "Ratio": f"{ratio:.2f}",
            "Goal": f"{most:g} × {other.replace('rabbitmq', 'RabbitMQ')}" + (f" at {most_cpu:.0%}" if most_cpu else ""),
            "Holds": verdict(ratio <= most and (not most_cpu or cpu(sides[mode]) <= most_cpu)),
        }


def churn(runs: Runs) -> Iterator[Row]:
    for name, sides in runs.items():
        least = GOALS["churn"].getfloat(name)
        goal = {"Goal": harness.scaled(least), "Holds": verdict(rate(sides["leveret"]) >= least)} if least else {}
        yield {**rate_row(name, sides), **goal}


def footprint(values: Values) -> Iterator[Row]:
    for name, most in GOALS["footprint"].items() if values else ():
        figure = median(values[name])
        yield {"What": name, "leveret": harness.digits(figure), "Goal": most, "Holds": verdict(figure <= float(most))}


def markdown(runs: dict[str, Runs], footprints: Values) -> str:
    standard, features = runs.get("throughput", {}), runs.get("features", {})
    rates = "a second. CPU is the share of a core, and the time for each."
    sections = {
        f"Throughput\n\nDeliveries {rates}": [
            judged_rate(name, sides, shares(GOALS["throughput"][name])) for name, sides in standard.items()
        ],
        "Crossing shards\n\nCPU for each delivery.": list(crossing(standard)),
        "Latency\n\nPublish to delivery, at the broker's share of a core.": list(latency(runs.get("latency", {}))),
        f"Features\n\nDeliveries {rates}": [
            judged_rate(name, sides, feature_goal(name)) for name, sides in features.items()
        ],
        f"Churn\n\nOperations {rates}": list(churn(runs.get("churn", {}))),
        "Footprint": list(footprint(footprints)),
    }
    blocks = []
    for heading, rows in sections.items():
        if rows:
            table = harness.table(rows)
            blocks += [f"## {heading}", table, *(f"{mark} {note}" for mark, note in MARKS.items() if mark in table)]
    return "\n\n".join(blocks) + "\n"
