"""Writes small tables and images of each layout into the folders table/ and image/."""

from pathlib import Path

from PIL import Image

TABLES = [
    'a,b\n1,"x\ny"\n,\n3,NA\n',
    "sep=;\na;b\n1.250;0,5\n950;1\nTotal;2\n",
    '# a note\n# a b\n 1   2\n3 "4 5"\n',
    '"a"\t"b"\n"1"\t9007199254740995\ttrue\n',
    '{"a": 1, "b": [1, 2]}\n{"a": null, "b": [3, 4]}\n',
]

for number, text in enumerate(TABLES):
    Path(f"table/{number}").write_text(text)
exif = Image.Exif()
exif[0x112] = 6
for mode, ending in (("RGB", "jpg"), ("CMYK", "jpg"), ("P", "png"), ("I;16", "png")):
    Image.new(mode, (5, 3)).save(f"image/{mode[0]}.{ending}", exif=exif)
