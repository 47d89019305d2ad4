"""Train a model: python train.py dataset=flickr30k assign=learned"""

import sys

import hydra
from omegaconf import DictConfig

from cite.cli.config import check_launcher
from cite.cli.train import run


@hydra.main("conf", "train", version_base="1.3")
def main(config: DictConfig) -> None:
    run(config)


if __name__ == "__main__":
    check_launcher(sys.argv)
    main()
