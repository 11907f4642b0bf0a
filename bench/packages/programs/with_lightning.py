"""Lightning's DDP strategy, which starts the other ranks itself."""

import lightning
import torch
import workload
from torch.utils.data import DataLoader

report = workload.Report()


class Module(lightning.LightningModule):
    def __init__(self) -> None:
        super().__init__()
        self.model = workload.Model()

    def training_step(self, words: torch.Tensor) -> torch.Tensor:
        loss = self.model(words)
        self.log("loss", loss, sync_dist=True)
        report.add_step(loss)
        return loss

    def configure_optimizers(self) -> torch.optim.Optimizer:
        return workload.optimizer_for(self)

    def on_train_end(self) -> None:
        report.write(self.global_rank)


lightning.seed_everything(0)
trainer = lightning.Trainer(
    accelerator="cpu",
    devices=workload.RANKS,
    strategy="ddp",
    max_epochs=1,
    logger=False,
    enable_checkpointing=False,
    enable_progress_bar=False,
)
trainer.fit(Module(), DataLoader(workload.sentences(), workload.BATCH))
