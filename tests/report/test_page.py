"""The HTML page, in Chromium."""

import shutil

import pytest
import torch
from torch import nn
from torch.fx import Graph, GraphModule

from fxsplit_backend.frontend.aten import CapturedGraph
from fxsplit_backend.options import Options
from fxsplit_backend.placement import Device, place
from fxsplit_backend.plan import make_plan
from fxsplit_backend.profiling import profile_modules
from fxsplit_backend.report.page import Drawing, Group, Page, Table
from fxsplit_backend.report.recording import Recording
from fxsplit_backend.report.report import reporting
from fxsplit_backend.runtime.events import GraphNotes
from tests.report.samples import ERF_CODE, ERF_SOURCE, Block, Picky, Stack, report_of

webdriver = pytest.importorskip("selenium.webdriver")
CSS = "css selector"


@pytest.fixture(scope="module")
def chromium():
    driver = shutil.which("chromedriver")
    if driver is None:
        pytest.skip("chromedriver is not installed")
    options = webdriver.ChromeOptions()
    quiet = ("--disable-background-networking", "--disable-component-update")
    for flag in ("--headless", "--no-sandbox", "--window-size=1400,1000", *quiet):
        options.add_argument(flag)
    options.set_capability("goog:loggingPrefs", {"browser": "ALL"})
    with webdriver.Chrome(options, webdriver.ChromeService(driver)) as browser:
        yield browser


@pytest.fixture
def show(chromium, tmp_path):
    def show(html):
        (tmp_path / "page.html").write_text(html, encoding="utf-8")
        chromium.get((tmp_path / "page.html").as_uri())
        return chromium

    yield show
    # Script errors land in the log, and so does any load that the page's policy has to block.
    assert chromium.get_log("browser") == []
    assert chromium.execute_script("return performance.getEntriesByType('resource')") == []


def text_of(page, selector):
    return page.find_element(CSS, selector).text


def click_node(page, name):
    page.execute_async_script("requestAnimationFrame(() => requestAnimationFrame(arguments[0]))")
    page.find_element(CSS, f".node[data-name={name}]").click()


def chain_of(length):
    """`sin` nodes, with an `erf` as every tenth."""
    graph = Graph()
    node = graph.placeholder("x")
    value = node.meta["val"] = torch.empty(4, 8, device="meta")
    for index in range(length):
        operator = torch.ops.aten.sin if index % 10 else torch.ops.aten.erf
        node = graph.create_node("call_function", operator.default, (node,), name=f"n{index}")
        node.meta["val"] = value
    graph.output((node,))
    return graph


def test_a_click_on_a_node_shows_its_reason_and_source(show):
    page = show(report_of(Stack(2), "erf").to_html())
    click_node(page, "addmm")
    assert "layers.0.linear" in text_of(page, "#details")
    assert "it has no erf" not in text_of(page, "#details")
    click_node(page, "erf")
    for expected in ("picky: it has no erf", ERF_SOURCE, ERF_CODE, "layers.0"):
        assert expected in text_of(page, "#details")


def test_search_finds_nodes_in_every_graph_and_enter_steps_through_them(show):
    first, second = Stack(1), Stack(2)

    def broken(x):
        x = first(x)
        torch._dynamo.graph_break()
        return second(x)

    page = show(report_of(broken, "erf").to_html())
    search = page.find_element(CSS, "#search")
    search.send_keys("ADDMM layers.*.linear")
    assert text_of(page, "#found").startswith("3 of 12 nodes match")
    search.send_keys(webdriver.Keys.ENTER * 2)
    assert "layers.1.linear" in text_of(page, "#details")
    assert page.find_element(CSS, "#drawing").get_attribute("value") == "1"
    search.send_keys("(")
    assert text_of(page, "#found").startswith("0 of")


def test_a_row_of_a_table_leads_to_its_nodes(show):
    page = show(report_of(Stack(3), "erf").to_html())
    page.find_element(CSS, "tr[data-nodes]").click()
    assert text_of(page, "#found").startswith("3 of 12 nodes")


def row_with(page, *cells):
    tests = " and ".join(f"td[normalize-space() = '{cell}']" for cell in cells)
    return page.find_element("xpath", f"//tr[@tabindex and {tests}]")


def two_graphs():
    first, second = Stack(1), Stack(16)

    def broken(x):
        x = first(x)
        if x.sum() > -1e9:
            x = second(x)
        return x

    return report_of(broken, "erf")


@pytest.fixture(scope="module")
def many_pieces():
    return two_graphs().to_html()


def test_a_pieces_row_leads_to_that_piece_of_that_graph_with_the_same_share(show, many_pieces):
    page = show(many_pieces)
    row = row_with(page, "1 inference", "_run_on_acc_2")
    row.click()
    assert text_of(page, "#found").startswith("3 of")
    assert page.find_element(CSS, "#drawing").get_attribute("value") == "1"
    assert f"{row.find_elements(CSS, 'td')[4].text} of the FLOPs" in text_of(page, "#details")


def test_a_search_goes_by_whole_parts_and_may_find_nothing(show, many_pieces):
    page = show(many_pieces)
    search = page.find_element(CSS, "#search")
    for words, count in [
        ("layers.1", 4),
        ("layers.1*", 28),
        ("_run_on_cpu_3", 1),
        ("layers.77", 0),
    ]:
        search.clear()
        search.send_keys(words)
        assert text_of(page, "#found").startswith(f"{count} of")
    assert "aten." not in text_of(page, "#details")
    assert page.find_elements(CSS, ".chosen.node") == []


def test_a_graph_break_is_drawn_explained_and_found(show, many_pieces):
    page = show(many_pieces)
    page.find_element(CSS, "#search").send_keys("graph break")
    assert text_of(page, ".node.alert.chosen").startswith("graph break")
    for words in ("Python branches on a tensor's value", "if x.sum() > -1e9:"):
        assert words in text_of(page, "#details")


def test_the_keyboard_reaches_the_search_the_nodes_and_every_table(show, many_pieces):
    page, keys, stops = show(many_pieces), webdriver.Keys, []

    def press(*pressed):
        webdriver.ActionChains(page).send_keys(*pressed).perform()
        return page.switch_to.active_element

    for _ in range(16):
        element = press(keys.TAB)
        stops.append(element.get_attribute("id") or element.tag_name)
    assert stops.index("search") < 4 and stops.count("tr") >= 4
    page.execute_script("arguments[0].focus()", row_with(page, "0 inference", "_run_on_acc_0"))
    assert press(keys.DOWN, keys.ENTER).get_attribute("id") == "viewport"
    assert text_of(page, "#details").startswith("aten.erf")
    press(keys.DOWN)
    assert text_of(page, "#details").startswith("aten.mul")


def test_at_a_phones_width_details_are_in_view_and_nothing_scrolls_sideways(show, many_pieces):
    screen = {"width": 390, "height": 760, "deviceScaleFactor": 1, "mobile": True}
    page = show(many_pieces)
    page.execute_cdp_cmd("Emulation.setDeviceMetricsOverride", screen)
    try:
        page.refresh()
        click_node(page, "erf")
        script = "const box = document.querySelector('#details .reason').getBoundingClientRect();"
        assert page.execute_script(f"{script} return box.top > 0 && box.bottom < innerHeight")
        script = "return [...document.querySelectorAll('html, .table > div')]"
        assert page.execute_script(f"{script}.every(e => e.scrollWidth <= e.clientWidth)")
    finally:
        page.execute_cdp_cmd("Emulation.clearDeviceMetricsOverride", {})


def test_a_profiles_row_folds_its_layers_and_leads_to_a_timed_product(show, no_grad):
    model = nn.Sequential(*(nn.Sequential(nn.Linear(256, 256), nn.Tanh()) for _ in range(12)))
    times = profile_modules(model, (torch.randn(2, 32, 256),))
    assert "12 x *" in str(times) and len(str(times).splitlines()) < 8
    page = show(times.report.to_html())
    row = page.find_element(CSS, ".leading tr[data-nodes]")
    assert row.rect["y"] < 500
    row.click()
    assert text_of(page, "#details").startswith("aten.addmm")
    assert text_of(page, "#details dt") == "engine time"


def test_a_placements_row_leads_to_its_device_with_the_same_figures(show, tmp_path):
    model = nn.Sequential(*(nn.Linear(64, 64) for _ in range(4)))
    devices = [Device(f"cpu{i}", 45_000, i) for i in range(2)]
    place(model, (torch.randn(4, 64),), devices).save(tmp_path / "placed.html")
    page = show((tmp_path / "placed.html").read_text(encoding="utf-8"))
    row = page.find_element("xpath", "//tr[td[contains(., '(slowest)')]]")
    row.click()
    _, device, _, memory, _, seconds, _ = (cell.text for cell in row.find_elements(CSS, "td"))
    for words in (device, "slowest stage", memory.split(" of")[0], seconds.split(" (")[0]):
        assert words in text_of(page, "#details")


def test_names_and_reasons_stay_text(show):
    name = "</script><!--<u id=mine>{{7*7}}&lt;\"'"
    model = nn.Sequential()
    model.add_module(name, Block())
    page = show(report_of(model, options={"targets": [Picky("erf", reason="<u>{}</u>")]}).to_html())
    assert page.find_elements(CSS, "u") == []
    for part in ("#details", ".table"):
        assert name in text_of(page, part)
        assert "<u>erf</u>" in text_of(page, part)


@pytest.mark.slow
def test_twenty_thousand_nodes_can_be_searched_and_clicked(show):
    module = GraphModule(nn.Module(), chain_of(20_000))
    captured = CapturedGraph(module, "inference", Options(), None)
    recording = Recording()
    recording.graph_runs(GraphNotes(captured), make_plan(module, [Picky("erf")], Options()))
    with reporting(recording, 1e9) as report:
        page = show(report.to_html())
    assert "would join 4,000 pieces into 1" in text_of(page, "#advice")
    page.find_element(CSS, "#search").send_keys("n19991")
    assert text_of(page, "#found").startswith("1 of 20,000 nodes match")
    click_node(page, "n19990")
    assert "it has no erf" in text_of(page, "#details")
    assert page.execute_script("return document.querySelectorAll('*').length") < 6000


def test_any_graph_can_be_drawn_by_groups_with_a_table(show):
    groups = [Group("cpu0", "stage 0", ["n0", "n1"]), Group("cpu1", "stage 1", ["n2"])]
    drawing = Drawing.of_graph("model", chain_of(3), groups, {"n2": {"time": "3 us"}})
    page = show(Page("Placement", [], [drawing], [Table("Stages", ["name"], [["cpu0"]])]).html())
    boxes = page.find_elements(CSS, ".node[data-name^=n]")
    colours = [box.value_of_css_property("border-color") for box in boxes]
    assert colours[0] == colours[1] != colours[2]
    click_node(page, "n2")
    assert "3 us" in text_of(page, "#details")
    assert "cpu0" in text_of(page, ".table")
