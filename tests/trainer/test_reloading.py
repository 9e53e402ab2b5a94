"""Resuming a job whose batch size changes when Lightning reloads its loader."""

import pytest
from lightning.pytorch import Callback

from meds_lightning import MEDSDataModule
from meds_lightning.errors import MismatchError
from tests.trainer.probes import fit
from tests.trainer.test_resume import Saver

RELOADING = {"max_epochs": 5, "reload_dataloaders_every_n_epochs": 2, "limit_val_batches": 0}


class GrowsOnce(Callback):
    def __init__(self, epoch):
        self.epoch = epoch

    def on_train_epoch_start(self, trainer, model):
        if trainer.current_epoch == self.epoch:
            trainer.datamodule.batch_size = 4


class Growing(MEDSDataModule):
    def train_dataloader(self):
        self.batch_size = 2 + self.trainer.current_epoch
        return super().train_dataloader()


@pytest.mark.parametrize("epoch", [0, 1])
@pytest.mark.parametrize(
    ("hook", "nth", "n_done"),
    [
        ("on_train_batch_end", 2, 2),
        ("on_train_batch_end", 4, 4),
        ("on_train_epoch_end", 1, 4),
        ("on_train_batch_end", 6, 6),
        ("on_train_batch_end", 8, 8),
        ("on_train_epoch_end", 2, 8),
    ],
)
def test_a_change_that_awaits_its_reload_comes_on_time(twins, epoch, hook, nth, n_done):
    callbacks = [GrowsOnce(epoch), Saver(**{hook: nth})]
    whole = fit(twins["events"](), callbacks=callbacks, **RELOADING).trained
    assert list(map(len, whole)) == [2] * 8 + [4] * 6
    resumed = fit(twins["events"](), None, f"{hook}.ckpt", callbacks=callbacks[:1], **RELOADING)
    assert resumed.trained == whole[n_done:]


def test_a_loader_that_the_resume_would_make_otherwise_is_refused(twins):
    def data():
        return Growing(*twins["events"].args, batch_size=2)

    saver = Saver(on_train_batch_end=6, on_train_epoch_end=2)
    whole = fit(data(), callbacks=[saver], **RELOADING).trained
    with pytest.raises(MismatchError, match="global batch size"):
        fit(data(), None, "on_train_batch_end.ckpt", **RELOADING)
    assert fit(data(), None, "on_train_epoch_end.ckpt", **RELOADING).trained == whole[8:]
