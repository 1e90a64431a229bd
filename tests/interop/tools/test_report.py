"""`fulmen report`, used in headless Chromium, in a namespace that has no network."""

import html
import json
import re
from pathlib import Path

from jobs import FULMEN, Job, scenario

NASTY = [
    "</script><script>document.title='ran'</script>",
    "<img src=x onerror=alert(1)>",
    "__proto__",
    '=a,"b"',
    "損失",
]
# It acts as a reader would, and reports what the page then shows.
READER = """<script>
const seen = { title: document.title };
const all = (selector) => [...document.querySelectorAll(selector)];
const texts = (selector) => all(selector).map((node) => node.textContent);
const chart = all("#curves .card").find((card) => card.firstChild.textContent === "val_loss").lastChild;
const pictures = [chart.toDataURL()];
const click = (node) => { node.click(); pictures.push(chart.toDataURL()); };
Object.assign(seen, { curves: texts("#curves h3"), scatters: texts("#scatters h3") });
seen.images = all("img").length;
const head = () => all("th").find((node) => node.textContent === "val_loss");
seen.orders = [0, 1].map(() => { head().click(); return texts("tbody td:first-child"); });
const box = chart.getBoundingClientRect();
chart.dispatchEvent(new MouseEvent("mousemove", { clientX: box.right, clientY: box.bottom }));
seen.tip = texts("#tip:not([hidden])");
chart.dispatchEvent(new MouseEvent("mouseleave"));
for (const node of [all("#log")[0], all("#switches input")[0]]) {
  click(node);
  seen.rows = texts("tbody td:first-child");
  click(node);
}
seen.pictures = pictures.map((picture) => pictures.indexOf(picture));
document.body.replaceChildren(document.createElement("output"));
document.body.firstChild.textContent = JSON.stringify(seen);
</script>"""


def read_in_chromium():
    Job(FULMEN, "report").succeed()
    page = Path("report.html").read_text()
    assert not re.search(r"https?://|<link|\bsrc=\"", page)
    Path("read.html").write_text(page + READER)
    browser = ["chromium", "--headless", "--no-sandbox", "--disable-gpu", "--user-data-dir=profile"]
    browser += ["--window-size=1400,1000", "--dump-dom", Path("read.html").absolute().as_uri()]
    shown = Job("unshare", "--net", "--map-root-user", *browser).succeed().out
    return json.loads(html.unescape(re.search(r"<output>(.*)</output>", shown)[1]))


def test_a_reader_can_sort_hover_and_switch_and_names_stay_text():
    names = "[" + ", ".join(json.dumps(name) for name in NASTY) + "]"
    slow, fast = NASTY[1], "fast"
    scenario("fit", trainer__run_name=slow, model__lr=0.001, model__names=names).succeed()
    scenario("fit", trainer__run_name=fast, model__lr=0.05).succeed()
    seen = read_in_chromium()
    assert (seen["title"], seen["images"], seen["scatters"]) == ("runs", 0, ["lr"])
    assert sorted(seen["curves"]) == sorted([*NASTY, "train_loss", "val_loss"])
    assert seen["orders"] == [[fast, slow], [slow, fast]] and seen["rows"] == [fast]
    loss = json.loads(Path("runs/fast/run.json").read_text())["metrics"]["val_loss"]
    assert seen["tip"] == [f"fastval_loss is {loss:.6g} at step 35"]
    # The log scale and a run's switch each change the picture, and change it back.
    assert seen["pictures"] == [0, 1, 0, 3, 0]


def test_a_long_curve_keeps_its_spike_and_its_gap():
    rows = [
        f"0,{step},{ {77_777: 1e6, 150_001: 'nan'}.get(step, 1 / (1 + step)) }" for step in range(200_000)
    ]
    Path("runs/long").mkdir(parents=True)
    Path("runs/long/metrics.csv").write_text("\ufeffepoch,step,val_loss\r\n" + "\r\n".join(rows))
    assert read_in_chromium()["curves"] == ["val_loss"]
    page = Path("report.html").read_text()
    assert "77777.0,1000000.0" in page and "150001.0,null" in page and len(page) < 100_000
