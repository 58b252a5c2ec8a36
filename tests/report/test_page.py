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
WebDriverWait = pytest.importorskip("selenium.webdriver.support.wait").WebDriverWait
CSS = "css selector"
UPRIGHT, SIDEWAYS, DESK = (390, 720), (844, 390), (1280, 800)
on_every_screen = pytest.mark.parametrize(
    "screen", [UPRIGHT, SIDEWAYS, pytest.param(DESK, marks=pytest.mark.slow)], ids=str
)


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
    def show(html, screen=None):
        if screen:
            resize(chromium, screen)
        (tmp_path / "page.html").write_text(html, encoding="utf-8")
        chromium.get((tmp_path / "page.html").as_uri())
        return chromium

    yield show
    chromium.execute_cdp_cmd("Emulation.clearDeviceMetricsOverride", {})
    # Script errors land in the log, and so does any load that the page's policy has to block.
    assert chromium.get_log("browser") == []
    assert chromium.execute_script("return performance.getEntriesByType('resource')") == []


def text_of(page, selector):
    return page.find_element(CSS, selector).text


def texts_of(page, selector):
    script = "return [...document.querySelectorAll(arguments[0])].map(e => e.textContent)"
    return page.execute_script(script, selector)


def resize(page, screen):
    metrics = {"width": screen[0], "height": screen[1], "deviceScaleFactor": 1}
    page.execute_cdp_cmd("Emulation.setDeviceMetricsOverride", metrics | {"mobile": screen != DESK})


def settle(page):
    page.execute_async_script("requestAnimationFrame(() => requestAnimationFrame(arguments[0]))")


def press(page, *keys):
    webdriver.ActionChains(page, duration=0).send_keys(*keys).perform()
    return page.switch_to.active_element


def search_for(page, words):
    (search := page.find_element(CSS, "#search")).clear()
    search.send_keys(words)
    return texts_of(page, "#results button")


def is_in_view(page, element):
    """Whether its top and its bottom are on the screen, with nothing over them."""
    script = """
        const {left, width, top, bottom} = arguments[0].getBoundingClientRect();
        const at = y => document.elementFromPoint(left + width / 2, y);
        return [top + 3, bottom - 3].every(y => arguments[0].contains(at(y)));"""
    return page.execute_script(script, element)


def clipped(page, selector):
    """The texts that do not fit their boxes."""
    script = """
        return [...document.querySelectorAll(arguments[0])]
          .filter(e => e.scrollWidth > e.clientWidth + 1 || e.scrollHeight > e.clientHeight + 2)
          .map(e => e.textContent);"""
    assert page.find_elements(CSS, selector)
    return page.execute_script(script, selector)


def click_node(page, name):
    settle(page)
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


class Routed(nn.Module):
    def __init__(self):
        super().__init__()
        self.experts = Block()

    def forward(self, x):
        experts = x.sin()
        return self.experts(experts)


@pytest.fixture(scope="module")
def long_names():
    """It has 135 nodes, 27 of them on the host. The target `idle` takes none."""
    model = nn.Sequential()
    model.add_module("language_model_with_a_long_name", nn.Sequential())
    model[0].add_module("layers", nn.Sequential(*(Routed() for _ in range(27))))
    targets = [Picky("erf", reason="it has no {}, " + "and " * 30), Picky("erf", name="idle")]
    return report_of(model, options={"targets": targets}).to_html()


@pytest.fixture(scope="module")
def placed(tmp_path_factory):
    devices = [Device(f"workstation-gpu-{i}", 1800, i) for i in range(4)]
    path = tmp_path_factory.mktemp("placed") / "placed.html"
    place(Stack(16), (torch.randn(4, 8),), devices).save(path)
    return path.read_text(encoding="utf-8")


def test_a_search_for_a_place_finds_just_what_runs_there(show, long_names):
    page = show(long_names)
    assert text_of(page, "#found") == "On the host: 27 of 135 nodes."
    assert "27 nodes on the host" in text_of(page, "header")
    for words, count, on_the_host in [("host", 27, 27), ("Picky", 108, 0), ("idle", 0, 0)]:
        results = search_for(page, words)
        assert text_of(page, "#found").startswith(f"{count} of 135 nodes")
        assert sum(result.startswith("erf") for result in results) == on_the_host


def test_a_modules_match_comes_before_a_source_lines(show, long_names):
    results = search_for(page := show(long_names), "layers.3 experts")
    assert ["experts" in result for result in results] == [True] * 4 + [False]
    assert "layers.3.experts" in text_of(page, "#details")


def test_a_graph_break_is_not_counted_as_a_node(show, many_pieces):
    page = show(many_pieces)
    assert text_of(page, "#found") == "On the host: 17 of 70 nodes and 1 graph break."


@on_every_screen
def test_no_text_is_cut_and_nothing_scrolls_sideways(show, long_names, placed, screen):
    page = show(long_names, screen)
    assert not clipped(page, "#advice, #advice ol, #results button, .band span, .table, td")
    assert not clipped(page, "#ribbon button, #explorer")
    assert page.execute_script("return document.documentElement.scrollWidth") <= screen[0]
    page = show(placed)
    assert texts_of(page, "#ribbon button") == [f"workstation-gpu-{i}" for i in range(4)]
    assert not clipped(page, "#ribbon, #ribbon button, .band span, .table, td")


@on_every_screen
def test_a_long_table_says_how_many_rows_it_has_and_shows_them(show, screen):
    page = show(
        Page("", [], [], [Table("Layers", ["name"], [[i] for i in range(27)])]).html(), screen
    )

    def shown():
        return text_of(page, "tbody").count("\n") + 1

    assert text_of(page, "h2") == "Layers 27 rows"
    assert shown() < 27 and text_of(page, ".fold") == f"Show {27 - shown()} more rows"
    press(page, webdriver.Keys.TAB, webdriver.Keys.ENTER)
    assert shown() == 27 and not clipped(page, ".table, table")


@on_every_screen
def test_the_graph_has_room_with_the_details_in_view(show, many_pieces, screen):
    page = show(many_pieces, screen)
    click_node(page, "erf")
    assert page.find_element(CSS, "#viewport").rect["height"] >= 200
    for selector in ("#search", ".node.chosen", "#details .reason"):
        assert is_in_view(page, page.find_element(CSS, selector))


def test_the_chosen_node_stays_in_view_when_the_phone_is_turned(show, long_names):
    search_for(page := show(long_names, UPRIGHT), "host layers.20")
    settle(page)
    resize(page, SIDEWAYS)
    settle(page)
    page.execute_script("document.querySelector('#explorer').scrollIntoView()")
    assert is_in_view(page, page.find_element(CSS, ".node.chosen"))


def test_the_keyboard_reaches_the_search_the_nodes_and_every_table(show, many_pieces):
    page, keys, stops = show(many_pieces), webdriver.Keys, []
    for _ in range(16):
        script = "return arguments[0].closest('[id], tr, .fold')?.id ?? null"
        element = press(page, keys.TAB)
        stops.append(page.execute_script(script, element) or element.tag_name)
    assert stops[:7] == ["drawing", "ribbon", "search", "results", "viewport", *["details"] * 2]
    assert stops.count("tr") >= 4
    page.execute_script("arguments[0].focus()", row_with(page, "0 inference", "_run_on_acc_0"))
    assert press(page, keys.DOWN, keys.ENTER).get_attribute("id") == "viewport"
    assert text_of(page, "#details").startswith("aten.erf")
    press(page, keys.DOWN)
    assert text_of(page, "#details").startswith("aten.mul")


@pytest.mark.parametrize("screen", [UPRIGHT, SIDEWAYS, DESK], ids=str)
def test_the_focused_row_is_never_hidden(show, long_names, screen):
    page, keys = show(long_names, screen), webdriver.Keys
    page.execute_script("arguments[0].focus()", row_with(page, "_run_on_acc_0"))
    assert "_run_on_acc_54" in (row := press(page, keys.END)).text and is_in_view(page, row)
    for pressed in (keys.UP * 40, keys.UP, keys.HOME):
        assert is_in_view(page, row := press(page, pressed))
    assert "_run_on_acc_0" in row.text


def test_a_link_in_the_details_keeps_the_focus_there(show, many_pieces):
    page, keys = show(many_pieces), webdriver.Keys
    page.execute_script("document.querySelector('#details').focus()")
    assert press(page, keys.TAB, keys.DOWN, keys.ENTER).get_attribute("id") == "details"
    assert text_of(page, "#details").startswith("aten.addmm")
    assert press(page, keys.TAB).text == "_run_on_acc_0"


@on_every_screen
def test_the_results_follow_enter_and_the_arrows(show, long_names, screen):
    page, keys = show(long_names, screen), webdriver.Keys
    search_for(page, "host")
    press(page, keys.ENTER * 11)
    chosen = page.find_element(CSS, "#results .chosen")
    assert chosen.text.endswith("layers.11.experts") and is_in_view(page, chosen)
    assert is_in_view(page, page.find_element(CSS, "#details h3"))
    assert press(page, keys.TAB) == chosen
    assert (row := press(page, keys.DOWN)).text.endswith("layers.12.experts")
    assert is_in_view(page, row) and "layers.12.experts" in text_of(page, "#details")


def test_the_results_go_on_past_the_first_hundred(show, long_names):
    search_for(page := show(long_names), "picky")
    row = press(page, webdriver.Keys.DOWN, webdriver.Keys.UP)
    assert row.text.startswith("mul") and "layers.26" in row.text and is_in_view(page, row)
    assert texts_of(page, "#results button")[-1].startswith("These are 101 to 108.")


def test_the_picker_the_graph_and_the_details_agree_also_after_back(show, many_pieces):
    page = show(many_pieces)
    row_with(page, "if x.sum() > -1e9:").click()
    assert text_of(page, "#details").startswith("graph break")
    page.find_element(CSS, "#drawing").send_keys(webdriver.Keys.DOWN)
    assert "graph break" not in text_of(page, "#details")
    page.get("about:blank")
    page.back()
    assert page.find_element(CSS, "#drawing").get_attribute("value") == "1"
    assert len(texts_of(page, "#ribbon button")) == 33
    assert text_of(page, "#details").startswith("aten.erf")


def test_the_wheel_moves_the_page_until_the_graph_is_clicked(show, long_names):
    page = show(long_names, DESK)
    viewport = page.find_element(CSS, "#viewport")

    def moved_by_the_wheel():
        script = "return [scrollY, arguments[0].scrollTop]"
        before = page.execute_script(script, viewport)
        wheel = {"type": "mouseWheel", "x": 200, "y": 500, "deltaX": 0, "deltaY": 60}
        page.execute_cdp_cmd("Input.dispatchMouseEvent", wheel)
        WebDriverWait(page, 20, 0.02).until(
            lambda _: page.execute_script(script, viewport) != before
        )
        return [a != b for a, b in zip(page.execute_script(script, viewport), before, strict=True)]

    assert moved_by_the_wheel() == [True, False]
    viewport.click()
    settle(page)
    assert moved_by_the_wheel() == [False, True]


def test_a_placement_starts_with_its_stages_and_a_device_lists_its_layers(show, placed):
    page = show(placed)
    row = row_with(page, "workstation-gpu-1")
    assert row.rect["y"] < page.find_element(CSS, "#explorer").rect["y"]
    row.click()
    facts = dict(zip(texts_of(page, "#details dt"), texts_of(page, "#details dd"), strict=True))
    assert facts["layers"].strip() == "layers.4 to 7"
    assert "linear_" not in text_of(page, "#details")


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
