import pytest

from meds_lightning import FilterRareCodes, QuantileBins, TimeGapTokens, TimelineTokens
from meds_lightning.errors import DataError, SettingError
from tests.cohorts import Cohort, rows
from tests.transforms.reading import histories, report, values, whole_batch


@pytest.fixture(scope="module")
def counted(tmp_path_factory):
    """In training, (rows, subjects) are A (3, 3), B (4, 1), C (2, 2), D (2, 2) and E (1, 1)."""
    records = {1: "ABBBB", 2: "ACDE", 3: "ACD", 4: "EEEEAZ", 5: "Z"}
    entries = [(s, t, code, 1) for s, codes in records.items() for t, code in enumerate(codes)]
    splits = {1: "train", 2: "train", 3: "train", 4: "held_out", 5: "held_out"}
    return Cohort(rows(*entries), splits).write(tmp_path_factory.mktemp("counted"))


@pytest.mark.parametrize(
    ("settings", "kept"),
    [
        ({}, "ABCDE"),
        ({"min_subjects": 2}, "ACD"),
        ({"min_count": 3}, "AB"),
        ({"min_subjects": 2, "min_count": 3}, "A"),
        ({"max_codes": 3}, "ABC"),
        ({"min_subjects": 2, "max_codes": 1}, "A"),
        ({"max_codes": 1, "keep": "^[BEZ]"}, "ABE"),
        ({"min_count": 9, "keep": ""}, "ABCDE"),
    ],
)
def test_which_codes_stay(counted, settings, kept):
    assert list(counted.data(transforms=[FilterRareCodes(**settings)]).vocabulary) == list(kept)


def test_rare_rows_become_unknown_and_lose_their_values(counted):
    data = counted.data(transforms=[FilterRareCodes(min_subjects=2)], normalization="none")
    assert histories(data)[1] == ["A", "C", "D", "<unk>"]
    assert values(data, "held_out") == [None, None, None, None, 1, None, None]
    assert "11 rows made unknown (FilterRareCodes)" in report(data)


def test_dropped_rows_go_at_once(counted):
    transforms = [FilterRareCodes(min_count=3), TimeGapTokens(["2d"]), TimelineTokens()]
    data = counted.data(transforms=transforms, unknown_codes="drop")
    assert histories(data, "held_out") == [["TIMELINE//START", "A", "TIMELINE//END"], []]
    assert data.vocabulary.unknown_index is None
    assert "11 rows dropped as unknown" in report(data)


def test_time_deltas_span_the_events_that_remain(tmp_path):
    entries = (1, 0, "A"), (2, 0, "Z"), (2, 1, "A"), (2, 3, "Z"), (2, 7, "A"), (3, 0, "Z")
    cohort = Cohort(rows(*entries), {1: "train", 2: "tuning", 3: "tuning"}).write(tmp_path)
    batch = whole_batch(cohort.data(unknown_codes="drop"), "tuning")
    assert batch.time_delta_days.tolist() == [[0, 6], [0, 0]]
    assert batch.mask.tolist() == [[True, True], [False, False]]


def test_a_later_filter_takes_the_ids_of_the_tokens_it_removes(counted):
    data = counted.data(transforms=[TimelineTokens(), QuantileBins(), FilterRareCodes(max_codes=1)])
    assert list(data.vocabulary) == ["B//BIN_0", "TIMELINE//END", "TIMELINE//START"]


def test_keep_spares_a_token_that_training_lacks(tmp_path):
    entries = (1, 0, "A"), (1, 1, "A"), (2, 0, "A"), (2, 9, "A")
    cohort = Cohort(rows(*entries), {1: "train", 2: "tuning"}).write(tmp_path)
    data = cohort.data(transforms=[TimeGapTokens(["2d"]), FilterRareCodes(keep="^TIME_GAP")])
    assert histories(data, "tuning") == [["A", "TIME_GAP//2d-inf", "A"]]


@pytest.mark.parametrize("unknown_codes", ["unk", "drop"])
def test_filtering_out_everything_is_refused(counted, unknown_codes):
    transforms = [FilterRareCodes(min_count=99), QuantileBins(), TimelineTokens()]
    with pytest.raises(DataError, match="No training row"):
        counted.data(
            transforms=transforms[: 2 + (unknown_codes == "drop")], unknown_codes=unknown_codes
        ).setup()


@pytest.mark.parametrize(
    "settings", [{"min_subjects": 0.01}, {"min_count": -1}, {"max_codes": 0}, {"keep": "("}]
)
def test_wrong_settings_are_refused(settings):
    with pytest.raises(SettingError, match=next(iter(settings))):
        FilterRareCodes(**settings)
