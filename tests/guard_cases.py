"""Promise 6, as a table: each mistake that gives a wrong score, and its clean twin.

A case takes a `Study` and whether to make the mistake, and runs up to the score.
"""

import os
import shutil
import warnings
from contextlib import contextmanager
from dataclasses import dataclass, field
from pathlib import Path

import pytest
from torch.utils.data import DataLoader

from meds_lightning import KFoldSplit
from meds_lightning.errors import MEDSWarning, MismatchError
from meds_lightning.models import PretrainedWeights
from tests.hospitals import FRONT_ENDS, OwnModel, Site, write_site
from tests.trainer.probes import trainer

FITTED = ("events", "trajectories")
CASES = {}


def fold(number, rotate_held_out=True):
    return KFoldSplit(4, number, rotate_held_out=rotate_held_out)


def write_sites(root):
    write_site(root / "home", seed=0)
    write_site(root / "abroad", seed=1)
    write_site(root / "fahrenheit", seed=2, fahrenheit=True)
    write_site(root / "other", seed=3, lacks="ECG", n_channels=5)
    return root


@dataclass
class Study:
    kind: str
    sites: Path
    folder: Path
    ranks: dict = field(default_factory=dict)
    """The settings of each Trainer."""

    def site(self, name="home", fitted=True):
        return Site(self.kind, self.sites / name, fitted)

    def trainer(self, **settings):
        return trainer(**self.ranks, **settings)

    def train(self, data, model=None, name=None, **settings):
        """The model, and its checkpoint if that has a `name`."""
        model, running = model or OwnModel(), self.trainer(max_epochs=1, **settings)
        running.fit(model, data)
        if name is None:
            return model
        running.save_checkpoint(self.folder / name, weights_only=False)
        return self.folder / name

    def test(self, model, data, ckpt_path=None):
        self.trainer().test(model, data, ckpt_path=ckpt_path, verbose=False)

    def published(self, checkpoint):
        """The checkpoint alone, without the file beside it."""
        alone = self.folder / "published" / checkpoint.name
        alone.parent.mkdir(exist_ok=True)
        return shutil.copy(checkpoint, alone.with_stem(f"copy-{os.getpid()}"))


def case(match, kinds=FRONT_ENDS):
    def add(function):
        CASES.update({f"{function.__name__}-{kind}": (function, kind, match) for kind in kinds})

    return add


@contextmanager
def quiet():
    with warnings.catch_warnings(action="error", category=MEDSWarning):
        yield


def check(name, sites, folder, ranks):
    """The mistake is refused, and its twin passes with no warning."""
    function, kind, match = CASES[name]
    study = Study(kind, sites, folder, ranks)
    with (
        warnings.catch_warnings(action="ignore", category=MEDSWarning),
        pytest.raises(MismatchError, match=match),
    ):
        function(study, True)
    with quiet():
        function(study, False)


@case("another fit.*(fitted_from|patches)")
def another_fit_just_trained(study, wrong):
    model = study.train(study.site().data())
    study.test(model, study.site("other" if wrong else "home").data())


@case("another fit.*(fitted_from|patches)")
def another_fit_loaded_by_hand(study, wrong):
    model = OwnModel.load_from_checkpoint(study.train(study.site().data(), name="a.ckpt"))
    study.trainer().predict(model, study.site("other" if wrong else "home").data())


@case("another fit")
def another_fit_in_further_training(study, wrong):
    model = study.train(study.site().data())
    study.train(study.site("other" if wrong else "home").data(), model)


@case("another fit")
def another_fit_with_bare_loaders(study, wrong):
    path = study.train(study.site().data().train_dataloader(), name="a.ckpt")
    dataset = study.site("other" if wrong else "home").data().test_dataset
    study.test(OwnModel(), DataLoader(dataset, 4, collate_fn=dataset.collate), path)


@case("'held_out' has .* trained.*accept")
def another_fold(study, wrong):
    site = study.site(fitted=False)
    path = study.train(site.data(split=fold(0)), name="a.ckpt")
    study.test(OwnModel(), site.data(split=fold(2 if wrong else 0)), path)


@case("'held_out' has .* trained")
def another_fold_without_the_fit_file(study, wrong):
    site = study.site(fitted=False)
    path = study.published(study.train(site.data(split=fold(0)), name="a.ckpt"))
    study.test(OwnModel.load_from_checkpoint(path), site.data(split=fold(2 if wrong else 0)))


@case("'held_out' has .* trained")
def another_fold_with_no_list_kept(study, wrong):
    site = study.site(fitted=False)
    data = site.data(split=fold(0, rotate_held_out=wrong), fit_in_checkpoint=False)
    path = study.train(data, name="a.ckpt")
    study.test(OwnModel(), site.data(split=fold(2, rotate_held_out=wrong)), path)


@case("'held_out' has .* trained", FITTED)
def another_fold_by_fitted_from_alone(study, wrong):
    """The twin has folds that share one held_out."""
    path = study.train(study.site().data(split=fold(0, wrong)), name="a.ckpt")
    study.test(OwnModel(), study.site().data(split=fold(2, wrong), fitted_from=path))


@case("'held_out' has .* trained", FITTED)
def another_fold_after_fine_tuning(study, wrong):
    pretrained, site = study.train(study.site().data(), name="a.ckpt"), study.site("abroad")
    data = site.data(split=fold(0), fitted_from=pretrained)
    tuned = study.train(data, name="b.ckpt", callbacks=PretrainedWeights())
    study.test(OwnModel(), site.data(split=fold(2 if wrong else 0), fitted_from=tuned), tuned)


@case("'all' has .* trained")
def pretraining_subjects_after_fine_tuning(study, wrong):
    home, abroad = study.site(fitted=False), study.site("abroad", fitted=False)
    pretrained = study.train(home.data(), name="a.ckpt")
    model = study.train(abroad.data(), callbacks=PretrainedWeights(pretrained))
    study.test(model, home.data(test_split="all" if wrong else "held_out"))


@case("'all' has .* trained")
def all_of_its_own_data(study, wrong):
    """The twin is another site, which numbers its patients alike."""
    model = study.train(study.site(fitted=False).data())
    site = study.site("home" if wrong else "abroad", fitted=False)
    study.test(model, site.data(test_split="all"))


@case("(?s)(max_seq_len|window): 16 in the checkpoint.*defaults")
def a_window_that_was_not_given(study, wrong):
    site = study.site()
    model = study.train(site.data(**{site.window: 16}))
    study.test(model, site.data(**{site.window: None if wrong else 16}))


@case("(?s)(max_seq_len|window): 16 in the checkpoint.*defaults")
def fine_tuning_with_a_longer_window(study, wrong):
    site = study.site()
    model = study.train(site.data(**{site.window: 16}))
    longer = {site.window: None if wrong else 24}
    study.test(study.train(site.data(**longer), model), site.data(**longer))


@case("(?s)(TEMP|temperature..): its median is 98.*accept=\\[.shift", FITTED)
def other_units(study, wrong):
    path = study.train(study.site().data(), name="a.ckpt")
    data = study.site("fahrenheit" if wrong else "abroad").data(fitted_from=path, test_split="all")
    study.test(OwnModel.load_from_checkpoint(path), data)
