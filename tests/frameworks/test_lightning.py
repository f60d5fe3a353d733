import lightning
import pytest
import torch
from planted import BAD, Rows
from support import finding, read_log, run_on_two_ranks
from torch.utils.data import DataLoader, IterableDataset

from safeloader import SafeLoader, protect, report_of


class Model(lightning.LightningModule):
    def __init__(self):
        super().__init__()
        self.layer, self.seen = torch.nn.Linear(3, 1), {"fit": [], "validate": [], "predict": []}

    def training_step(self, batch):
        self.seen["fit"] += batch[1].tolist()
        assert batch[0].isfinite().all()
        return self.layer(batch[0]).sum()

    def validation_step(self, batch):
        self.seen["validate"] += batch[1].tolist()

    def predict_step(self, batch):
        self.seen["predict"] += batch[1].tolist()

    def configure_optimizers(self):
        return torch.optim.SGD(self.parameters(), 1e-6)


def trainer(**options):
    quiet = {
        "logger": False,
        "enable_checkpointing": False,
        "enable_progress_bar": False,
        "enable_model_summary": False,
    }
    return lightning.Trainer(accelerator="cpu", max_epochs=1, num_sanity_val_steps=0, **quiet, **options)


@pytest.mark.parametrize("stage", ["fit", "validate", "predict"])
def test_a_bad_sample_raises_or_is_replaced(stage):
    with pytest.raises(OSError) as caught:
        getattr(trainer(), stage)(Model(), SafeLoader(Rows(), 4))
    assert report_of(caught.value).indices == (BAD,)
    getattr(trainer(), stage)(model := Model(), SafeLoader(Rows(), 4, on_error="replace"))
    assert len(model.seen[stage]) == 32 and set(model.seen[stage]) == set(range(32)) - {BAD}


def test_validation_still_runs_and_the_epoch_is_summed_up():
    with pytest.warns(UserWarning, match="epoch 0 skipped 1 sample"):
        trainer().fit(model := Model(), SafeLoader(Rows(), 1, on_error="skip"), SafeLoader(Rows("nan"), 4))
    assert len(model.seen["validate"]) == 32


class Unsized(IterableDataset):
    def __iter__(self):
        return map(Rows("nan").__getitem__, range(32))


def test_explain_covers_what_lightning_has_read_ahead():
    loader = SafeLoader(Unsized(), 4)
    with pytest.raises(AssertionError) as caught, loader.explain():
        trainer().fit(Model(), loader)
    assert "Lightning has read ahead" in report_of(caught.value).summary and finding(
        report_of(caught.value), "not-finite"
    )


@pytest.mark.parametrize(("how", "on_error"), [("swap", "raise"), ("swap", "replace"), ("protect", "replace")])
def test_two_ranks_where_the_loader_is_rebuilt(tmp_path, how, on_error):
    status, output = run_on_two_ranks(tmp_path, __file__, how, on_error)
    assert (status == 0) == (on_error == "replace") == (output.count("trained on 16") == 2), output
    assert [report["indices"] for log in tmp_path.glob("log.rank*.jsonl") for report in read_log(log)] == [[BAD]]


if __name__ == "__main__":
    import sys

    chosen = {"on_error": sys.argv[2], "log": "log.jsonl"}
    loader = SafeLoader(Rows(), 4, **chosen) if sys.argv[1] == "swap" else protect(DataLoader(Rows(), 4), **chosen)
    trainer(devices=2, strategy="ddp").fit(model := Model(), loader)
    print(f"trained on {len(model.seen['fit'])}\n", end="")
    torch.distributed.destroy_process_group()  # Lightning does this only for NCCL, and gloo's threads can hang the exit
