name: flickr30k
root: data/flickr30k
