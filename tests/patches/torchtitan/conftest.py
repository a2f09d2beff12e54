import importlib.metadata
from unittest import mock

# torchtitan picks its device once, as it is first imported. The whole job needs the CPU.
if importlib.metadata.version("torchtitan") == "0.2.2":
    with mock.patch("torch._utils._get_available_device_type", return_value="cpu"):
        import torchtitan.tools.utils  # noqa: F401
