"""A run's metrics, for the screen."""

from functools import reduce
from operator import getitem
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
    shares["Calibration error of the scores"] = metrics["calibration"]["error"]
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
    if trained_on := metrics["trained_on_images"]:
        lines.append(f"Left out: {trained_on:,} photos that the model was trained on")
    if metrics.get("best_epoch") == 0:
        lines.append("No epoch did better on val than the model before training, so that is saved.")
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
    if "detection" in metrics:
        lines += _detection(metrics["detection"], metrics["split"])
    outputs = {"Model": MODEL, "Metrics": METRICS, "Picture of its boxes": EXAMPLES}
    lines += [
        f"{label}: {folder / name}" for label, name in outputs.items() if (folder / name).exists()
    ]
    return "\n".join(lines)


def _detection(own: dict[str, Any], split: str) -> list[str]:
    """A column for the model, and one for the untrained detector."""
    columns = {"Model": own} | ({"Untrained": own["untrained"]} if "untrained" in own else {})

    def row(label: str, *keys: str, form: str = ".1%") -> str:
        values = (reduce(getitem, keys, column) for column in columns.values())
        cells = ("-" if value is None else format(value, form) for value in values)
        return f"{label[:39]:<40}" + "".join(f"{cell:>10}" for cell in cells)

    return [
        "",
        f"{'Every instance':<40}" + "".join(f"{name:>10}" for name in columns),
        *(row(f"  AP of {name}", "ap_by_class", name) for name in own["ap_by_class"]),
        *(row(f"AP of {size} objects", "ap_by_size", size) for size in own["ap_by_size"]),
        row(f"Precision, at a score of {own['threshold']:.2f}", "precision"),
        row("Recall", "recall"),
        row("Miscounted objects in a photo", "count_error", form=".2f"),
        row("AP50", "ap50"),
        row(f"AP on {split} ({own['objects']:,} objects)", "ap"),
    ]
