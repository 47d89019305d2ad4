"""Score a saved model: python evaluate.py checkpoint=RUN/model dataset=flickr30k split=test"""

from cite.cli.scripts import evaluate

if __name__ == "__main__":
    evaluate()
