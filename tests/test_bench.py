import csv
import json
import shutil

import numpy as np
import pytest
from servers import serving

import cite
from cite.cli.main import main
from cite.matching import benchmarks
from cite.matching.evaluation import paired_figures

CAPTIONS = ["a red circle is above a square", "a man is holding a sign", "a dog, running"]


@pytest.fixture
def bench(tiny_siglip, tiny_detectors, capsys):
    models = ["--encoder", tiny_siglip, "--detector", str(tiny_detectors["owlvit"])]

    def run(*arguments):
        main(["bench", *map(str, arguments), *models, "--precision", "float32"])
        output = capsys.readouterr().out
        return json.loads(output) if "--json" in arguments else output

    run.matcher = cite.Matcher(*models[1::2], precision="float32")
    return run


def write(path, rows, **options):
    with path.open("w", newline="", encoding="utf-8-sig") as file:
        writer = csv.DictWriter(file, list(rows[0]), **options)
        writer.writeheader()
        writer.writerows(rows)


@pytest.fixture
def comvg(shapes_root, tmp_path):
    (tmp_path / "comvg_images").mkdir()
    for number in range(5):
        source = shapes_root / f"flickr30k-images/test{number}.jpg"
        shutil.copy(source, tmp_path / f"comvg_images/{number}.jpg")
    rows = [
        {
            "sentence": CAPTIONS[n % 3],
            "pos_triplet": "man,hold,sign",
            "pos_image_id": n % 5,
            "neg_image_id": (n + 1 + n // 5) % 5,
            "neg_value": benchmarks.KINDS[n // 4],
        }
        for n in range(12)
    ]
    write(tmp_path / "ComVG.csv", rows)
    return rows


def test_comvg_is_each_row_matched_alone(bench, comvg, tmp_path):
    result = bench("comvg", tmp_path, "--json")
    assert result["rows"] == 12 and list(result["methods"]) == ["global", "gclip", "default"]
    for method, figures in result["methods"].items():
        hits = [
            bench.matcher.match(
                tmp_path / f"comvg_images/{row['pos_image_id']}.jpg", row["sentence"], method
            ).score
            > bench.matcher.match(
                tmp_path / f"comvg_images/{row['neg_image_id']}.jpg", row["sentence"], method
            ).score
            for row in comvg
        ]
        assert 0 < figures["accuracy"] == np.mean(hits) < 1
        assert figures["by_kind"]["verb"] == {"rows": 4, "accuracy": np.mean(hits[4:8])}

    write(tmp_path / "ComVG.csv", comvg, delimiter=";")
    assert bench("comvg", tmp_path, "--json") == result
    assert "Gain over global" in bench("comvg", tmp_path, "--given-triplets")


def test_no_row_leaves_the_denominator(bench, comvg, tmp_path):
    write(tmp_path / "ComVG.csv", [comvg[0], comvg[2] | {"neg_image_id": 2}])  # the second is a tie
    (tmp_path / "comvg_images/1.jpg").write_text("no")
    result = bench("comvg", tmp_path, "--json")
    assert (result["rows"], len(result["unreadable_images"])) == (2, 1)
    assert {figures["accuracy"] for figures in result["methods"].values()} == {0}
    (tmp_path / "comvg_images/1.jpg").unlink()
    with pytest.raises(SystemExit, match="1 photos are missing"):
        bench("comvg", tmp_path)
    write(tmp_path / "ComVG.csv", [comvg[0] | {"pos_image_id": "../2"}])
    with pytest.raises(SystemExit, match="line 2"):
        bench("comvg", tmp_path)


def test_svo_probes_fetches_on_request_and_reports_coverage(bench, comvg, tmp_path):
    asked = []

    def answer(request):
        asked.append(request.path)
        if request.path in ("/0", "/1", "/moved"):
            name = request.path.replace("moved", "2")
            return 200, {}, (tmp_path / f"comvg_images{name}.jpg").read_bytes()
        return {"/2": (302, {"location": "/moved"}, b""), "/3": (200, {}, b"<p>For sale")}.get(
            request.path, (404, {}, b"")
        )

    with serving(answer) as address:
        rows = [
            {key: row[key] for key in ("sentence", "pos_image_id", "neg_image_id")}
            | {"pos_triplet": "['man,hold,sign', 'man,wear,hat']"}
            | {f"{side}_url": f"{address}/{row[f'{side}_image_id']}" for side in ("pos", "neg")}
            | {f"{k}_neg": row["neg_value"].startswith(k) for k in ("subj", "verb", "obj")}
            for row in comvg
        ]
        write(tmp_path / "svo_probes.csv", rows)
        for arguments in ([], ["--fetch"]):
            with pytest.raises(SystemExit, match="No row has both"):
                bench("svo", tmp_path, *arguments)
        assert not asked
        result = bench("svo", tmp_path, "--fetch", "--allow-private", "--json")
    assert result["fetch"] == {"already there": 0, "fetched": 3, "not a photo": 1, "HTTP 404": 1}
    assert sorted(path.name for path in (tmp_path / "images").iterdir()) == [
        "0.jpg",
        "1.jpg",
        "2.jpg",
    ]
    usable = [row for row in comvg if max(row["pos_image_id"], row["neg_image_id"]) < 3]
    assert result["coverage"] == {"rows": len(usable), "of": 12}
    write(tmp_path / "ComVG.csv", usable)
    assert bench("comvg", tmp_path, "--json")["methods"] == result["methods"]


def test_retrieval_is_a_search_for_each_caption(bench, shapes_root, tmp_path):
    photos = sorted(shapes_root.glob("*/train*.jpg"))[:16]
    (tmp_path / "val2017").mkdir()
    for photo in photos:
        shutil.copy(photo, tmp_path / "val2017")
    content = {
        "images": [{"id": 7 + n, "file_name": photo.name} for n, photo in enumerate(photos)],
        "annotations": [{"image_id": 7 + n % 16, "caption": CAPTIONS[n % 3]} for n in range(32)],
    }
    (tmp_path / "captions_val2017.json").write_text(json.dumps(content))
    result = bench("coco", tmp_path, "--json")
    index = cite.PhotoIndex(tmp_path / "val2017", bench.matcher)
    for method, figures in result["methods"].items():
        found = {c: [r.image.name for r in index.search(c, method=method)] for c in CAPTIONS}
        for rank in (1, 5):
            hits = [photos[n % 16].name in found[CAPTIONS[n % 3]][:rank] for n in range(32)]
            assert figures["recall_at"][str(rank)] == np.mean(hits)
    assert bench("coco", tmp_path, "--paper", "--json")["rows"] == 16
    assert "R@1" in bench("flickr30k", shapes_root, "--paper")


def test_the_papers_sample_is_seeded():
    whole = benchmarks.Retrieval(
        list(range(1500)), [(f"{n % 1500} {n}", n % 1500) for n in range(4500)]
    )
    first, again, other = (whole.as_in_the_paper(seed) for seed in (0, 0, 1))
    assert first == again != other and len(set(first.photos)) == len(first.captions) == 1000
    assert all(int(caption.split()[0]) == first.photos[at] for caption, at in first.captions)


def test_intervals_are_paired_and_resample_photos():
    hits, photos = np.arange(100) < 50, np.arange(100)[:, None]
    single = paired_figures({"global": hits, "same": hits}, photos)["same"]
    assert single["gain_ci95"] == [0, 0] and single["ci95"] == pytest.approx([0.4, 0.6], abs=0.015)
    repeated = paired_figures({"global": hits.repeat(9)}, photos.repeat(9, 0))["global"]
    assert repeated["ci95"] == pytest.approx(single["ci95"])
