"""Say in plain words what the attacks found, and what to do about it."""

from statistics import fmean

from flwr_vfl.audit.privacy.examination import ATTACKS, Attacker
from flwr_vfl.audit.privacy.label_verdicts import (
    Figures,
    gradient_verdict,
    packing_verdict,
    sums_verdict,
)
from flwr_vfl.audit.section import Level, Verdict
from flwr_vfl.models.task import METRIC_NAMES

# Shares of the way from the best guess that needs no attack to a perfect reconstruction.
_MUCH, _SOME = 0.5, 0.15
_SHOWN_COLUMNS, _NAMED_PARTIES = 10, 6

_WHO: dict[Attacker, str] = {
    "no data": "A label holder that follows the protocol and has no data of this kind",
    "known rows": "A label holder that follows the protocol and knows a few hundred of the rows",
    "cheating": "A label holder that sends false gradients and has some data of this kind",
    "insistent": "A label holder that also claims many targets, or trains again and again,",
}


def verdicts(findings: Figures) -> list[Verdict]:
    """Return the verdicts on the labels, one for each kind of label holder, and any gaps."""
    labels, packed = findings["labels"], (findings["budgets"] or {}).get("packed")
    found = [gradient_verdict(labels)] if labels and labels["parties"] else []
    found += [sums_verdict(findings), packing_verdict(packed, labels)] if packed else []
    found += [verdict for attacker in _WHO if (verdict := _features(findings, attacker))]
    found += [
        Verdict("bad", f"'{name}': {party['warning']}")
        for name, party in findings["parties"].items()
        if party["warning"]
    ]
    if skipped := findings["skipped"]:
        more = f" The privacy part lists {len(skipped) - 1} more gaps." if skipped[1:] else ""
        found.append(Verdict("caution", f"Privacy was not fully measured. {skipped[0]}{more}"))
    return found


def best_columns(party: Figures) -> list[str]:
    """Return the columns that any attack recovered best, best first."""
    best: dict[str, float] = {}
    for leak in party["attacks"].values():
        for column, share in leak.get("columns", {}).items():
            best[column] = max(share, best.get(column, 0))
    return sorted(best, key=lambda column: -best[column])[:_SHOWN_COLUMNS]


def _gain(leak: Figures, party: Figures) -> tuple[float, str]:
    """Return how far an attack got beyond the baselines, and that in words."""
    baselines = party["baselines"].values()

    def beyond(value: float, floor: float) -> float:
        # Where the label all but gives a column away, its last few percent are no great leak.
        return (value - floor) / max(1 - floor, 0.25)

    rate, chance = leak["identified"], 1 / leak["lineup"]
    floor = max(chance, *(baseline["identified"] for baseline in baselines))
    gains = [(beyond(rate, floor), f"{rate:.0%} of rows are identified")]
    columns = []
    for column, share in leak.get("columns", {}).items():
        floor = max(baseline.get("columns", {}).get(column, 0) for baseline in baselines)
        columns.append((beyond(share, floor), f"{share:.0%} of the column '{column}' is recovered"))
    if columns and party["limits"]["levels"]:
        # Any useful score follows some column closely, which is a part of the data and not much.
        gain, words = max(columns)
        gain = min(gain, max(_SOME, fmean(gain for gain, _ in columns)))
        mean = f"against {fmean(leak['columns'].values()):.0%} of the average column"
        return max(gain, gains[0][0]), f"{gains[0][1]} and {words}, {mean}"
    return max(gains + columns, key=lambda gain: gain[0])


def _level(gain: float) -> Level:
    return "bad" if gain >= _MUCH else "caution" if gain >= _SOME else "good"


def _features(findings: Figures, attacker: Attacker) -> Verdict | None:
    results = [
        (*_gain(leak, party), name, ATTACKS[attack].title)
        for name, party in findings["parties"].items()
        for attack, leak in party["attacks"].items()
        if ATTACKS[attack].attacker == attacker
    ]
    if not results:
        return None
    gain, words, worst, attack = max(results)
    level = _level(gain)
    if level == "good":
        return Verdict(
            level,
            f"{_WHO[attacker]} rebuilt little more than it could guess, in the attacks tried. "
            "That is no proof: a longer or better attack may get further.",
        )
    names = list(dict.fromkeys(f"'{r[2]}'" for r in results if _level(r[0]) == level))
    who = ", ".join(names) if len(names) <= _NAMED_PARTIES else f"{len(names)} parties"
    return Verdict(
        level,
        f"{_WHO[attacker]} can rebuild {'much' if level == 'bad' else 'part'} of the data of "
        f"{who}. At worst {words} ('{worst}', {attack}). {_advice(findings, attacker, worst)}",
    )


def _advice(findings: Figures, attacker: Attacker, worst: str) -> str:
    if attacker == "no data" and findings["parties"][worst]["rotation"] == "none":
        return "Give the party a bottom with dense layers, and switch its rotation on."
    if attacker == "no data":
        return (
            "A rotation hides little of a few columns that move together. Set privacy = "
            '"moderate" for that party, or leave its levels at their default.'
        )
    trust = "Leave out any column that the label holder must never learn."
    party = findings["parties"][worst]
    if attacker == "insistent":
        return (
            "A number for 'levels' in a party's own config holds whatever the label holder claims, "
            "and a lower 'max_versions_per_month' allows fewer trainings."
        )
    if levels := party["limits"]["levels"]:
        return f"A row leaves as one of {levels} values, and fewer 'levels' release less. {trust}"
    attack = "known-pairs" if attacker == "known rows" else "steering"
    strict = findings["presets"].get("strict")
    if strict is None or strict["is_current"]:
        return f"More 'noise', a smaller 'width' or fewer 'max_versions' release less. {trust}"
    tried = {name: leaks[attack] for name, leaks in strict["parties"].items() if attack in leaks}
    gain, words = max(_gain(leak, findings["parties"][name]) for name, leak in tried.items())
    rate = max(leak["identified"] for leak in tried.values())
    effect = f'With privacy = "strict", at most {rate:.0%} of rows are identified'
    if (metric := findings["metric"]) and attacker == "known rows":
        now = next(row["score"] for row in findings["presets"].values() if row["is_current"])
        effect += (
            f", and a copy's {METRIC_NAMES[metric]} is {strict['score']:.3f} against {now:.3f}"
        )
    if _level(gain) == "good":
        return f"{effect}. Set it for the parties that need it."
    return f"{effect}. {f'Even then {words}. ' if 'column' in words else ''}{trust}"
