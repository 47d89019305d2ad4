name: coarse
