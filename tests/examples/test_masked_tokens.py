import pytest

from examples.masked_tokens import Hidden, main
from tests.trainer.probes import trainer


@pytest.mark.filterwarnings("ignore::meds_lightning.errors.DataWarning")
def test_hidden_tokens_are_not_read_and_do_not_depend_on_the_batch_size(cohort):
    model = main([str(cohort.root)]).eval()
    settings = {"fields": {"hidden": Hidden()}, "max_seq_len": 128}
    one, many = (cohort.data(**settings, batch_size=size) for size in (1, 32))
    [first], [second] = (trainer().validate(model, data) for data in (one, many))
    assert first == pytest.approx(second, rel=1e-5)

    [batch] = many.val_dataloader()
    hidden, logits = batch["hidden"], model(batch)
    batch.code[hidden], batch.numeric_value[hidden], batch.numeric_value_mask[hidden] = 1, 9, True
    assert len(logits) > 0
    assert model(batch).equal(logits)
