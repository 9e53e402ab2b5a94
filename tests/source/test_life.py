"""`MEDS_BIRTH//...` and `MEDS_DEATH//...` are births and deaths, which the first release missed."""

import polars as pl
import pytest

from meds_lightning import AgeTokens, FilterRareCodes, TemporalSplit
from meds_lightning.errors import MismatchError
from meds_lightning.events import preparation
from meds_lightning.source import life
from meds_lightning.trajectories import Age
from tests.checks import as_version_1
from tests.cohorts import Cohort, labels, rows
from tests.trajectories.stays import DAYS, episodes_of, stay
from tests.transforms.reading import histories

SETTINGS = {"transforms": [AgeTokens(10)], "split": TemporalSplit("2020-01-05", "2021-01-01", "0d")}


def family(root, suffix):
    entries = [
        entry
        for subject, start in ((1, 0), (2, 9))
        for entry in [
            (subject, -7305, f"MEDS_BIRTH{suffix}"),
            (subject, start, "A"),
            (subject, start + 2, f"MEDS_DEATH{suffix}"),
        ]
    ]
    return Cohort(rows(*entries), labels=labels((1, 0, True), (1, 3, False))).write(root)


@pytest.mark.parametrize("suffix", ["", "//AT HOME"])
def test_ages_splits_and_deaths(tmp_path, suffix):
    data = family(tmp_path, suffix).data(labelled=True, predict_split="train", **SETTINGS)
    assert data.fit_split["n_subjects"] == {"train": 1, "tuning": 1}
    assert histories(data)[0] == ["AGE//0-10", f"MEDS_BIRTH{suffix}", "AGE//20-30", "A"]
    assert next(iter(data.predict_dataloader())).age_years[0] == 20
    findings = data.summary(min_count=1)["warnings"].select(pl.concat_str(pl.all())).to_series()
    assert findings.str.contains("after the subject's MEDS_DEATH").any()


def test_the_age_of_a_trajectory():
    birth = -40 * 365.25 * DAYS, "MEDS_BIRTH//AT HOME"
    [episode], _ = episodes_of(birth, *stay(0, 8), features={"age": Age()})
    assert episode.states[0].tolist() == [40]


def as_first_released(cohort):
    """An entry under the key of that release, and a state of one that read bare codes alone."""
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(preparation, "VERSION", 1)
        patch.setattr(life, "BIRTH", life._BARE_BIRTH)
        data = cohort.data(transforms=[AgeTokens(10), FilterRareCodes()])
        return data.front_end.prepared.key, data.state_dict()


def test_a_checkpoint_whose_fit_changed_is_told_why(tmp_path):
    _, state = as_first_released(cohort := family(tmp_path, "//AT HOME"))
    data = cohort.data(transforms=[AgeTokens(10), FilterRareCodes()])
    data.setup()
    with pytest.raises(MismatchError, match=r"another fit.*fitted_from.*start with MEDS_BIRTH//"):
        data.load_state_dict(as_version_1(state))
