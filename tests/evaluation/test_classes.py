import pytest

from crispseg.evaluation.classes import match_classes


@pytest.mark.parametrize(
    ("predicted", "labelled", "lvis", "matches"),
    [
        (
            ["airplane", "dining table", "tv"],
            ["tvmonitor", "diningtable", "aeroplane"],
            False,
            [2, 1, 0],
        ),
        (["Traffic-Light", "e\u0301"], ["é", "traffic_light"], False, [1, 0]),
        (["sofa", "couch"], ["couch", "sofa"], False, [1, 0]),
        (["sofa", "couch"], ["couch"], False, [-1, 0]),
        (["person", "cat"], ["baby", "cat"], False, [-1, 1]),
        (["person", "couch"], ["baby", "sofa"], True, [0, 1]),
        (["person"], ["baby", "person"], True, [1]),
        (["mouse"], ["mouse_(animal_rodent)", "mouse_(computer_equipment)"], True, [1]),
    ],
)
def test_classes_are_matched_by_name(predicted, labelled, lvis, matches):
    assert match_classes(predicted, labelled, lvis=lvis).tolist() == matches
