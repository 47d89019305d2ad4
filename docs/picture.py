"""Draw the README's picture, and let the bundled model find things in it: python docs/picture.py"""

from pathlib import Path

from PIL import Image, ImageDraw

import cite

PHRASES = ["a house", "the tall tree", "a red car", "a small cloud"]


def scene():
    picture = Image.new("RGB", (1600, 800), "#bfe3f5")
    pen = ImageDraw.Draw(picture)
    pen.rectangle((0, 560, 1600, 800), "#8cc56b")
    pen.rectangle((0, 670, 1600, 780), "#6d737a")
    pen.ellipse((1330, 80, 1490, 240), "#ffd23f")
    for x, y, radius in ((760, 170, 45), (825, 140, 62), (895, 170, 45)):
        pen.ellipse((x - radius, y - radius, x + radius, y + radius), "white")
    pen.rectangle((760, 170, 895, 215), "white")

    pen.rectangle((450, 210, 495, 320), "#7a4a3a")
    pen.rectangle((170, 360, 550, 610), "#f6e7c8")
    pen.polygon([(125, 365), (360, 180), (595, 365)], "#a6493a")
    pen.rectangle((325, 470, 395, 610), "#6b4226")
    for x in (205, 435):
        pen.rectangle((x, 420, x + 80, 505), "#8fc9e8", "white", 7)
        pen.line((x + 40, 420, x + 40, 505), "white", 5)

    pen.rectangle((1175, 420, 1220, 620), "#6b4226")
    for x, y, radius in ((1197, 270, 90), (1130, 370, 85), (1265, 370, 85), (1197, 390, 90)):
        pen.ellipse((x - radius, y - radius, x + radius, y + radius), "#2f7d43")

    pen.polygon([(725, 640), (775, 570), (915, 570), (975, 640)], "#d62828")
    pen.rounded_rectangle((660, 630, 1050, 715), 28, "#d62828")
    pen.polygon([(752, 632), (785, 584), (838, 584), (838, 632)], "#d9f0fb")
    pen.polygon([(852, 632), (852, 584), (907, 584), (947, 632)], "#d9f0fb")
    for x in (750, 960):
        pen.ellipse((x - 42, 672, x + 42, 756), "#c9ccd1", "#1e1e1e", 22)
    return picture.resize((800, 400), Image.Resampling.LANCZOS)


if __name__ == "__main__":
    boxed = cite.load().ground(scene(), PHRASES).draw()
    boxed.save(Path(__file__).with_suffix(".png"), optimize=True)
