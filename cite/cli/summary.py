"""A run's metrics, for the screen."""

from pathlib import Path
from typing import Any

from cite.grounding.run_folder import EXAMPLES, METRICS, MODEL

BASELINES = {
    "detector": "Baseline: the untrained detector",
    "whole_photo": "Baseline: the whole photo",
    "random_proposal": "Baseline: a random proposal (chance)",
}


def describe(metrics: dict[str, Any], folder: Path) -> str:
    shares = {
        f"  {name} ({row['phrases']:,})": row["accuracy"]
        for name, row in metrics["by_category"].items()
    }
    lines = ["", *(["Accuracy by category"] if shares else [])]
    shares |= {f"Recall at {rank}": value for rank, value in metrics["recall_at"].items()}
    shares["Oracle recall of the proposals"] = metrics["oracle_recall"]
    shares["Any-box accuracy (not comparable)"] = metrics["any_box_accuracy"]
    if absence := metrics["absence"]:
        shares[f"Present phrases accepted, at {absence['threshold']:.2f}"] = absence[
            "present_accepted"
        ]
        shares["Absent phrases rejected"] = absence["absent_rejected"]
    shares |= {BASELINES[name]: value for name, value in metrics["baselines"].items()}
    lines += [f"{label:<40}{value:>7.1%}" for label, value in shares.items()]

    unknown = metrics["unknown_words"]
    if unknown["occurrences"]:
        lines.append(
            f"Unknown words: {unknown['occurrences']:,} "
            f"(such as {', '.join(unknown['commonest'][:5])}); "
            f"{unknown['phrases_with_no_known_word']:,} phrases have no known word"
        )
    if metrics["skipped_images"]:
        lines.append(
            f"Skipped: {metrics['skipped_images']:,} missing photos with "
            f"{metrics['skipped_phrases']:,} phrases, which these figures leave out"
        )
    if unreadable := metrics["unreadable_images"]:
        lines.append(f"Unreadable photos, counted as misses: {len(unreadable):,}")

    low, high = metrics["accuracy_ci95"]
    lines += [
        "",
        f"Accuracy on {metrics['split']}: {metrics['accuracy']:.2%} (95% interval {low:.1%} to "
        f"{high:.1%}; {metrics['phrases']:,} phrases in {metrics['images']:,} photos)",
    ]
    for name, part in metrics.get("by_dataset", {}).items():
        lines.append(
            f"  {name}, on {part['split']}: {part['accuracy']:.2%} ({part['phrases']:,} phrases)"
        )
    if "accuracy_with_caption" in metrics:
        lines.append(f"With the caption: {metrics['accuracy_with_caption']:.2%}")
    outputs = {"Model": MODEL, "Metrics": METRICS, "Picture of its boxes": EXAMPLES}
    lines += [
        f"{label}: {folder / name}" for label, name in outputs.items() if (folder / name).exists()
    ]
    return "\n".join(lines)
