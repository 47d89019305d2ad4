name: pixels
grid: 8
