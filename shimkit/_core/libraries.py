"""The one list of libraries that the core knows by name."""


class Library:
    """A library with a folder of patches under `shimkit/patches/`.

    `tested` is the newest release that the patches have run on. `packages` lists the import names,
    where there are several. `version_file`, relative to the package, is for a library whose
    `__version__` is set late or copied from metadata that may describe another copy.
    """

    def __init__(
        self, name: str, tested: str, packages: tuple[str, ...] = (), version_file: str = ""
    ) -> None:
        self.name = name
        self.tested = tested
        self.packages = packages or (name,)
        self.version_file = version_file


LIBRARIES = [
    Library("accelerate", "1.16.0"),
    Library("datasets", "5.2.0"),
    Library("lightning", "2.6.6", ("lightning", "pytorch_lightning", "lightning_fabric")),
    Library("simpletuner", "4.10.1"),
    Library("torchmetrics", "1.9.0"),
    Library("torchtitan", "0.4.0", version_file="../assets/version.txt"),
    Library("transformers", "5.27.1"),
    Library("trl", "1.20.0"),
    Library("verl", "0.9.1", version_file="version/version"),
]

# Modules that start processes with another environment than ours, and the function under
# `carriers/` that takes the settings there.
CARRIERS = {
    "multiprocessing.process": "multiprocessing.carry_to_processes",
    "ray.actor": "ray.carry_to_actors",
    "ray.job_config": "ray.carry_to_job",
}
