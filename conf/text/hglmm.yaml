name: hglmm
vectors: hub  # captions; a word2vec, GloVe or fastText file; or a gensim name
model: sentence-transformers/all-MiniLM-L6-v2  # for vectors=hub
revision: null
caption_dimensions: 300  # for vectors=captions
max_vocabulary: 500000  # entries read from a file
components: 30
rounds: 10
dimensions: 6000
phrases_per_dimension: 8  # a small data set supports fewer dimensions
pca_phrases: 12000
seed: 0
