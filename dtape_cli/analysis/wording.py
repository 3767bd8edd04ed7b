"""A run's result in plain sentences, for the terminal and the page."""

from dtape_cli.experiment.records import Record

DRIFT = {
    "little": "The pictures are close to what the model knows",
    "some": "The pictures differ somewhat from what the model knows",
    "large": "The pictures have drifted far from what the model knows",
}
ACTIONS = {
    "batch statistics": "took the normalisation statistics from your pictures",
    "balanced statistics": "took the normalisation statistics from your pictures",
    "equalising": "evened out their contrast",
    "matching": "corrected their sharpness",
    "projection": "restored them with the diffusion model",
    "centring": "removed the model's leaning toward some classes",
    "learning": "trained a copy of the model on them",
}
HEADLINES = {
    "helps": "Verdict: adapting helps.",
    "hurts": "Verdict: adapting hurts. Keep the frozen model.",
    "no clear difference": "Verdict: no clear difference.",
    "unknown": "Verdict: unknown.",
}
NEAR_CHANCE = (
    "Both models are little better than chance. The likely causes are classes in another order than the model's "
    "outputs (see `classes`), and preprocessing other than in its training (see `size`, `mean` and `std`)."
)


def _listed(items: list[str]) -> str:
    return " and ".join(filter(None, [", ".join(items[:-1]), items[-1]]))


def _drift(verdict: Record) -> str:
    if verdict["drift"] is None:
        return "The drift cannot be measured: that takes several pictures, and a model with BatchNorm layers."
    return f"{DRIFT[verdict['drift_is']]} (drift {verdict['drift']:.2f})."


def _action(result: Record) -> str:
    parts = result["parts"]
    if result["health"] is None:
        return "dtape ran the frozen model."
    if not parts:
        return f"dtape adapted with {result['method']}."
    adapted = 100 - parts.get("frozen model", 0)
    if adapted < 1e-6:
        return "dtape saw no sign that adapting would help, so it kept your model as it is."
    actions = list(dict.fromkeys(words for part, words in ACTIONS.items() if part in parts)) or ["adapted"]
    if adapted > 100 - 1e-6:
        return f"dtape {_listed(actions)}."
    return f"For {adapted:.0f}% of them dtape {_listed(actions)}; for the rest it kept your model as it is."


def _errors(verdict: Record) -> str:
    low, high = verdict["interval"]
    change = f"{verdict['change']:+.1f} points (95% interval {low:+.1f} to {high:+.1f})"
    counts = f"{verdict['fixed']:,} fixed, {verdict['broken']:,} broken."
    is_whole = verdict["labelled"] == verdict["images"]
    if verdict["frozen_error"] is not None:
        errors = f"{verdict['frozen_error']:.1f}% frozen and {verdict['adapted_error']:.1f}% adapted"
        sentence = f"The error is {'' if is_whole else 'about '}{errors}, a change of {change}"
    else:
        sentence = f"Over the whole set, the error changes by about {change}"
    return f"{sentence}: {counts}" if is_whole else f"{sentence}. Of {verdict['labelled']:,} labelled: {counts}"


def verdict_sentences(result: Record) -> list[str]:
    """The last is the headline."""
    verdict = result["verdict"]
    changed = round(verdict["changed"] * verdict["images"] / 100)
    sentences = [_drift(verdict), _action(result)]
    if result["health"] is None:
        error = verdict["frozen_error"]
        sentences += [] if error is None else [f"Its error is {error:.1f}%."]
    else:
        sentences.append(f"That changed {changed:,} of {verdict['images']:,} predictions ({verdict['changed']:.1f}%).")
        if verdict["change"] is not None:
            sentences.append(_errors(verdict))
        elif changed:
            sentences.append("Only labels on pictures whose prediction changed can tell whether that helped.")
    if verdict["classes"]:
        classes = [f"{one['class']} ({one['fixed']} fixed, {one['broken']} broken)" for one in verdict["classes"]]
        sentences.append(f"The classes that changed most: {_listed(classes)}.")
    if verdict["unreadable"]:
        sentences.append(f"Unreadable, and passed over: {verdict['unreadable']:,} of the files.")
    if verdict["near_chance"]:
        sentences.append(NEAR_CHANCE)
    return [*sentences, HEADLINES[verdict["says"]]]
