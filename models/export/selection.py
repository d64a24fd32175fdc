"""The end of a graph that chooses the detections: NMS, or the best scores of an end-to-end branch.

It is written in ONNX's own text form, with operators that are the same in opsets 12 to 20. It takes the yolov8 layout.
In the comments, B is the batch, C the classes, N the boxes and K the most detections.
"""

import copy

from boxwright.models.export.tracing import Graph
from boxwright.models.foreign.onnx_file import OUTPUT, Selection
from boxwright.models.foreign.runtimes import library

_GRAPH = """
selection (float[batch, values, boxes] decoded) => (float[batch, {most}, 6] {output})
<
    int64[1] zero = {{0}}, int64[1] one = {{1}}, int64[1] two = {{2}}, int64[1] four = {{4}},
    int64[1] last = {{2147483647}}, int64[1] most = {{{most}}}, float half = {{0.5}}, float nothing = {{0.0}},
    int64[2] flat = {{0, -1}}, int64[3] one_row = {{0, 1, -1}}, int64[3] corner_rows = {{1, 4, 1}},
    int64[4] spare_places = {{0, 0, 0, {most}}}
    {constants}
>
{{
    exact = Cast <to = 1> (decoded)
    centres = Slice (exact, zero, two, one)
    signed_sizes = Slice (exact, two, four, one)
    sizes = Abs (signed_sizes)
    scores = Slice (exact, four, last, one)                   # B x C x N
    half_sizes = Mul (sizes, half)
    low = Sub (centres, half_sizes)
    high = Add (centres, half_sizes)
    corners = Concat <axis = 1> (low, high)                   # B x 4 x N

    {survivors}

    # The K best of all pairs of class and box. The padding serves inputs that have fewer pairs.
    pairs = Reshape (surviving_scores, flat)
    padded = Pad (pairs, spare_places)
    top_scores, top_places = TopK <axis = 1> (padded, most)
    row_scores = Reshape (top_scores, one_row)                # B x 1 x K
    places = Reshape (top_places, one_row)
    shape = Shape (scores)
    box_count = Gather (shape, two)
    class_numbers = Div (places, box_count)
    class_starts = Mul (class_numbers, box_count)
    box_numbers = Sub (places, class_starts)
    corner_places = Tile (box_numbers, corner_rows)
    row_corners = GatherElements <axis = 2> (corners, corner_places)
    row_classes = Cast <to = 1> (class_numbers)
    columns = Concat <axis = 1> (row_corners, row_scores, row_classes)
    is_used = Greater (row_scores, nothing)
    zeroed = Where (is_used, columns, nothing)
    {output} = Transpose <perm = [0, 2, 1]> (zeroed)
}}
"""

_NO_NMS = "surviving_scores = Identity (scores)"

_NMS_CONSTANTS = """,
    float[1] confidence = {{{confidence:.9f}}}, float[1] iou = {{{iou:.9f}}},
    int64[1, {count}, 1] classes = {{{classes}}}
"""

# As in detect.py, a box competes with its best class only. NonMaxSuppression lists the places of the survivors.
_NMS = """
    best_classes = ArgMax <axis = 1> (scores)                 # B x 1 x N
    is_best = Equal (best_classes, classes)
    by_class = Where (is_best, scores, nothing)               # B x C x N
    all_classes = GatherElements <axis = 1> (scores, best_classes)
    box_rows = Transpose <perm = [0, 2, 1]> (corners)
    kept = NonMaxSuppression (box_rows, {rivals}, most, iou, confidence)
    kept_scores = GatherND ({rivals}, kept)
    zeros = Mul ({rivals}, nothing)
    scattered = ScatterND (zeros, kept, kept_scores)
    surviving_scores = Where (is_best, scattered, nothing)
"""


def with_selection(graph: Graph, selection: Selection, class_count: int) -> Graph:
    """A copy of a graph in the yolov8 layout, whose output is batch x max_det x (corners, score, class) in fp32."""
    ending = library("onnx.parser").parse_graph(_text(selection, class_count))
    graph = copy.deepcopy(graph)
    joined = graph.graph
    last_node = next(node for node in joined.node if OUTPUT in node.output)
    last_node.output[0] = ending.input[0].name
    for node in ending.node:
        node.name = f"/selection/{node.output[0]}"
    joined.node.extend(ending.node)
    joined.initializer.extend(ending.initializer)
    batch = joined.input[0].type.tensor_type.shape.dim[0]
    ending.output[0].type.tensor_type.shape.dim[0].CopyFrom(batch)
    joined.output[0].CopyFrom(ending.output[0])
    return graph


def _text(selection: Selection, class_count: int) -> str:
    constants, survivors = "", _NO_NMS
    if selection.nms:
        classes = ", ".join(map(str, range(class_count)))
        constants = _NMS_CONSTANTS.format(
            confidence=selection.confidence, iou=selection.iou, count=class_count, classes=classes
        )
        survivors = _NMS.format(rivals="all_classes" if selection.agnostic else "by_class")
    return _GRAPH.format(most=selection.max_detections, output=OUTPUT, constants=constants, survivors=survivors)
