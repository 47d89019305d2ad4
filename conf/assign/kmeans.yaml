name: kmeans
seed: ${seed}
