"""Train a model: python train.py dataset=flickr30k assign=learned"""

import hydra
from omegaconf import DictConfig

from cite.cli.train import run


@hydra.main("conf", "train", version_base="1.3")
def main(config: DictConfig) -> None:
    run(config)


if __name__ == "__main__":
    main()
