"""Our transforms run on integer codes, and still serve subclasses and callers with frames."""

from dataclasses import dataclass

import polars as pl
import pytest

from meds_lightning import (
    AgeTokens,
    ClipOutliers,
    FilterRareCodes,
    QuantileBins,
    TimeGapTokens,
    TimelineTokens,
)
from meds_lightning.source import CodedRows
from tests.checks import assert_same_batches
from tests.cohorts import rows
from tests.transforms.reading import report

OURS = {
    FilterRareCodes: [3],
    ClipOutliers: [0.2, 0.8],
    QuantileBins: [3],
    AgeTokens: [],
    TimeGapTokens: [],
    TimelineTokens: [],
}


def subclass(ours, method, seen):
    def override(self, *args):
        seen.append((ours, args[0]))
        result = getattr(ours, method)(self, *args)
        # A summary of one's own need not be sorted by code.
        shuffles = method == "merge" and ours in (FilterRareCodes, ClipOutliers)
        return result.reverse() if shuffles else result

    # Marked as local, or the short name in other tests' YAML could mean this class too.
    members = {method: override, "__qualname__": f"subclass.<locals>.{ours.__name__}"}
    return dataclass(frozen=True)(type(ours.__name__, (ours,), members))


@pytest.mark.parametrize("method", ["apply", "summarize", "merge", "count_changes"])
def test_a_subclass_is_given_frames_and_gives_what_ours_does(cohort, tmp_path, method):
    seen = []
    kinds = [k for k in OURS if method != "summarize" or k not in (AgeTokens, TimelineTokens)]
    own, ours = (
        cohort.data(transforms=[make(k)(*OURS[k]) for k in kinds], cache_dir=tmp_path)
        for make in (lambda kind: subclass(kind, method, seen), lambda kind: kind)
    )
    assert_same_batches(own.val_dataloader(), ours.val_dataloader())
    assert report(own).splitlines()[:-1] == report(ours).splitlines()[:-1]
    assert {kind for kind, _ in seen} >= {FilterRareCodes, ClipOutliers, QuantileBins}
    if method != "merge":
        assert {frame.schema["code"] for _, frame in seen} == {pl.String}


def test_ours_never_spell_out_the_rows(cohort, tmp_path, monkeypatch):
    original = CodedRows.to_frame
    sizes = []
    monkeypatch.setattr(CodedRows, "to_frame", lambda self: sizes.append(self) or original(self))
    transforms = [kind(*given) for kind, given in OURS.items()]
    cohort.data(transforms=transforms, cache_dir=tmp_path).prepare_data()
    assert sizes == []


def test_a_direct_call_keeps_the_order_and_the_other_columns():
    frame = rows((2, 1, "A", 9), (2, None, "A", 1), (1, 0, "B"), (2, 0, "A", 5))
    frame = frame.with_columns(note=pl.Series(list("wxyz")))
    bins = QuantileBins(2, "shared")
    sample = bins.summarize(frame)
    assert sample.select("code", pl.col("numeric_value").list.sort()).rows() == [("A", [1, 5, 9])]
    result = bins.apply(frame, bins.merge([sample]))
    assert result["code"].to_list() == ["A", "BIN_1", "A", "BIN_0", "B", "A", "BIN_1"]
    assert result["note"].to_list() == ["w", None, "x", None, "y", "z", None]
    assert result.drop_nulls("note").equals(frame.with_columns(numeric_value=None))
