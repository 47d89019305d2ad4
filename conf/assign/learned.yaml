name: learned
penalty: l1  # or entropy; model.l1 is its weight
hard: false  # attend to one embedding alone
