name: detector  # set by the top-level detector.*
