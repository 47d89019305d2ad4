name: random
seed: ${seed}
