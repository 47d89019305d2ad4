"""A saved model: save it, load it, ground phrases with it, score it on a data set."""
