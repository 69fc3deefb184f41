"""A status in words for someone who is no statistician."""

from ppl_bandits.service.status import DELTA, Status

_UNITS = {"day": 86_400, "hour": 3600, "minute": 60, "second": 1}
_LONGEST_LABEL = 60
_LEAST_LEAD, _MANY_YOUNG = 0.05, 0.1
# So many decisions with next to no rewards are unlikely to be chance.
_MANY_DECISIONS = 100


def percent(share: float) -> str:
    """Never 100% or 0% for what is only close to that."""
    if 0 < share < 0.005:
        return "<1%"
    return ">99%" if 0.995 <= share < 1 else f"{share:.0%}"


def chance(share: float) -> str:
    """One that is estimated from draws is never certain."""
    return percent(min(max(share, 1e-9), 1 - 1e-9))


def duration(seconds: float) -> str:
    # "90 minutes" says more than "2 hours".
    fitting = (x for x in _UNITS.items() if seconds >= 2 * x[1] or seconds == x[1])
    unit, length = next(fitting, ("second", 1))
    count = max(round(seconds / length), 1)
    return f"{count:,} {unit}{'s' * (count != 1)}"


def _quoted(label: object) -> str:
    text = str(label)
    return f"“{text[:_LONGEST_LABEL]}{'…' * (len(text) > _LONGEST_LABEL)}”"


def verdict(status: Status) -> tuple[str, str, str]:
    """The banner's style, its headline and its text."""
    arms, found = status.arms, status.verdict
    if not status.decisions and not arms["pulls"].any():
        return "idle", "No data yet", "The service is ready, and waits for its first request."
    if "p_best" not in arms:
        return "unclear", "No verdict", str(status.obstacle)
    if len(arms) == 1:
        return "idle", "One arm", "There is nothing to compare it with."
    if found is not None and found.objection is not None:
        return "unclear", "No verdict", found.objection
    if not arms["pulls"].any() and status.terms.default_reward is None:
        return "idle", "No rewards yet", "The bandit is trying the arms, and waits for results."
    average = "" if status.averaged_over is None else " on average"
    if found is not None and found.stop:
        risk = {
            "proven": f"The risk that this is wrong is at most {DELTA:.0%}.",
            "approximate": f"The risk that this is wrong is about {DELTA:.0%} or less.",
            "unproven": "That holds for the recent past, and comes with no guarantee.",
        }[found.guarantee]
        among = "" if found.require is None else " that meets the requirement"
        claim = f"{_quoted(found.arm)} is the best arm{among}{average}."
        return "stop", "Clear winner", f"{claim} {risk}"
    best = arms["p_best"].iloc[0]
    odds = chance(best).replace(">", "over ")
    lead = f"{_quoted(arms.index[0])} leads{average}, and its chance of being best is {odds}."
    lead = "No arm stands out." if best < _LEAST_LEAD else lead
    if found is None:
        return "unclear", "No verdict", f"{lead} {status.obstacle}"
    text = f"{lead} The bandit goes on learning, and favours the arms that look good."
    if best > 1 - DELTA:
        text = f"{lead} The bar for a winner is higher, since a lead can come and go by luck."
    if found.young > _MANY_YOUNG * status.decisions:
        text += f" The latest {found.young:,} decisions are too recent to count towards a winner."
    return "continue", "No winner yet", text


def advice(status: Status) -> list[str]:
    """What the one who runs the service should know."""
    found = []
    if status.terms.default_reward is None and status.waiting > max(
        status.decisions / 2, _MANY_DECISIONS
    ):
        found.append(
            "Most decisions have had no reward. If silence means failure, as with no click, every "
            "arm looks too good: start the service with a timeout and a default reward."
        )
    if status.verdict is not None and status.verdict.conflict:
        found.append(
            "The rewards are at odds with what the model expects. Check that its priors suit "
            "their scale."
        )
    return found
