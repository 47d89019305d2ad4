"""The command behind evaluate.py and cite-evaluate."""

from pathlib import Path
from typing import Literal

import hydra
from omegaconf import DictConfig
from pydantic import ConfigDict

from cite.cli.config import CommonOptions, Job, run_job, typed_keys
from cite.cli.summary import describe
from cite.datasets import DATASETS
from cite.errors import CiteError
from cite.features.proposal_files import ProposalFiles
from cite.grounding.evaluation import evaluate
from cite.grounding.grounder import find_model
from cite.grounding.saved import load_model
from cite.pipeline.cache import Cache
from cite.registry import parse

# The data sets' presets bring these into the config, but the saved model decides them.
TRAINING_KEYS = (
    "recipe",
    "proposals",
    "regions",
    "text",
    "model",
    "assign",
    "sampling",
    "optim",
    "init_from",
    "system",
)


class EvaluateOptions(CommonOptions):
    model_config = ConfigDict(extra="ignore")

    checkpoint: str
    split: Literal["train", "val", "test"]
    proposals_folder: Path | None


def run(config: DictConfig) -> None:
    run_job(config, _evaluate)


def _evaluate(job: Job) -> str:
    options, typed = parse(EvaluateOptions, job.values), typed_keys()
    for key in typed:
        if key.partition(".")[0] in TRAINING_KEYS:
            raise CiteError(f"{key} cannot be set here: the saved model decides it.")
    dataset = DATASETS.build(options.dataset)
    model = load_model(find_model(options.checkpoint), options.trainer.device())
    trained_on = model.config.training.get("dataset", dataset.name)
    if "dataset" not in typed and dataset.name == "shapes" != trained_on:
        raise CiteError(f"Name the data set to evaluate on, as in dataset={trained_on}.")

    # Unless told otherwise, compute as the training run did, so that its figure repeats.
    if "trainer.precision" in typed:
        model.config.precision = options.trainer.precision
    storage = options.cache_storage if "cache_storage" in typed else model.config.storage
    if options.proposals_folder:
        if not (model.encoders and isinstance(model.encoders.proposer, ProposalFiles)):
            raise CiteError("proposals_folder is for models trained with proposals=files.")
        model.encoders.proposer.folder = options.proposals_folder
    cache = Cache(options.cache_dir)
    metrics = evaluate(model, dataset, options.split, job.folder, cache, storage, options.baseline)
    return describe(metrics, job.folder)


main = hydra.main("pkg://cite.conf", "evaluate", version_base="1.3")(run)
