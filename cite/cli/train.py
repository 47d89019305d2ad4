"""The command behind train.py and cite-train."""

import sys
from dataclasses import replace

import hydra
from omegaconf import DictConfig

from cite import ranks
from cite.cli.config import Job, check_launcher, run_job, typed_keys
from cite.cli.experiment import experiment_from
from cite.cli.summary import describe
from cite.grounding.run_folder import write_settings
from cite.training.run import train


def run(config: DictConfig) -> None:
    run_job(config, _train, resumable=True)


def _train(job: Job) -> str:
    experiment = replace(experiment_from(job.values, typed_keys()), cluster=job.cluster)
    ranks.on_main(lambda: write_settings(job.folder, job.values))
    return describe(train(experiment, job.folder), job.folder)


def main() -> None:
    check_launcher(sys.argv)
    hydra.main("pkg://cite.conf", "train", version_base="1.3")(run)()
