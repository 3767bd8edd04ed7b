"""What `adapt` says at the end of one run."""

from collections.abc import Iterator
from typing import Any

from dtape_cli.cli.flags import for_the_terminal
from dtape_cli.cli.output import rendered, tables_as_text
from dtape_cli.cli.results import ResultOptions
from dtape_cli.text import printable


def findings(record: dict[str, Any], results: ResultOptions) -> str:
    from rich.text import Text

    from dtape_cli.analysis.tables import build_tables
    from dtape_cli.analysis.wording import verdict_sentences

    result = record["result"]
    paragraphs = []
    if "verdict" in result:
        *sentences, headline = map(for_the_terminal, verdict_sentences(result))
        paragraphs.append(rendered([Text("\n".join(sentences)), Text(f"\n{headline}", "bold")]))
    elif result["mean_error"] is not None:
        paragraphs.append(tables_as_text(build_tables([record])))
    if remarks := " ".join(_remarks(result, results)):
        paragraphs.append(rendered([Text(printable(remarks))]))
    return "\n\n".join(paragraphs)


def _remarks(result: dict[str, Any], results: ResultOptions) -> Iterator[str]:
    verdict = result.get("verdict")
    if verdict is None and result["mean_error"] is None:
        yield "There are no labels, so the error is unknown. --predictions writes the results."
    if verdict is None and result["parts"]:
        shares = ", ".join(f"{part} {share:.0f}%" for part, share in result["parts"].items())
        yield f"Parts in use, as shares of the images: {shares}."
    if verdict and verdict["changed"] and results.to_label:
        yield f"Fill in the labels of {results.to_label}, and run this again with --labels in place of --to-label."
    elif verdict and verdict["changed"] and verdict["says"] == "unknown" and not results.state:
        yield "To find out, add --to-label FILE.csv: it lists up to 40 pictures to label."
    if result["health"] and result["health"]["collapsed"]:
        yield "The predictions collapsed into a few classes, so do not rely on them."
    if saved := result.get("saved_model"):
        why = f", since {saved['reason']}" if saved["reason"] else ""
        yield (
            f"The saved model has the {saved['weights']} weights{why}. Run frozen, it agrees with "
            f"{saved['agreement']:.1f}% of this run's predictions."
        )
