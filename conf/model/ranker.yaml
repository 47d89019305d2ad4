name: ranker
K: 4
M: 24
l1: 5.0e-5
dropout: 0.1
shortlist: 20  # boxes a phrase
unions: 9  # running unions of the best boxes, for plural phrases
layers: 2  # of attention among the candidates
regression: true  # correct the boxes, from the concept embeddings
joint: true  # predict a caption's phrases together
distinct: 0.0  # the weight of the term that keeps concepts apart
spread: 0.5  # of the ranking loss: 0 rewards any hit, 1 shares the reward among all hits
voting: true  # average and rescore overlapping candidates
