"""A `Trainer` step on CPU with a tiny GPT-2, where any overhead weighs the most."""

import tempfile

import torch
import transformers

from measure import cpu_time, defaults, ratio, report, switching


def main(output: str) -> None:
    transformers.logging.set_verbosity_error()
    config = transformers.GPT2Config(n_layer=2, n_embd=64, n_head=2, vocab_size=256)
    model = transformers.GPT2LMHeadModel(config)
    rows = [{"input_ids": ids, "labels": ids} for ids in torch.randint(256, (80, 32))]

    def cost() -> float:
        arguments = transformers.TrainingArguments(
            output, use_cpu=True, per_device_train_batch_size=4, num_train_epochs=1
        )
        arguments.set_save("no").set_logging("no", report_to="none").disable_tqdm = True
        trainer = transformers.Trainer(model, arguments, train_dataset=rows)
        trainer.remove_callback(transformers.PrinterCallback)
        return cpu_time(trainer.train)

    report("transformers step", ratio(*switching(defaults(), cost), 61), "<= 1.02")


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as scratch:
        main(scratch)
