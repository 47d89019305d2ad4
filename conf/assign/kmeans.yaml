name: kmeans
seed: ${seed}
soft: false  # weigh every embedding by how near its centre is
