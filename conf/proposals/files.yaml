name: files
folder: ???  # holds <photo id>.txt, with x0 y0 x1 y1 a line, best first
count: ${paper.boxes}
corners: exclusive  # inclusive0 or inclusive1: first and last pixel, counted from 0 or 1
