"""Where torchtitan keeps its text dataset, up to 0.3."""

TEXT_DATASETS = (
    ("torchtitan.datasets.hf_datasets", "HuggingFaceDataset"),  # 0.1.0 and 0.2.0
    ("torchtitan.hf_datasets.text_datasets", "HuggingFaceTextDataset"),  # 0.2.1 to 0.3.0
)
LOADER = "torchtitan.components.dataloader"
