"""An instance head's answers to phrases that single out some objects of its classes."""

from dataclasses import replace

import torch
from torch import Tensor
from torch.nn.utils.rnn import pad_sequence

from cite.grounding.saved import Model
from cite.layouts import Placed
from cite.model import Instances, Queries, decode_instances
from cite.selecting import LEFT_OUT, Selection


def selected_instances(
    model: Model, queries: Queries, selections: dict[int, Selection], detecting: bool
) -> Instances:
    """`queries.phrase_of` numbers the classes. The network runs once for all that are needed."""
    wanted = [
        selections.get(query, Selection([place]))
        for query, place in enumerate(queries.phrase_of.tolist())
    ]
    classes = [[*one.subjects, *one.landmarks] for one in wanted]
    counts = list(map(len, classes))
    repeated = queries.select(torch.repeat_interleave(torch.tensor(counts)))
    found = model.instances(replace(repeated, phrase_of=torch.cat([*map(torch.tensor, classes)])))
    parts = (values.float().cpu().split(counts) for values in (found.boxes, found.logits))
    answers = [
        _chosen(model, selection, boxes[0], logits, frame, detecting)
        for selection, frame, boxes, logits in zip(wanted, queries.frames(), *parts, strict=True)
    ]
    boxes, logits = (list(values) for values in zip(*answers, strict=True))
    return Instances(pad_sequence(boxes, True), pad_sequence(logits, True, -torch.inf))


def _chosen(
    model: Model,
    selection: Selection,
    boxes: Tensor,
    logits: Tensor,
    frame: Tensor,
    detecting: bool,
) -> tuple[Tensor, Tensor]:
    """`logits` has a row for each subject, and then for each landmark."""
    split = len(selection.subjects)
    kinds = torch.stack([rows.amax(0) for rows in (logits[:split], logits[split:]) if len(rows)])
    if selection.takes_all:
        return boxes, kinds[0]
    found = decode_instances(Instances(boxes.expand(len(kinds), -1, -1), kinds), model.detection)
    objects, landmarks = (
        [Placed(*box) for box in (found.boxes[found.query == kind] / frame).tolist()]
        for kind in (0, 1)
    )
    if rows := selection.choose(objects, landmarks, detecting):
        return found.boxes[rows], found.logits[rows]
    best = kinds[0].argmax(keepdim=True)
    return boxes[best], kinds[0, best] + LEFT_OUT
