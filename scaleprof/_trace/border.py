"""Tells the user's files from libraries', although a trace strips the import root from paths."""

import re
import sys
from collections.abc import Sequence
from fnmatch import fnmatchcase

from scaleprof._generated_paths import is_generated_path

_LIBRARY_FOLDER = re.compile(
    r"/(site|dist)-packages/|/lib(64)?/python3[.\d]*t?/|/[Pp]ython\d*/[Ll]ib/|/bin/[^/.]+$"
)
_TYPED_IN = ("<stdin>", "<ipython-input", "<python-input")
# Packages that are seldom a user's own name for a folder. So `datasets` is not among them.
_PACKAGES = """
    IPython PIL _pytest absl accelerate albumentations apex bitsandbytes click colossalai cupy cv2
    debugpy deepspeed dgl diffusers dill einops fairscale fairseq filelock fire flash_attn fsspec
    functorch google grpc h5py horovod huggingface_hub hydra ignite ipykernel ipykernel_launcher
    jinja2 joblib kornia librosa lightning lightning_fabric lightning_utilities loguru matplotlib
    mlflow mmcv mmengine monai mpmath multiprocess networkx numba numpy omegaconf onnx optree
    packaging pandas peft pluggy psutil pyarrow pydantic pytest pytorch_lightning ray requests rich
    safetensors scaleprof scipy sentence_transformers sentencepiece sglang six skimage sklearn sympy
    tensorboard tensorboardX tensordict timm tokenizers torch torch_geometric torch_xla torchao
    torchaudio torchdata torchmetrics torchrec torchtext torchvision tornado tqdm traitlets
    transformer_engine transformers triton trl typer typing_extensions urllib3 vllm wandb webdataset
    wrapt xformers yaml zmq
"""
# Standard modules whose names users give to their own scripts far more often than they run them.
_OFTEN_THE_USERS = {"code", "profile", "trace"}
_LIBRARIES = {*_PACKAGES.split(), *sys.stdlib_module_names} - _OFTEN_THE_USERS


class Border:
    """A pattern is a file, a folder, a glob, or a package's name. Exclusion wins."""

    def __init__(self, include: Sequence[str] = (), exclude: Sequence[str] = ()) -> None:
        self._include = include
        self._exclude = exclude

    def is_user_code(self, file: str, function: str) -> bool:
        path = file.replace("\\", "/")
        if _matches(path, self._exclude):
            return False
        if _matches(path, self._include):
            return True
        if path.startswith("<"):  # dataclasses and compilers make such code too
            return path.startswith(_TYPED_IN) or (path, function) == ("<string>", "<module>")
        package = path.partition("/")[0].removesuffix(".py")
        is_library = package in _LIBRARIES or _LIBRARY_FOLDER.search(f"/{path}")
        return not (is_library or is_generated_path(f"/{path}"))


def _matches(path: str, patterns: Sequence[str]) -> bool:
    names = (
        name.replace("\\", "/").removeprefix("./").strip("/")
        for pattern in patterns
        for name in (pattern, pattern.replace(".", "/"))
    )
    return any(
        fnmatchcase(f"/{path}", f"*/{name}{ending}")
        for name in names
        for ending in ("", "/*", ".py")
    )
