"""Trains for one epoch, kills the job and resumes it: first without shimkit, then with it."""

import logging
import os
import signal
import subprocess
import sys
import tempfile
import warnings
from pathlib import Path

ROWS, BATCH_SIZE, KILL_AT_STEP = 100, 5, 12


def train(folder: Path) -> None:
    """An ordinary Lightning job, which notes each row that it trains on."""
    import lightning
    import torch
    from lightning.pytorch.callbacks import ModelCheckpoint

    logging.getLogger("lightning.pytorch").setLevel(logging.ERROR)
    warnings.filterwarnings("ignore", module="lightning")
    checkpoint = next(folder.glob("*.ckpt"), None)

    class Model(lightning.LightningModule):  # type: ignore[misc]
        def __init__(self) -> None:
            super().__init__()
            self.line = torch.nn.Linear(1, 1)

        def training_step(self, rows: torch.Tensor) -> torch.Tensor:
            if self.global_step == KILL_AT_STEP and not checkpoint:
                os.kill(os.getpid(), signal.SIGKILL)
            with open(folder / "rows", "a") as file:
                print(*rows.tolist(), file=file)
            return self.line(rows[:, None] / ROWS).square().mean()

        def configure_optimizers(self) -> torch.optim.Optimizer:
            return torch.optim.SGD(self.parameters(), lr=0.1)

    torch.manual_seed(0)
    trainer = lightning.Trainer(
        accelerator="cpu",
        max_epochs=1,
        callbacks=[ModelCheckpoint(folder, every_n_train_steps=4)],
        logger=False,
        enable_progress_bar=False,
        enable_model_summary=False,
    )
    loader = torch.utils.data.DataLoader(range(ROWS), BATCH_SIZE, shuffle=True)
    trainer.fit(Model(), loader, ckpt_path=checkpoint)


def kill_and_resume(name: str, launcher: list[str]) -> None:
    with tempfile.TemporaryDirectory() as folder:
        job = [*launcher, sys.executable, __file__, folder]
        if subprocess.run(job).returncode != -signal.SIGKILL or subprocess.run(job).returncode:
            sys.exit(f"The job failed {name}.")
        rows = Path(folder, "rows").read_text().split()
    lost, repeated = ROWS - len(set(rows)), len(rows) - len(set(rows))
    print(f"{name}: {lost} of {ROWS} rows lost, {repeated} repeated", flush=True)


if __name__ == "__main__":
    if sys.argv[1:]:
        train(Path(sys.argv[1]))
    else:
        kill_and_resume("without shimkit", [])
        kill_and_resume("with shimkit", [sys.executable, "-m", "shimkit", "run"])
