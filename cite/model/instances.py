"""A conditional head that finds every instance of some classes, among all of a detector's boxes."""

from collections.abc import Iterable, Iterator, Mapping
from contextlib import contextmanager
from typing import Any, ClassVar, NamedTuple, Self

import torch
from pydantic import Field
from torch import Tensor, nn
from torch.nn import functional as F
from torch.nn.utils.rnn import pad_sequence

from cite.abilities import Can
from cite.boxes import area, cell_centres, iou
from cite.model.assignments import Assigner, Assignment
from cite.model.base import NETWORKS, Architecture, Criterion, Network, TrainsOn, decayed
from cite.model.instance_losses import InstanceCriterion, InstanceOutputs, Objects, sample_crops
from cite.model.layers import ConceptEmbeddings, silent
from cite.model.records import Instances, Outputs, Queries, Sizes
from cite.model.refiner import Refiner, cut_crops, mirrored, to_boxes
from cite.model.shortlist import GEOMETRY, geometry, sides
from cite.model.zero_shot import NEEDS_DETECTOR
from cite.phrases import Phrases
from cite.regions import Regions
from cite.storage import tensors_digest

LOGIT_GAIN, MOVE_GAIN = 5, 0.3  # on outputs that start at zero
# The detector's own logits confuse fine classes, and a head that trusts them learns less.
DETECTOR_SAY, USUAL_REGION_LOGIT = 0.3, -3.5
FEATURE_NOISE = 0.5  # in training, the deviation of a factor on each of a view's channels
CLUSTER_IOU = 0.6  # boxes that overlap so much are one candidate
FEWEST_CANDIDATES, MOST_CANDIDATES, LEAST_PROBABILITY = 8, 1000, 0.15
TRAINING_CANDIDATES = 40  # of a photo, among which the refiner meets the head's mistakes
CROPS_AT_ONCE = 128
REMEMBERED_PHOTOS = 1000
REFINER_SAY, DOUBT_COST = 0.25, 4  # in a box's log probability
USUAL_CROP_LOGIT = -3


@NETWORKS.register("instances")
class InstanceHead(Architecture):
    M: int = Field(default=64, ge=1, le=512, strict=True)
    dropout: float = Field(default=0.1, ge=0, lt=1)
    hidden: int = Field(default=128, ge=1, le=2048)
    photos: int = Field(default=4, ge=1, le=256)  # in a batch, on each device
    crops: int = Field(default=40, ge=2, le=4096)  # for the refiner, in a batch
    # The ResNet-18 that the refiner starts from, on the hub or in a folder; null for none.
    refiner: str | None = "timm/resnet18.a1_in1k"
    # Whether to tile the large train photos. By default, only if their objects are tiny.
    tiles: bool | None = None
    # The DINOv2 that describes each box beside the detector, on the hub or in a folder; or null.
    encoder: str | None = "facebook/dinov2-small"
    encoder_cells: int = Field(default=24, ge=1, le=128)  # its patches along a side
    # Training fills these in.
    classes: list[str] = Field(default=[])  # canonical
    encoder_size: int = Field(default=0, ge=0)

    trains_on: ClassVar[TrainsOn] = "instances"

    @classmethod
    def defaults(cls) -> dict[str, Any]:
        filled = ("classes", "encoder_size")
        return {name: value for name, value in super().defaults().items() if name not in filled}

    def build(self, sizes: Sizes, assignment: Assignment) -> Network:
        return InstanceNetwork(self, sizes, assignment)

    def criterion(self, assigner: Assigner) -> Criterion:
        return InstanceCriterion(assigner, self.l1)

    def needs(self) -> dict[Can, str]:
        return {Can.SCORE_REGIONS: NEEDS_DETECTOR.format(self.name)}


class Classifier(nn.Module):
    """Each class weighs the K concept embeddings in its own way, and has a vector to match."""

    def __init__(self, settings: InstanceHead, classes: int) -> None:
        super().__init__()
        self.concepts = ConceptEmbeddings(settings.hidden, settings.K, settings.M)
        self.classes = silent(settings.M, classes)

    def forward(self, rows: Tensor, weights: Tensor) -> Tensor:
        """(N, H), (classes, K) -> (N, classes), as one product however many classes there are."""
        keys = weights[..., None] * self.classes.weight[:, None]
        logits = F.linear(self.concepts.embed(rows), keys.flatten(1), self.classes.bias)
        return LOGIT_GAIN * logits.float()


class Scored(NamedTuple):
    """One photo's boxes, in [0, 1]."""

    boxes: Tensor  # (N, 4)
    logits: Tensor  # (N, classes)


class InstanceNetwork(Network):
    """It scores all its classes in every photo, so no phrase depends on which others are asked."""

    def __init__(self, settings: InstanceHead, sizes: Sizes, assignment: Assignment) -> None:
        super().__init__()
        self.settings = settings
        self.memory: dict[str, Scored] | None = None
        self.columns = {text: column for column, text in enumerate(settings.classes)}
        hidden, classes = settings.hidden, len(settings.classes)
        inputs = sizes.region + 1 + settings.encoder_size
        self.keys = nn.Buffer(torch.zeros(classes, sizes.key))
        self.embeddings = nn.Buffer(torch.zeros(classes, sizes.embedding))
        self.counts = nn.Buffer(torch.ones(classes))  # of each class's objects in train
        self.mean = nn.Buffer(torch.zeros(inputs))
        self.deviation = nn.Buffer(torch.ones(inputs))

        self.region_branch = nn.Linear(inputs, hidden)
        self.placement = nn.Linear(GEOMETRY + 5, hidden)
        self.neighbours = nn.Conv2d(hidden, hidden, 3, padding=1, groups=hidden)
        self.mix = nn.Sequential(nn.LayerNorm(hidden), nn.GELU(), nn.Dropout(settings.dropout))
        self.classifier = Classifier(settings, classes)
        self.regressor = nn.Sequential(nn.Linear(hidden, hidden), nn.GELU(), silent(hidden, 4))
        self.refiner = Refiner(hidden, pretrained=settings.refiner is not None)
        self.crop_classifier = Classifier(settings, classes)
        self.assigner = assignment.build(settings.K, sizes.phrase, hidden)

    @torch.no_grad()
    def start(
        self,
        classes: Phrases,
        counts: Tensor,
        photos: Iterable[Regions],
        resnet: Mapping[str, Tensor] | None,
    ) -> None:
        """Take in what stays fixed during training, and the refiner's first weights."""
        self.keys.copy_(classes.keys)
        self.embeddings.copy_(classes.embeddings)
        self.counts.copy_(counts)
        rows = torch.cat([self._inputs([photo.untiled()])[1] for photo in photos])
        self.mean.copy_(rows.mean(0))
        self.deviation.copy_(rows.std(0) + 1e-4)
        if resnet is not None:
            backbone = self.refiner.backbone
            backbone.load_state_dict({name: resnet[name] for name in backbone.state_dict()})

    def train(self, mode: bool = True) -> Self:
        super().train(mode)
        for layer in self.assigner.modules():
            if getattr(layer, "norm", None):  # a few classes give batch norm no statistics
                layer.eval()
        return self

    def concept_weights(self) -> tuple[Tensor, Tensor | None]:
        classes = Phrases.of(self.embeddings, self.keys)
        return self.assigner(classes.vectors(), self.settings.classes)

    def _inputs(self, photos: list[Regions]) -> tuple[Tensor, Tensor]:
        """The detector's features, and what the head reads. Their length varies widely."""
        features = torch.cat([photo.features for photo in photos]).float()
        lengths = features.norm(dim=1, keepdim=True).clamp_min(1e-6)
        inputs = [features / lengths, lengths.log()]
        if self.settings.encoder_size:
            described: list[Any] = [photo.descriptions for photo in photos]
            inputs.append(torch.cat(described).float())
        return features, torch.cat(inputs, dim=1)

    def score_regions(self, photos: list[Regions], weights: Tensor) -> list[Scored]:
        """Each photo's regions, corrected. A tile is seen as a photo of its own."""
        views = torch.cat([photo.views for photo in photos])[:, None]
        boxes = torch.cat([photo.unit_boxes for photo in photos]).view(len(views), -1, 4)
        features, inputs = self._inputs(photos)
        scale = sides(views)
        local = (boxes - views[..., :2].repeat(1, 1, 2)) / scale
        grid = round(boxes.shape[1] ** 0.5)
        cells = cell_centres(grid, boxes.device)
        cues = [
            geometry(local),
            ((cells.repeat(1, 2) - local) / sides(local)).clamp(-2, 2),
            scale[..., :1].log().expand(-1, grid * grid, -1),
        ]
        factors = self.deviation.reciprocal().expand(len(views), 1, -1)
        if self.training:
            factors = factors * (1 + FEATURE_NOISE * torch.randn_like(factors))
        # In place: this is a step's largest array.
        inputs = inputs.view(len(views), grid * grid, -1).sub_(self.mean).mul_(factors)
        rows = (self.region_branch(inputs) + self.placement(torch.cat(cues, dim=2))).flatten(0, 1)
        maps = rows.view(len(views), grid, grid, -1).permute(0, 3, 1, 2)
        rows = self.mix(rows + self.neighbours(maps).permute(0, 2, 3, 1).flatten(0, 2))
        with torch.autocast(features.device.type, enabled=False):
            logits = features @ self.keys.T
        logits = DETECTOR_SAY * logits + USUAL_REGION_LOGIT + self.classifier(rows, weights)
        moves = MOVE_GAIN * self.regressor(rows).float() * (sides(local) * scale).flatten(0, 1)
        counts = [len(photo.boxes) for photo in photos]
        parts = (boxes.flatten(0, 1) + moves).split(counts), logits.split(counts)
        return list(map(Scored, *parts, strict=True))

    def read_crops(self, crops: Tensor, weights: Tensor) -> tuple[Any, Tensor]:
        votes, described = self.refiner(crops)
        return votes, self.crop_classifier(described, weights) + USUAL_CROP_LOGIT

    def refine(self, pixels: Tensor, boxes: Tensor, weights: Tensor) -> tuple[Tensor, Tensor]:
        """Better boxes, and what to add to their log probabilities.

        The second look is at the first one's box, in a mirror. Their errors partly cancel.
        """
        votes, logits = self.read_crops(cut_crops(pixels, boxes), weights)
        first = to_boxes(votes.edges, boxes)
        again, more_logits = self.read_crops(cut_crops(pixels, first).flip(3), weights)
        second = to_boxes(mirrored(again.edges), first)
        opinion = REFINER_SAY * (F.logsigmoid(logits) + F.logsigmoid(more_logits)) / 2
        doubt = DOUBT_COST * (votes.doubt + again.doubt) / 2
        return ((first + second) / 2).clamp(0, 1), opinion - doubt[:, None]

    def find(self, photo: Regions) -> Scored:
        """One photo's candidates."""
        assert photo.pixels is not None
        weights, _ = self.concept_weights()
        (regions,) = self.score_regions([photo], weights)
        boxes, probabilities = cluster(regions, area(photo.boxes) > 0)
        torch._check(boxes.shape[0] > 0)  # which an export cannot tell
        parts = [boxes] if torch.compiler.is_exporting() else boxes.split(CROPS_AT_ONCE)
        refined = (self.refine(photo.pixels, part, weights) for part in parts)
        boxes, changes = map(torch.cat, zip(*refined, strict=True))
        return Scored(boxes, (probabilities * changes.exp()).logit(1e-7))

    def _recalled(self, photo: Regions) -> Scored:
        if self.memory is None:
            return self.find(photo)
        key = tensors_digest({"boxes": photo.boxes.cpu(), "features": photo.features.cpu()})
        found = self.memory.get(key) or self.find(photo)
        if len(self.memory) < REMEMBERED_PHOTOS:
            self.memory[key] = found
        return found

    @contextmanager
    def remembering(self) -> Iterator[None]:
        self.memory = {}
        try:
            yield
        finally:
            self.memory = None

    def instances(self, queries: Queries) -> Instances:
        found = list(map(self._recalled, queries.photos))
        boxes = pad_sequence([photo.boxes for photo in found], batch_first=True)
        logits = pad_sequence([photo.logits for photo in found], True, -torch.inf)
        columns = self._columns(queries)
        return Instances(
            boxes[queries.photo_of] * queries.frames(), logits[queries.photo_of, :, columns]
        )

    def forward(self, queries: Queries) -> Outputs:
        return self.instances(queries).best_stands_for_presence()

    def forward_training(self, batch: Queries) -> InstanceOutputs:
        weights, concept_logits = self.concept_weights()
        regions = self.score_regions(batch.photos, weights)
        objects = Objects.of(batch, self._columns(batch), len(self.columns))
        with torch.no_grad():
            candidates = [
                cluster(scored, area(photo.boxes) > 0, TRAINING_CANDIDATES, 0)[0]
                for scored, photo in zip(regions, batch.photos, strict=True)
            ]
            crops = sample_crops(
                batch.photos, objects, candidates, self.counts, self.settings.crops
            )
        votes, crop_logits = self.read_crops(crops.pixels, weights)
        return InstanceOutputs(objects, regions, crops, votes, crop_logits, concept_logits)

    def _columns(self, queries: Queries) -> Tensor:
        columns = queries.phrase_of.new_tensor([self.columns[text] for text in queries.texts])
        return columns[queries.phrase_of]

    def parameter_groups(self) -> list[dict[str, Any]]:
        return decayed(self, 0.05)


def cluster(
    regions: Scored, usable: Tensor, most: int = MOST_CANDIDATES, least: float = LEAST_PROBABILITY
) -> tuple[Tensor, Tensor]:
    """One box for each likely object, whatever its class: the weighted mean of those on it.

    Gives those boxes, and each class's highest probability among the boxes that they stand for.
    """
    from torchvision.ops import nms

    strengths = regions.logits.amax(1).sigmoid() * usable
    strengths, order = strengths.topk(min(len(strengths), 4 * MOST_CANDIDATES, 6 * most))
    boxes, probabilities = regions.boxes[order].clamp(0, 1), regions.logits[order].sigmoid()
    kept = nms(boxes, strengths, CLUSTER_IOU)[:most]
    ranks = torch.ones_like(kept).cumsum(0)
    kept = kept[(strengths[kept] >= least) | (ranks <= FEWEST_CANDIDATES)]
    own = kept[:, None] == torch.arange(len(boxes), device=kept.device)
    members = ((iou(boxes[kept], boxes) > CLUSTER_IOU) & (strengths > 0)) | own
    votes = members * (strengths.square() + 1e-20)
    cluster_of, member = members.nonzero(as_tuple=True)
    rows = cluster_of[:, None].expand(-1, probabilities.shape[1])
    pooled = probabilities[kept].scatter_reduce(0, rows, probabilities[member], "amax")
    return votes / votes.sum(1, keepdim=True) @ boxes, pooled
