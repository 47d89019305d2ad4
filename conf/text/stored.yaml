name: stored  # in the files of dataset=hdf5
