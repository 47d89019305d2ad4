"""Score a saved model: python evaluate.py checkpoint=RUN/model dataset=flickr30k split=test"""

import hydra
from omegaconf import DictConfig

from cite.cli.evaluate import run


@hydra.main("conf", "evaluate", version_base="1.3")
def main(config: DictConfig) -> None:
    run(config)


if __name__ == "__main__":
    main()
