"""The image and video processors' settings: the checkpoint's own, overridden by --mm-process-config."""

from collections.abc import Collection
from dataclasses import dataclass
from importlib import import_module
from pathlib import Path
from typing import Annotated, Any, Self, TypeVar

import msgspec
from msgspec import Meta, Struct

from radixlm.checkpoint import fetch_files, read_json
from radixlm.errors import StartupError, one_line
from radixlm.media import MediaError
from radixlm.media.sources import MAX_FRAMES
from radixlm.media.video import FrameSampling
from radixlm.types import Media

FILES = ("preprocessor_config.json", "processor_config.json")
P = TypeVar("P", bound=Struct)
NumFrames = Annotated[int, Meta(ge=1, le=MAX_FRAMES)]


class VideoOptions(Struct, frozen=True, forbid_unknown_fields=True):
    num_frames: NumFrames | None = None
    fps: Annotated[float, Meta(gt=0, le=1000)] | None = None
    max_frames: NumFrames = 64
    max_pixels: Annotated[int, Meta(ge=1)] | None = None  # of a frame


class ProcessorOptions(Struct, frozen=True, forbid_unknown_fields=True):
    image: dict[str, Any] = {}
    video: VideoOptions = VideoOptions()


@dataclass(frozen=True)
class ProcessorConfig:
    stored: dict[str, Any]  # the checkpoint's, for its image processor
    options: ProcessorOptions

    @classmethod
    def of(cls, c: Any) -> Self:
        try:
            options = msgspec.json.decode(c.origin["mm_process_config"], type=ProcessorOptions)
        except msgspec.ValidationError as error:
            raise StartupError(f"--mm-process-config is not valid: {error}; see docs/media.md") from None
        return cls(read_stored(fetch_files(c, *FILES)), options)

    def create_processor(self, family: str, name: str, *, must_resize: bool = False) -> Any:
        """Create the Pillow variant of transformers' image processor, which needs no torchvision."""
        if not self.stored:
            raise StartupError(f"the checkpoint has no {FILES[0]}; copy it from the model that this one was made from")
        module = import_module(f"transformers.models.{family}.image_processing_pil_{family}")
        kind = getattr(module, f"{name}ImageProcessorPil")
        settings = self._merge(kind.valid_kwargs.__annotations__.keys(), must_resize)
        try:
            return kind(**settings)
        except Exception as error:  # transformers' validators raise many kinds
            raise explain(error) from error

    def create_own_processor(self, kind: type[P], **fixed: object) -> P:
        """Create a `PillowProcessor`. The tower's config decides the `fixed` settings."""
        settings = {
            name: value for name, value in self._merge(kind.__struct_fields__, True).items() if value is not None
        }
        if wrong := next((name for name, value in fixed.items() if settings.get(name, value) != value), None):
            raise explain(ValueError(f"the tower needs {wrong} = {fixed[wrong]}"))
        try:
            return msgspec.convert(settings | fixed, kind)
        except msgspec.ValidationError as error:
            raise explain(error) from None

    def _merge(self, known: Collection[str], must_resize: bool) -> dict[str, Any]:
        if unknown := self.options.image.keys() - known:
            raise StartupError(
                f"--mm-process-config: this model's processor has no option {min(unknown)!r}; "
                f"it has {', '.join(sorted(known))}"
            )
        stored = self.stored
        if must_resize and (stored | self.options.image).get("do_resize") is False:
            raise StartupError("this model's pictures must be resized; remove do_resize from the processor's settings")
        if "size" in self.options.image:  # these are older names for the same, and would win
            stored = {key: value for key, value in stored.items() if key not in ("min_pixels", "max_pixels")}
        return {key: value for key, value in stored.items() if key in known} | self.options.image

    def select_frames(self, media: Media, *, default: int | None = None, multiple: int = 1) -> FrameSampling:
        """Choose a video's frames. `default` is the model's number of frames; without one, take two a second."""
        video = self.options.video
        if (media.num_frames or 0) > (most := max(video.max_frames, video.num_frames or 0)):
            raise MediaError(
                f"num_frames may be at most {most}; ask for fewer, or raise max_frames in --mm-process-config"
            )
        if count := media.num_frames or video.num_frames or (not video.fps and default):
            count = count if media.num_frames or video.num_frames else min(count, video.max_frames)
            return FrameSampling(0, count, count, multiple)
        return FrameSampling(video.fps or 2, min(4, video.max_frames), video.max_frames, multiple)


def read_stored(folder: Path) -> dict[str, Any]:
    alone, combined = (read_json(folder / name) if (folder / name).is_file() else {} for name in FILES)
    return combined.get("image_processor") or alone


def explain(error: Exception) -> StartupError:
    return StartupError(f"the image processor does not work ({one_line(error)}); fix --mm-process-config or {FILES[0]}")
