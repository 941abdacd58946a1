"""Stands in for the packages that SGLang imports and never calls on a CPU. Importing this installs it."""

import sys
from importlib.abc import Loader, MetaPathFinder
from importlib.machinery import ModuleSpec
from types import ModuleType

_ABSENT = (
    "sgl_kernel torchvision sentencepiece compressed_tensors gguf soundfile "
    "sglang.srt.multimodal.exact_gpu_image_preprocess"
)


class _Uncallable(type):
    def __getattr__(cls, name):
        if name.startswith("__"):
            raise AttributeError(name)
        return _Uncallable(f"{cls.__name__}.{name}", (), {})

    def __call__(cls, *arguments, **options):
        raise NotImplementedError(f"{cls.__name__} is not installed")


class _Module(ModuleType):
    def __getattr__(self, name):
        if name.startswith("__"):
            raise AttributeError(name)
        return _Uncallable(f"{self.__name__}.{name}", (), {})


class _Finder(MetaPathFinder, Loader):
    def find_spec(self, name, path, target=None):
        """It answers only SGLang, so that Transformers still finds these missing."""
        if not any(f"{name}.".startswith(f"{each}.") for each in _ABSENT.split()):
            return None
        frame = sys._getframe(1)
        while frame.f_globals["__name__"].lstrip("_").startswith(("importlib", "frozen_importlib")):
            frame = frame.f_back
        return (
            ModuleSpec(name, self, is_package=True)
            if frame.f_globals["__name__"].startswith("sglang")
            else None
        )

    def create_module(self, spec):
        return _Module(spec.name)

    def exec_module(self, module):
        pass


sys.meta_path.insert(0, _Finder())
