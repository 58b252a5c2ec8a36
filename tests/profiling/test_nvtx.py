"""What a real NVTX tool receives. The programs are in nvtx_scenarios.py."""

from collections import Counter

import pytest

from fxsplit_backend.profiling.timeline import MESSAGES_PER_LAYER


def outline(ranges):
    return [(r.depth, r.fields["Module"], "Inputs" in r.fields) for r in ranges]


def without_dropout(text):
    """An idle dropout leaves a node in the graph only before torch 2.14."""
    return text.replace(", net.drop", "").replace(", drop", "")


def test_each_piece_has_a_range_named_for_it_its_target_and_its_modules(nvtx_ranges):
    assert [(r.domain, r.depth, without_dropout(r.text)) for r in nvtx_ranges["pieces"]] == [
        ("fxsplit", 0, "_run_on_acc_0 [openvino] first"),
        ("fxsplit", 0, "_run_on_cpu_1 [host] middle"),
        ("fxsplit", 0, "_run_on_acc_2 [openvino] last"),
    ]


@pytest.mark.parametrize(
    ("scenario", "count"),
    [
        ("piece_raises", 5),
        ("pieces_in_threads", 41 * 3),
        ("layer_raises", 6),
        ("interrupted", 12),
        ("earlier_hook_raises", 6),
        ("layers_in_threads", 32),
        ("removed_during_a_call", 6),
        ("blocks", 4),
    ],
)
def test_every_range_is_closed_by_the_thread_that_opened_it(nvtx_ranges, scenario, count):
    assert [r.closed for r in nvtx_ranges[scenario]] == [True] * count


def test_the_nvtx_option_turns_the_ranges_off(nvtx_ranges):
    assert nvtx_ranges["nvtx_off"] == []


def test_pieces_call_modules_by_their_markers_names_while_those_are_on(nvtx_ranges):
    pieces = [r.text for r in nvtx_ranges["marked_and_compiled"] if r.domain == "fxsplit"]
    assert [without_dropout(text).split("] ")[1] for text in pieces] == [
        *("net.first", "net.middle", "net.last"),
        *("first", "middle", "last"),
    ]


def test_inputs_span_a_forward_and_outputs_follow_it(nvtx_ranges):
    assert outline(nvtx_ranges["layers"]) == [
        (0, "top", True),
        *((1, f"top.{name}", x) for name in ("first", "middle", "last") for x in (True, False)),
        (0, "top", False),
    ]


def test_a_marker_is_in_the_default_domain_with_the_text_that_vllm_gives_it(nvtx_ranges):
    before, after = nvtx_ranges["layers"][1:3]
    text = (
        "{'Module': 'top.first', 'TrainableParams': {'weight': [8, 4], 'bias': [8]}, %s, "
        "'StaticParams': {'in_features': 4, 'out_features': 8}}"
    )
    assert (before.domain, before.text) == (None, text % "'Inputs': [[2, 4]]")
    assert (after.domain, after.text) == (None, text % "'Outputs': [[2, 8]]")


def test_a_call_after_an_interrupt_is_not_nested_in_the_interrupted_one(nvtx_ranges):
    ranges = outline(nvtx_ranges["interrupted"])
    assert ranges[:6] == ranges[6:]


def test_each_thread_reports_its_own_shapes(nvtx_ranges):
    batches = Counter(
        (r.thread, (r.fields.get("Inputs") or r.fields["Outputs"])[0][0])
        for r in nvtx_ranges["layers_in_threads"]
    )
    assert list(batches.values()) == [8] * 4


def test_a_block_is_marked_as_a_layer_is(nvtx_ranges):
    static = {"StaticParams": {"p": 0.25, "in_place": False}}
    assert [r.fields for r in nvtx_ranges["blocks"][:2]] == [
        {"Module": "sampling", "Inputs": [[2, 4]], "mask": [[4]], **static},
        {"Module": "sampling", "Outputs": [[2]], **static},
    ]


def test_endless_shapes_make_a_bounded_number_of_messages(nvtx_ranges):
    ranges = nvtx_ranges["endless_shapes"]
    assert len(ranges) == 3000
    assert len({r.text for r in ranges}) == MESSAGES_PER_LAYER + 1
    assert ranges[-3].fields == {"Module": "endless", "StaticParams": {"in_place": False}}
    assert ranges[-2].fields["Inputs"] == [[1]]
