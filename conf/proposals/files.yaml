defaults:
  - base_files

count: ${paper.boxes}
