"""The page, in a real browser."""

import html
import json
import os
import re
import shutil
import subprocess

import pytest
from torch import nn

import subgraph_extract as se

from .helpers import Net, rounded, sqnr, tokens

BROWSER = next(
    filter(None, map(shutil.which, ["chromium", "chromium-browser", "google-chrome"])), None
)
NAME = "<img src=x onerror=alert(1)>"
# Clicks a column twice, and leaves what it saw in the title.
DRIVER = """<script>
const table = document.querySelector('table');
const head = [...table.tHead.rows[0].cells].find(cell => cell.textContent == 'output_sqnr');
const shown = () => [...table.tBodies[0].rows].map(row => row.cells[0].textContent);
const names = () => (head.firstChild.click(), shown());
document.title = JSON.stringify({
  up: names(), down: names(), images: document.images.length,
  loaded: performance.getEntriesByType('resource').length,
  overflows: document.documentElement.scrollWidth > innerWidth,
  headings: [...document.querySelectorAll('.verdict b, h2')].map(x => x.textContent),
});
</script>"""


@pytest.mark.skipif(BROWSER is None, reason="needs Chromium or Chrome")
@pytest.mark.parametrize("layers", [20, 200])
def test_it_leads_with_the_verdict_sorts_and_loads_nothing(layers, tmp_path):
    def forward(m, x):
        for block in m.blocks:
            x = x + block(x) / 8
        return getattr(m, NAME)(x)

    blocks = nn.ModuleList(nn.Linear(8, 8) for _ in range(layers - 1))
    model, data = Net(forward, blocks=blocks, **{NAME: nn.Linear(8, 4)}), [tokens(16, 8)]
    quantized, path = rounded(model), tmp_path / "page.html"
    blame = se.sensitivity(model, quantized, data)
    se.compare(model, quantized, data).save_html(path, blame)
    path.write_text(path.read_text().replace("</body>", f"{DRIVER}</body>"))
    flags = ["--headless", "--disable-gpu", "--no-first-run", "--disable-background-networking"]
    flags += [
        "--disable-component-update",
        "--window-size=1200,900",
        f"--user-data-dir={tmp_path}/user",
    ]
    flags += ["--no-sandbox"] * (hasattr(os, "geteuid") and os.geteuid() == 0)
    page = subprocess.run(
        [BROWSER, *flags, "--dump-dom", path.as_uri()], capture_output=True, text=True, timeout=120
    )
    seen = json.loads(html.unescape(re.search("<title>(.*?)</title>", page.stdout)[1]))
    assert seen["up"] == [row["label"] for row in blame] == seen["down"][::-1]
    assert f"weight of `{NAME}`" in seen["up"] and not (
        seen["images"] or seen["loaded"] or seen["overflows"]
    )
    verdict = "differs noticeably from" if sqnr(quantized, model, data) < 30 else "is close to"
    assert sqnr(quantized, model, data) > 15 and blame.summary["agreement"] > 0.85
    assert seen["headings"][:2] == [f"The quantized model {verdict} the float one.", "What to mend"]
