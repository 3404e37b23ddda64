"""The HTML report in headless Chromium."""

import html
import itertools
import json
import math
import re
import shutil
import subprocess

import pytest
import report_samples as samples

CHROMIUM = next(filter(None, map(shutil.which, ["chromium", "google-chrome", "chromium-browser"])), None)
pytestmark = pytest.mark.skipif(not CHROMIUM, reason="no Chromium on the PATH; install Debian's package chromium")

OFFLINE = ["--disable-background-networking", "--disable-component-update", "--host-resolver-rules=MAP * ~NOTFOUND"]
WATCH = "<script>errors = []; onerror = (message) => errors.push(message)</script>"
PROBE = """<script>
const $ = (selector) => document.querySelector(selector);
const texts = (selector) => [...document.querySelectorAll(selector)].map((element) => element.textContent);
const seen = (() => { PROBE })();
document.body.textContent = JSON.stringify({ errors, seen });
</script>"""


@pytest.fixture
def visit(gradparity, tmp_path):
    """Opens the report's page, runs `probe` in it, and gives back what that returns."""

    def run(report, probe, *flags):
        (tmp_path / "in.json").write_text(json.dumps(report))
        page = gradparity("report", tmp_path / "in.json", "--html", "-").stdout
        path = tmp_path / "page.html"
        path.write_text(page.replace("<head>", "<head>" + WATCH) + PROBE.replace("PROBE", probe))
        command = [CHROMIUM, "--headless", "--no-sandbox", "--disable-gpu", f"--user-data-dir={tmp_path / 'profile'}"]
        command += [*OFFLINE, *flags, "--window-size=1280,800", "--dump-dom", path.as_uri()]
        dom = subprocess.run(command, capture_output=True, text=True, timeout=120, check=True).stdout
        result = json.loads(html.unescape(re.search("<body>(.*)</body>", dom, re.DOTALL)[1]))
        assert result["errors"] == []
        return result["seen"]

    return run


def contrast(first, second):
    """The contrast ratio of two CSS colours, as the web's accessibility guidelines define it."""

    def luminance(colour):
        levels = [int(level) / 255 for level in re.findall(r"\d+", colour)]
        linear = [level / 12.92 if level <= 0.04045 else ((level + 0.055) / 1.055) ** 2.4 for level in levels]
        return 0.2126 * linear[0] + 0.7152 * linear[1] + 0.0722 * linear[2] + 0.05

    return max(luminance(first), luminance(second)) / min(luminance(first), luminance(second))


@pytest.mark.parametrize("dark", [False, True])
def test_the_first_screen_is_whole_and_legible(visit, dark):
    probe = """return {
        bottom: $(".overview").getBoundingClientRect().bottom, height: innerHeight,
        sideways: document.documentElement.scrollWidth > innerWidth,
        cause: $(".overview h3").textContent, cells: texts("#grid .badge"),
        paper: getComputedStyle(document.body).backgroundColor,
        inks: ["h1", "small", "#grid .pass", "#grid .fail"].map((name) => getComputedStyle($(name)).color)}"""
    seen = visit(samples.sweep(), probe, f"--blink-settings=preferredColorScheme={0 if dark else 1}")
    assert seen["bottom"] <= seen["height"] and not seen["sideways"]
    assert seen["cause"].startswith("missing_sync")
    assert seen["cells"] == ["PASS"] * 12 + ["FAIL"] * 9
    assert (contrast(seen["paper"], "0 0 0") < 2) == dark
    assert min(contrast(ink, seen["paper"]) for ink in seen["inks"]) >= 4.5


def test_the_evidence_is_drawn_and_follows_the_grid(visit):
    probe = """
        const failing = {ranks: texts("#heat thead small"), heat: texts("#heat tbody tr:first-child td"),
                         call: texts("#collectives td"), scalars: texts("#scalars tbody tr:last-child td")};
        $("#errors svg").dispatchEvent(new KeyboardEvent("keydown", {key: "ArrowRight"}));
        const read = $("#errors figcaption").textContent;
        $("#grid button").click();
        return {...failing, read, then: texts("#run h2")}"""
    seen = visit(samples.sweep(), probe)
    assert seen["ranks"] == ["fsdp 0, tp 0", "fsdp 1, tp 0", "fsdp 0, tp 1", "fsdp 1, tp 1"]
    assert seen["heat"] == ["0.900", "0.900", "0.300", "\u2013"]
    assert seen["call"][:3] == ["reduce_scatter(sum)", "fsdp", "fp32"]
    assert seen["scalars"] == ["3", "fsdp 1, tp 1", "4.9", "70", "Infinity"]
    assert seen["read"].startswith("grad/layers.0.attn.k_norm.weight: error")  # the one after the first at fault
    assert seen["then"][0] == "Below: single in fp64"
    assert not any("by rank, in the tensors" in title for title in seen["then"])


def test_a_failure_opens_on_its_stage_and_its_layer(visit):
    run = samples.run(fails=True, layers=4) | {"differences": [f"setting {i} differs" for i in range(30)]}
    run["findings"][0]["tensors"] = ["grad/layers.2.attn.k_norm.weight"]
    probe = """return {lead: $("#lead").textContent, stage: texts("#stages [aria-current]"),
        read: $("#errors figcaption").textContent, shaded: texts("#errors .root").length,
        seen: $("#errors svg").getBoundingClientRect().top + 100 < innerHeight, setup: texts("#findings dd").length}"""
    assert visit(samples.report(run), probe) == {
        "lead": "the fault shows in step 0, at the stage gradients, in layers.2.attn.k_norm.weight",
        "stage": ["gradients failed"],
        "read": "grad/layers.2.attn.k_norm.weight: error 9.0e-1, bound 8.0e-2, differs",
        "shaded": 1,
        "seen": True,
        "setup": 30,
    }


def test_five_thousand_tensors_sort_and_filter(visit):
    run = samples.run(fails=True, layers=1000)
    run["tensors"][4001].update(error="NaN", ok=False)
    run["tensors"][4002].update(error=0, bound=0)
    probe = """
        const all = $("#count").textContent, marks = $("#errors .bound").getAttribute("d");
        $("#tensors th:nth-child(3) button").click();
        const worst = $("#tensors .key").textContent;
        $("input[type=search]").value = "LAYERS.777.";
        $("input[type=search]").dispatchEvent(new Event("input"));
        $("input[type=checkbox]").click();
        return {all, marks: marks.split("M").length - 1, worst, left: texts("#tensors .key"),
                broken: /NaN|Infinity/.test([...$("#errors").querySelectorAll("path")].map((p) => p.outerHTML))}"""
    assert visit(samples.report(run), probe) == {
        "all": "1-100 of 5000",
        "marks": 5000,
        "worst": "grad/layers.800.attn.wk.weight",
        "left": ["grad/layers.777.attn.q_norm.weight", "grad/layers.777.attn.k_norm.weight"],
        "broken": False,
    }


def test_markup_stays_text(visit, request):
    report = samples.hostile(json.loads(request.path.with_name("format1.json").read_text()))
    probe = """return {elements: texts("img, a, script").length, title: document.title,
                       key: $("#tensors .key").textContent, heading: $("h1").textContent}"""
    seen = visit(report, probe)
    assert seen["elements"] == 4  # the page's two scripts and the test's two
    assert seen["title"].startswith("FAIL sample</script>")
    assert seen["key"].endswith(samples.HOSTILE)
    assert samples.HOSTILE.split("\x1b")[0] in seen["heading"]


def test_bidirectional_controls_are_spelled_out(visit, request):
    stored = json.loads(request.path.with_name("format1.json").read_text())
    probe = """return {key: $("#tensors .key").textContent, all: document.documentElement.outerHTML}"""
    seen = visit(samples.hostile(stored, text="\\u202e\u05d0" + samples.BIDI), probe)
    assert seen["key"].endswith("\\u202e\u05d0" + "".join(f"\\x{byte:02x}" for byte in samples.BIDI.encode()))
    assert not set(seen["all"]) & set(samples.BIDI)


def on_mesh(run, **sizes):
    places = list(itertools.product(*map(range, sizes.values())))
    losses = [4 + rank / 1000 for rank in range(len(places))]
    run |= {"mesh": [{"name": name, "role": "data", "size": size} for name, size in sizes.items()], "places": places}
    run["steps"][0] |= {"losses": losses, "tokens": [], "grad_norms": []}
    run["findings"][0]["ranks"] = [37, 137]
    for tensor in (tensor for tensor in run["tensors"] if not tensor["ok"]):
        tensor["rank_errors"] = [0.9 if rank in (37, 137) else 0.01 for rank in range(len(places))]
    return run


@pytest.mark.parametrize(
    ("sizes", "columns"), [({"fsdp": 256}, 32), ({"fsdp": 32, "tp": 8}, 32), ({"ddp": 8, "fsdp": 16, "tp": 8}, 64)]
)
def test_hundreds_of_ranks_show_at_a_glance(visit, sizes, columns):
    probe = """
        const squares = [...document.querySelectorAll("#mesh rect")], box = $("#mesh").getBoundingClientRect();
        const distinct = (...names) =>
            new Set(squares.map((each) => names.map((n) => each.getAttribute(n)).join())).size;
        const legend = $("#mesh figcaption").textContent;
        squares[137].dispatchEvent(new Event("pointerenter"));
        return {squares: distinct("x", "y"), columns: distinct("x"), legend, read: $("#mesh figcaption").textContent,
                shaded: squares.flatMap((each, rank) => (each.style.getPropertyValue("--level") > 0 ? [rank] : [])),
                fits: box.height < innerHeight / 2 && document.documentElement.scrollWidth <= innerWidth,
                rows: texts("#scalars tbody tr").length, heat: texts("#heat thead th").length}"""
    seen = visit(samples.report(on_mesh(samples.run(fails=True), **sizes)), probe)
    assert (seen["squares"], seen["columns"]) == (math.prod(sizes.values()), columns)
    assert seen["fits"] and seen["rows"] <= 4 and seen["heat"] <= 9
    assert seen["shaded"] == [37, 137] and "ranks 37, 137, at fault" in seen["legend"]
    assert seen["read"].startswith("rank 137 (") and seen["read"].endswith("0.9, at fault")


def test_one_row_has_the_stages_of_the_chosen_run(visit):
    probe = """
        const shown = () => texts("#stages > :not([hidden]) li");
        const failing = shown(), tops = [...$("#stages > :not([hidden]) ol").children].map((each) => each.offsetTop);
        $("#grid button").click();
        return {failing, passing: shown(), rows: new Set(tops).size,
            notes: texts("dd"), why: $("#stages details p").textContent}"""
    seen = visit(samples.sweep(), probe)
    assert seen["failing"][4:8] == ["loss passed", "backward unchecked", "balance unchecked", "gradients failed"]
    assert seen["passing"][7] == "gradients passed" and seen["rows"] == 1
    assert seen["why"].startswith("backward unchecked: no module") and not any(
        "unchecked" in note for note in seen["notes"]
    )


def test_a_watched_run_has_a_chart_for_each_stage(visit):
    shares = [{"balance": 0.1, "clipping": 0}, {"balance": 40}, {"balance": "Infinity"}]
    watched = [
        {"first_step": 16 * i, "last_step": 16 * i + 1, "steps": 2, "of_bound": each} for i, each in enumerate(shares)
    ]
    probe = """return [...document.querySelectorAll("#samples svg")].map((chart) =>
        [chart.getAttribute("aria-label"),
            ...[".within", ".beyond"].map((mark) => chart.querySelectorAll(mark).length)])"""
    assert visit(samples.report(samples.run(fails=True) | {"samples": watched}), probe) == [
        ["balance: past its bound from step 16", 1, 2],
        ["clipping: within its bound wherever it was checked", 1, 0],
    ]
