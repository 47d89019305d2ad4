"""A conditional head that reads a phrase word by word, and compares its candidates."""

from collections.abc import Sequence
from typing import ClassVar, NamedTuple

import torch
from pydantic import Field
from torch import Tensor, nn
from torch.nn import functional as F
from torch.nn.utils.rnn import pad_sequence

from cite.boxes import HIT_IOU, area
from cite.model.assignments import Assigner, Assignment
from cite.model.base import NETWORKS, Criterion, Network
from cite.model.layers import silent
from cite.model.reader_losses import ClassGrid, ReaderCriterion, ReaderOutputs, log_complement
from cite.model.records import Instances, Outputs, Queries, Sizes
from cite.model.relations import (
    LANDMARK_CUES,
    RIVAL_CUES,
    landmark_cues,
    noticed_logits,
    rival_cues,
)
from cite.model.reranker import SCORE_GAIN, Ranking, Reranker, RerankerNetwork
from cite.model.shortlist import (
    GEOMETRY,
    USUAL_LOGIT,
    Shortlist,
    dot_with_regions,
    geometry,
    pick,
    sides,
)
from cite.model.tokens import SentenceEncoder, Tokens, role_marks, summed
from cite.model.zero_shot import NOTHING, detector_logits
from cite.phrases import Phrases
from cite.reading import COLOURS, GAP, ROLE_COUNT, noun_of, plain_name
from cite.wordings import is_plural, names_one

TOKEN_WIDTH, MESSAGE_WIDTH = 64, 48
LANDMARKS = 8  # the best boxes of each token
TOKEN_CUES = 8 + LANDMARK_CUES
OBJECT_MOVE = 0.3  # the largest correction of an object's edge, in its box's sides
COLOUR_SLOPE, COLOUR_TRUST = 3, 3.5  # at first: a colour that trails the best by 1.2 is in doubt
ROLE_GAIN = 0.3  # beside an embedding of length one


@NETWORKS.register("reader")
class Reader(Reranker):
    unions: int = Field(default=6, ge=0)
    spread: float = Field(default=0.35, ge=0, le=1)
    # At most so many are generated for a photo in each epoch, from its instances or its captions.
    expressions: int = Field(default=6, ge=0, le=100)
    mirror: bool = True  # half the time, mirror a photo's boxes and swap "left" and "right"

    reads_words: ClassVar[bool] = True

    def build(self, sizes: Sizes, assignment: Assignment) -> Network:
        return ReaderNetwork(self, sizes, assignment)

    def criterion(self, assigner: Assigner) -> Criterion:
        return ReaderCriterion(assigner, self.l1, self.spread, self.regression)


class Scene(NamedTuple):
    features: Tensor  # (photos, R, D): the detector's, at unit scale
    scales: Tensor  # (photos, R): what they were divided by
    regions: Tensor  # (photos, R, H)
    boxes: Tensor  # (photos, R, 4) in [0, 1], corrected
    quality: Tensor  # (photos, R): added to the logit of any name
    prompts: Phrases
    meanings: Tensor  # (prompts, H)


class Evidence(NamedTuple):
    """(rows, R) logits of all a photo's boxes, for a prompt or for a phrase's subject."""

    detected: Tensor  # the detector's own
    objects: Tensor  # of being one such object
    meant: Tensor  # of being what a person means by it


class Reading(NamedTuple):
    found: Evidence  # of each shown token
    subject: Evidence  # of each pair
    states: Tensor  # of each token
    gist: Tensor  # (pairs, H)


class Answer(NamedTuple):
    """For some (photo, phrase) pairs."""

    subject: Evidence
    best: Tensor  # (pairs, B): the boxes on the shortlist
    direct: Tensor  # (pairs, C): the logits before attention
    ranking: Ranking
    fitting: Tensor  # (pairs, B): the logit of being an object that fits the whole phrase
    presence: Tensor
    coloured: Tensor  # (pairs,): the log probability that the likely box has the colours asked for
    gist: Tensor  # (pairs, H)


class ReaderNetwork(RerankerNetwork):
    """Untrained, it answers as the detector does for the phrase's first name."""

    def __init__(self, settings: Reader, sizes: Sizes, assignment: Assignment) -> None:
        super().__init__(settings, sizes, assignment, sizes.embedding + ROLE_COUNT)
        hidden = 4 * settings.M
        self.objectness = silent(hidden, 5)
        self.object_keys = silent(hidden, hidden + 1)
        self.trust = nn.Parameter(torch.zeros(2))
        self.sentences = SentenceEncoder(hidden + 2, TOKEN_WIDTH, settings.dropout)
        self.gist = nn.Linear(TOKEN_WIDTH, hidden)
        self.aim = silent(hidden, hidden)

        self.message = nn.Linear(TOKEN_CUES, MESSAGE_WIDTH)
        self.voice = nn.Linear(TOKEN_WIDTH, 2 * MESSAGE_WIDTH)
        self.hearing = nn.Linear(MESSAGE_WIDTH, hidden)
        self.wants = silent(TOKEN_WIDTH, 2 * TOKEN_CUES)  # of a box, and for presence
        self.first_look = silent(hidden, 2)  # at whether a box fits, and whether it counts
        self.places = silent(TOKEN_WIDTH, RIVAL_CUES + GEOMETRY)
        self.rivals = nn.Linear(RIVAL_CUES, hidden)
        self.rival_gain = nn.Linear(hidden, hidden)
        self.fitting = silent(settings.M, 1)
        self.colour_keys = nn.Buffer(torch.zeros(len(COLOURS), sizes.key))
        self.colour_check = silent(TOKEN_WIDTH, 2)

    def assigned_by(self, phrases: Phrases, texts: Sequence[str]) -> Tensor:
        """A phrase's subject, and the kinds of thing that it says about it."""
        return with_roles(phrases.embeddings, role_marks(texts))

    def look(self, queries: Queries) -> Scene:
        assert queries.prompts is not None
        seen = torch.stack([photo.view_boxes for photo in queries.photos])
        features, scales, regions = self.embed_regions(queries, seen)
        quality, moves = self.objectness(regions).float().split([1, 4], dim=2)
        boxes = torch.stack([photo.unit_boxes for photo in queries.photos])
        # An empty box is one that its tile has given up.
        quality = quality[..., 0].where(area(boxes) > 0, NOTHING)
        boxes = (boxes + OBJECT_MOVE * moves.tanh() * sides(boxes)).clamp(0, 1)
        meanings = self.embed_text(queries.prompts)
        return Scene(features, scales, regions, boxes, quality, queries.prompts, meanings)

    def _matches(self, scene: Scene, keys: Tensor, photo_of: Tensor) -> Tensor:
        return dot_with_regions(keys * keys.shape[1] ** -0.5, scene.regions, photo_of).float()

    def detect(self, scene: Scene, photo_of: Tensor, prompt_of: Tensor) -> tuple[Tensor, Tensor]:
        """The first two parts of `Evidence`, for (photo, prompt) pairs in photo order."""
        detected = detector_logits(scene.prompts, scene.features, photo_of, prompt_of)
        detected = detected * scene.scales[photo_of]
        keys = self.object_keys(scene.meanings)[prompt_of]
        behind = (detected - detected.amax(1, keepdim=True)).clamp_min(-6)
        objects = detected + SCORE_GAIN * (
            self.trust[0] * behind + self.trust[1] * (detected - USUAL_LOGIT)
        )
        objects = objects + self._matches(scene, keys[:, 1:], photo_of) + keys[:, :1] + 1
        return detected, objects + scene.quality[photo_of]

    def answer(self, scene: Scene, tokens: Tokens, photo_of: Tensor, weights: Tensor) -> Answer:
        """`weights` (pairs, K) are the concepts'."""
        read = self._read(scene, tokens, photo_of)
        boxes, subject = scene.boxes.detach(), read.subject
        shortlist, best = self.shortlist(
            boxes, scene.regions, photo_of, subject.meant, subject.detected
        )
        objects = subject.objects.gather(1, best)
        margins = self._colour_margins(scene, tokens, photo_of, best, _surest(shortlist, objects))
        cues = _token_cues(
            read.found, boxes, photo_of[tokens.askers], shortlist, best, tokens.askers
        )
        cues = torch.cat([cues, margins[..., None]], dim=2)
        shortlist, candidates = self._compare(read, tokens, shortlist, cues, objects)
        ranking = self.judge(shortlist, candidates, weights)
        changes = self.fitting(ranking.fused[:, : best.shape[1]])[..., 0].float()
        fitting = objects + SCORE_GAIN * changes
        strengths = [subject.objects, subject.detected + 2, fitting.detach(), objects]
        presence, coloured = self._presence(read, tokens, ranking, cues, strengths)
        return Answer(
            subject, best, shortlist.logits, ranking, fitting, presence, coloured, read.gist
        )

    def _read(self, scene: Scene, tokens: Tokens, photo_of: Tensor) -> Reading:
        photos, prompts = tokens.search_photos, tokens.search_prompts
        detected, objects = self.detect(scene, photos, prompts)
        # Free text rewards groups and the likeliest thing, which detection must not learn.
        objects = objects.detach()
        meant = objects + self._matches(scene, self.retune(scene.meanings)[prompts], photos)
        found = Evidence._make(
            rows.index_select(0, tokens.searches) for rows in (detected, objects, meant)
        )
        meanings = scene.meanings[prompts[tokens.searches]].float()
        peaks = torch.stack([found.objects.amax(1) + 1, found.detected.amax(1) + 3], dim=1) / 2
        inputs = torch.cat([self.dropout(meanings), peaks], dim=1)
        states, shares, gist = self.sentences(tokens, inputs, len(photo_of))
        detected, objects, meant, meanings = (
            summed(rows * shares[:, None], tokens.askers, len(photo_of))
            for rows in (*found, meanings)
        )
        gist = meanings + self.gist(gist)
        meant = meant + self._matches(scene, self.aim(gist), photo_of)
        return Reading(found, Evidence(detected.detach(), objects.detach(), meant), states, gist)

    def _colour_margins(
        self, scene: Scene, tokens: Tokens, photo_of: Tensor, best: Tensor, judges: Tensor
    ) -> Tensor:
        """(shown, C): how far a colour's logit trails the likeliest colour's; 0 for other words."""
        with torch.autocast(photo_of.device.type, enabled=False):
            logits = pick(scene.features, photo_of, best) @ self.colour_keys.T
            logits = (logits * pick(scene.scales, photo_of, best)[..., None]).mT @ judges.float().mT
        margins = (logits - logits.amax(1, keepdim=True)).clamp_min(-4)
        colours = tokens.colours[tokens.shown]
        return margins[tokens.askers, colours.clamp_min(0)] * (colours >= 0)[:, None]

    def _compare(
        self, read: Reading, tokens: Tokens, shortlist: Shortlist, cues: Tensor, objects: Tensor
    ) -> tuple[Shortlist, Tensor]:
        """The shortlist with new logits, and the candidates' states."""
        count, singles = objects.shape
        # Each token tells each candidate how well it fits: by a sum, and by a message.
        states, signs = read.states[tokens.shown], tokens.signs[tokens.shown, None, None]
        wanted = self.wants(states).float()[:, None, :TOKEN_CUES]
        gain, shift = self.voice(states)[:, None].chunk(2, dim=2)
        messages = (self.message(cues) * (1 + gain) + shift).relu() * signs
        candidates = self.candidates(shortlist, self.condition(read.gist))
        candidates = candidates + self.hearing(summed(messages, tokens.askers, count))
        fits, counts = self.first_look(candidates.relu()).float().unbind(2)
        logits = (
            shortlist.logits + fits + summed((cues * wanted * signs).sum(2), tokens.askers, count)
        )

        # Positions come second, since "the left red ball" is the leftmost of the red ones.
        noticed = noticed_logits(shortlist.boxes[:, :singles], objects)
        with torch.autocast(cues.device.type, enabled=False):
            rivals = rival_cues(
                shortlist.boxes,
                shortlist.relations[:, :, :singles, 0],
                (noticed + SCORE_GAIN * counts[:, :singles]).sigmoid(),
                logits[:, :singles].detach().softmax(1),
            )
        places = self.places(read.states).float() * (tokens.signs * (tokens.roles != GAP))[:, None]
        layout = torch.cat([rivals, geometry(shortlist.boxes)], dim=2)
        logits = logits + (layout * summed(places, tokens.owners, count)[:, None]).sum(2)
        candidates = candidates + self.rivals(rivals) * (1 + self.rival_gain(read.gist)[:, None])
        return shortlist._replace(logits=logits), candidates

    def _presence(
        self, read: Reading, tokens: Tokens, ranking: Ranking, cues: Tensor, logits: list[Tensor]
    ) -> tuple[Tensor, Tensor]:
        """From all the likely boxes, so that a near-tie between two cannot flip it."""
        askers, count = tokens.askers, len(read.gist)
        states, affirmed = read.states[tokens.shown], tokens.signs[tokens.shown] > 0
        beliefs = ranking.logits.detach().softmax(1)[..., None]
        strengths = torch.stack([row.logsumexp(1) for row in logits], dim=1)
        pooled = torch.cat([read.gist, (beliefs * ranking.tokens).sum(1), strengths / 2], dim=1)
        seen = (beliefs[askers] * cues).sum(1)
        unmet = (seen * self.wants(states).float()[:, TOKEN_CUES:]).sum(1) * affirmed
        presence = strengths[:, 0] + self.presence(pooled)[:, 0] + summed(unmet, askers, count)

        # A product, so that no certainty about the ball makes up for its being blue.
        slope, trust = self.colour_check(states).float().unbind(1)
        margins = seen[:, -1]
        checks = F.logsigmoid((COLOUR_SLOPE + slope) * margins + COLOUR_TRUST + SCORE_GAIN * trust)
        coloured = summed(checks * (tokens.colours[tokens.shown] >= 0) * affirmed, askers, count)
        doubts = torch.stack([-presence, log_complement(coloured)]).logsumexp(0)
        return coloured - doubts, coloured

    def _answer(self, queries: Queries, scene: Scene) -> tuple[Answer, Tensor, Tensor | None]:
        """For the distinct pairs; which of them each query is; and the concept logits."""
        photo_of, phrase_of, pair_of = queries.distinct()
        texts = [queries.texts[row] for row in phrase_of.tolist()]
        tokens = Tokens.of(texts, photo_of, queries.prompt_rows)
        concepts = self.assigner(self.assigned_by(queries.phrases, queries.texts), queries.texts)
        answer = self.answer(scene, tokens, photo_of, concepts.weights[phrase_of])
        return answer, pair_of, concepts.logits

    def forward(self, queries: Queries) -> Outputs:
        scene = self.look(queries)
        answer, pair_of, _ = self._answer(queries, scene)
        named = pair_of.new_tensor(list(map(names_one, queries.texts)))[queries.phrase_of]
        return self.outputs_of(queries, scene, answer, pair_of, named.bool())

    def outputs_of(
        self, queries: Queries, scene: Scene, answer: Answer, pair_of: Tensor, named: Tensor
    ) -> Outputs:
        """`named` (Q,) is `names_one` of each query."""
        outputs = self.outputs(
            queries, answer.gist[pair_of], answer.ranking, answer.presence, pair_of
        )
        objects = Instances(
            scene.boxes[queries.photo_of] * queries.frames(),
            answer.subject.objects[pair_of].where(named[:, None], -torch.inf),
        )
        return outputs._replace(fit=answer.coloured[pair_of], objects=objects)

    def instances(self, queries: Queries) -> Instances:
        """A photo at a time, since their numbers of tiles differ."""
        parts = [
            self._instances(queries.select((queries.photo_of == photo).nonzero()[:, 0]))
            for photo in queries.photo_of.unique()
        ]
        boxes = pad_sequence([boxes for boxes, _ in parts], batch_first=True)
        logits = pad_sequence([row for _, rows in parts for row in rows], True, -torch.inf)
        # It has learned that a group is no object, but a plural asks the detector for groups.
        plural = [is_plural(noun_of(queries.texts[row])) for row in queries.phrase_of.tolist()]
        return Instances(boxes[queries.photo_of] * queries.frames(), logits, plural)

    def _instances(self, queries: Queries) -> tuple[Tensor, Tensor]:
        """A bare name needs no reading, and has no limit on its objects."""
        scene = self.look(queries)
        names = [plain_name(queries.texts[row]) for row in queries.phrase_of.tolist()]
        rows = [queries.prompt_rows.get((name, True), 0) for name in names]
        _, logits = self.detect(scene, queries.photo_of, queries.photo_of.new_tensor(rows))
        if described := [query for query, name in enumerate(names) if not name]:
            asked = queries.select(queries.photo_of.new_tensor(described))
            answer, pair_of, _ = self._answer(asked, scene)
            logits[described] = fitting_objects(answer)[pair_of]
        return scene.boxes[0], logits

    def forward_training(self, batch: Queries) -> ReaderOutputs:
        scene = self.look(batch)
        answer, pair_of, concept_logits = self._answer(batch, scene)
        ranking, grid = answer.ranking, ClassGrid.of(batch)
        found = self.detect(scene, grid.photos, grid.prompts) if len(grid.photos) else None
        return ReaderOutputs(
            stages=self.stages(
                batch,
                scene.boxes.detach(),
                answer.subject.meant,
                answer.gist[pair_of],
                ranking,
                pair_of,
            ),
            direct=answer.direct[pair_of],
            fitting=answer.fitting[pair_of],
            presence=answer.presence[pair_of],
            coloured=answer.coloured[pair_of],
            concept_logits=concept_logits,
            grid=grid,
            objects=scene.boxes,
            class_logits=found[1] if found else None,
        )


def with_roles(subjects: Tensor, marks: Tensor) -> Tensor:
    return torch.cat([subjects.float(), ROLE_GAIN * marks.to(subjects.device, torch.float)], dim=1)


def fitting_objects(answer: Answer) -> Tensor:
    """(pairs, R). A box that missed the shortlist loses as much as the last one on it."""
    losses = answer.fitting - answer.subject.objects.gather(1, answer.best)
    others = answer.subject.objects + losses[:, -1:].clamp_max(0)
    return others.scatter(1, answer.best, answer.fitting)


def _surest(shortlist: Shortlist, objects: Tensor) -> Tensor:
    """(pairs, C, B): each candidate by the surest boxes on its objects. Others blur colours."""
    singles = objects.shape[1]
    twins = shortlist.relations[:, :singles, :singles, 0] > HIT_IOU
    twins = twins | torch.eye(singles, dtype=torch.bool, device=twins.device)
    return shortlist.means @ (2 * objects[:, None]).where(twins, 4 * NOTHING).softmax(2)


def _token_cues(
    found: Evidence,
    boxes: Tensor,
    photo_of: Tensor,
    shortlist: Shortlist,
    best: Tensor,
    askers: Tensor,
) -> Tensor:
    """What each shown token finds at and around each of its phrase's candidates."""
    detected, objects, meant = (rows.gather(1, best[askers]) @ shortlist.means.T for rows in found)
    top, landmarks = found.meant.detach().topk(min(LANDMARKS, boxes.shape[1]))
    own = [
        (objects - USUAL_LOGIT) / 2,
        2 * objects.sigmoid(),
        (meant - top[:, :1]) / 2,
        meant - meant.mean(1, keepdim=True),
        (detected + 5) / 2,
        (detected - found.detected.amax(1, keepdim=True)) / 2,
        detected - detected.mean(1, keepdim=True),
    ]
    around = landmark_cues(
        shortlist.boxes[askers],
        pick(boxes, photo_of, landmarks),
        top.softmax(1),
        found.objects.gather(1, landmarks).sigmoid(),
    )
    return torch.cat([torch.stack(own, dim=2).clamp(-10, 10), around], dim=2)
