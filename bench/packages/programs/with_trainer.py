"""A small GPT-2 under Hugging Face's `Trainer`."""

from typing import Any

import torch
import workload
from transformers import GPT2Config, GPT2LMHeadModel, Trainer, TrainerCallback, TrainingArguments

report = workload.Report()


class Reporting(TrainerCallback):
    def on_log(self, *_: Any, logs: dict[str, float], **__: Any) -> None:
        if "loss" in logs:
            report.add_step(float(logs["loss"]))


config = GPT2Config(
    vocab_size=workload.WORDS,
    n_positions=workload.LENGTH,
    n_embd=workload.WIDTH,
    n_layer=workload.LAYERS,
    n_head=workload.HEADS,
    bos_token_id=0,
    eos_token_id=0,
)
arguments = TrainingArguments(
    use_cpu=True,
    ddp_backend="gloo",
    per_device_train_batch_size=workload.BATCH,
    learning_rate=workload.RATE,
    max_steps=workload.STEPS,
    logging_steps=1,
    save_strategy="no",
    report_to="none",
    disable_tqdm=True,
)
torch.manual_seed(0)
data = [{"input_ids": words, "labels": words} for words in workload.sentences()]
Trainer(GPT2LMHeadModel(config), arguments, train_dataset=data, callbacks=[Reporting()]).train()
report.write(arguments.process_index)
torch.distributed.destroy_process_group()
