"""The options of `dataset=images`, and its tasks: one file each."""

import math
from collections.abc import Iterable, Mapping
from pkgutil import resolve_name
from typing import Annotated, Any, ClassVar, Literal

from pydantic import Field, field_validator

from dlexp.contracts import (
    Bottleneck,
    Context,
    Dataset,
    Experiment,
    Finish,
    Measured,
    Port,
    Source,
    Store,
)
from dlexp.datasets.images.folder import EXTENSIONS, index_images
from dlexp.datasets.images.recipes import Recipe
from dlexp.datasets.images.source import ImageSource
from dlexp.errors import UsageError
from dlexp.index import Index

Name = Annotated[str, Field(min_length=1)]
_DECODERS = {
    "pillow": "dlexp.datasets.images.pillow:PillowDecoder",
    "torchvision": "dlexp.datasets.images.torchvision:TorchvisionDecoder",
    "turbo": "dlexp.datasets.images.turbo:TurboDecoder",
}


class Images(Dataset):
    forms: ClassVar[tuple[str, ...]] = ("tasks", "encoded")
    encoding: ClassVar[str] = "images"
    source: ClassVar[type[ImageSource]] = ImageSource
    _RECIPE_KEYS: ClassVar = ("recipe", "dtype", "normalise", "resize", "crop")

    decoder: Literal["auto", "pillow", "torchvision", "turbo"] = "auto"
    recipe: Literal["eval", "train"] = "eval"
    dtype: Literal["float32", "uint8"] = "float32"
    normalise: Literal["host", "device"] = "host"
    resize: Annotated[int, Field(ge=1, le=8192)] = 256
    crop: Annotated[int, Field(ge=1, le=8192)] = 224
    transform: dict[str, Any] | None = None
    max_pixels: Annotated[int, Field(ge=1)] = 178_956_970
    max_file_mb: Annotated[float, Field(gt=0)] | None = 400
    extensions: Annotated[list[Name], Field(min_length=1)] | None = None
    classes: Name | Annotated[list[Name], Field(min_length=1)] | None = None

    @field_validator("extensions", mode="before")
    @classmethod
    def _one_extension(cls, value: Any) -> Any:
        return [value] if type(value) is str else value

    @field_validator("classes", mode="before")
    @classmethod
    def _names(cls, value: Any) -> Any:
        """Hydra reads a class called 0 as a number."""
        return [str(n) if type(n) is int else n for n in value] if type(value) is list else value

    @property
    def endings(self) -> tuple[str, ...]:
        """What the lowered name of an image ends in. `gif` and `*.GIF` both mean `.gif`."""
        names = [name.lower().lstrip("*") for name in self.extensions or EXTENSIONS]
        return tuple(name if "." in name else f".{name}" for name in names)

    def check(self) -> None:
        if self.transform is not None:
            if not isinstance(self.transform.get("_target_"), str):
                raise UsageError("dataset.transform needs a _target_, such as my_module.make")
            for key in self._RECIPE_KEYS:
                if getattr(self, key) != type(self).model_fields[key].default:
                    raise UsageError(
                        f"dataset.transform replaces the recipe: leave dataset.{key} out"
                    )
        if self.normalise == "device" and self.dtype == "uint8":
            raise UsageError("dataset.normalise=device gives floats: leave dataset.dtype out")
        if self.recipe == "eval" and self.crop > self.resize:
            raise UsageError(
                f"dataset.crop={self.crop} is larger than dataset.resize={self.resize}"
            )

    def check_conflicts(self, experiment: Experiment) -> None:
        if experiment.form == "encoded" and self.decoder not in ("auto", "pillow"):
            raise UsageError("This loader decodes for itself. Leave dataset.decoder out.")

    def _decoder(self, prefers: Mapping[str, str]) -> str:
        return prefers.get("decoder", "pillow") if self.decoder == "auto" else self.decoder

    def fastest_overrides(self, prefers: Mapping[str, str]) -> list[str]:
        return [] if self._decoder(prefers) == "turbo" else ["dataset.decoder=turbo"]

    def suggest_remedies(self, bottleneck: Bottleneck, measured: Measured) -> Iterable[str]:
        if bottleneck == "decode":
            yield from self.fastest_overrides(measured.experiment.loader.prefers)
        elif bottleneck == "transfer":
            yield f"dataset.normalise={'host' if self.normalise == 'device' else 'device'}"

    @property
    def own_code(self) -> str | None:
        return f"dataset.transform ({self.transform.get('_target_')})" if self.transform else None

    def index_options(self) -> str:
        return self.model_dump_json(include={"extensions", "classes", "pictures"})

    def index(self, store: Store) -> Index:
        return index_images(store, self.endings, self.classes)

    def open(self, index: Index, context: Context) -> ImageSource:
        name = self._decoder(context.prefers)
        floats = self.dtype == "float32" and self.normalise == "host"
        recipe = Recipe(self.recipe == "train", self.resize, self.crop, floats, context.seed)
        decoder = resolve_name(_DECODERS[name])(recipe, self.max_pixels)
        largest = (self.max_file_mb or math.inf) * 1e6
        if self.transform is None:
            size = 3 * self.crop**2 * (4 if floats else 1)
            return self.source(index, decoder, None, {"decoder": name}, size, largest)
        from dlexp.datasets.images.transform import Transform

        transform = Transform(self.transform)
        return self.source(index, decoder, transform, {"decoder": name}, None, largest)

    def on_device(self, source: Source, port: Port) -> Finish | None:
        from dlexp.datasets.images.normalise import Normalise

        return Normalise(port.name) if self.normalise == "device" else None
