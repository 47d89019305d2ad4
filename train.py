"""Train a model: python train.py dataset=flickr30k assign=learned"""

from cite.cli.scripts import train

if __name__ == "__main__":
    train()
