"""NIfTI images."""

import math
import zlib
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from itertools import product
from pathlib import Path
from typing import Any

import nibabel as nib
import numpy as np
from isal import igzip, igzip_lib
from nibabel.filebasedimages import ImageFileError
from nibabel.spatialimages import HeaderDataError

from verdictmri.errors import InputError
from verdictmri.large_arrays import new_volumes, release
from verdictmri.text import require_content

MAX_VALUES = 2**32  # voxels × volumes of a scan: 16 GiB as float32
_BEST_GZIP_RATIO = 1032
_DAMAGED_GZIP: Any = igzip_lib.IsalError  # its type stub is wrong


LPS_TO_RAS = np.diag([-1.0, -1.0, 1.0, 1.0])
_MM_PER_UNIT = {1: 1000.0, 2: 1.0, 3: 0.001}  # by NIfTI's code
_PLACEMENT_FIELDS = ("qform_code", "sform_code", "srow_", "quatern_", "qoffset_")


@dataclass(frozen=True, eq=False)
class Grid:
    shape: tuple[int, ...]
    affine: np.ndarray  # from voxel indices to RAS+, in mm
    header: Any = None  # of the NIfTI file that it came from; maps repeat its placement, so they overlay in any tool
    mm_per_unit: float | None = 1.0  # None if the header does not say
    other_affines: tuple[np.ndarray, ...] = ()  # as other tools may read the header
    doubt: str = ""  # why those differ, if that leaves the true place open

    @classmethod
    def of(cls, image: Any) -> "Grid":
        """Of an image from nibabel."""
        shape, header = tuple(int(size) for size in image.shape[:3]), image.header
        if not isinstance(header, nib.Nifti1Header):
            is_placed = isinstance(image, nib.MGHImage) or Path(image.file_map["mat"].filename).exists()
            return cls(shape, image.affine, doubt="" if is_placed else "gives no orientation")
        unit = _MM_PER_UNIT.get(int(header["xyzt_units"]) % 8)
        to_mm, others, doubt = np.diag([*[unit or 1] * 3, 1]), [], ""
        if not header["sform_code"] and not header["qform_code"]:
            others, doubt = [LPS_TO_RAS @ np.diag([*header.get_zooms()[:3], 1])], "gives no orientation"
        elif header["sform_code"] and header["qform_code"]:
            corners = np.c_[list(product(*((0, size) for size in shape))), np.ones(8)].T
            others = [header.get_qform()]
            if np.abs(np.linalg.solve(image.affine, others[0] @ corners) - corners).max() > 0.5:
                doubt = "has an sform and a qform that disagree"
        # nibabel and FSL ignore the unit.
        in_any_unit = [to_mm @ affine for affine in others] + [image.affine, *others]
        return cls(shape, to_mm @ image.affine, header, unit, tuple(in_any_unit), doubt)

    @property
    def readings(self) -> tuple[np.ndarray, ...]:
        return self.affine, *(affine for affine in self.other_affines if np.linalg.matrix_rank(affine) == 4)

    def matches(self, other: "Grid") -> bool:
        return self.shape == other.shape and np.allclose(self.affine, other.affine, atol=1e-3, rtol=0)

    @property
    def voxel_size(self) -> np.ndarray:
        return np.linalg.norm(self.affine[:3, :3], axis=0)


@dataclass(frozen=True)
class ImageFile:
    """An image whose header has been checked. Its voxels are read on demand."""

    path: Path
    grid: Grid
    volumes: int

    @classmethod
    def open(cls, path: Path) -> "ImageFile":
        require_content(path)
        with _reading(path):
            image: Any = nib.load(path)
        shape, dtype = tuple(int(n) for n in image.shape), image.get_data_dtype()
        if len(shape) < 3 or math.prod(shape[4:]) != 1 or min(shape) < 1:
            raise InputError(f"{path}: has shape {shape}. It must be a 3-D or 4-D image.")
        if math.prod(shape) > MAX_VALUES:
            raise InputError(f"{path}: its header claims shape {shape}, above the limit of {MAX_VALUES:,} values.")
        if dtype.kind not in "fiu":
            raise InputError(f"{path}: holds values of type {dtype}. Give the magnitude image.")
        size = require_content(stored := Path(image.file_map["image"].filename))
        room = size * _BEST_GZIP_RATIO if stored.suffix.lower() in (".gz", ".mgz") else size - image.dataobj.offset
        if math.prod(shape) * dtype.itemsize > room:
            raise InputError(
                f"{path}: is truncated: {size:,} bytes cannot hold shape {shape}. Copy or convert it again."
            )
        if not np.isfinite(image.affine).all() or np.linalg.matrix_rank(image.affine) < 4:
            raise InputError(f"{path}: its affine gives the voxels no place in space. Convert it again.")
        with _reading(path):
            return cls(path, Grid.of(image), math.prod(shape[3:]))

    def read(self, chosen: np.ndarray | None = None, out: np.ndarray | None = None) -> np.ndarray:
        """The chosen volumes, scaled, as float32 (x, y, z, volumes). They are read one by one to bound memory."""
        volumes = np.arange(self.volumes) if chosen is None else chosen
        if out is None:
            out = new_volumes((*self.grid.shape, len(volumes)))
        if not self.path.name.lower().endswith((".nii", ".nii.gz")):
            with _reading(self.path):
                image: Any = nib.load(self.path)
                out[:] = np.asarray(image.dataobj).reshape(*self.grid.shape, -1)[..., volumes]
            return out
        is_packed = self.path.suffix.lower() == ".gz"
        opener: Any = igzip.open if is_packed else open  # twice as fast as the standard library's
        with _reading(self.path), opener(self.path, "rb") as stream, np.errstate(over="ignore", invalid="ignore"):
            kind: Any = type(nib.load(self.path))
            proxy = kind.from_stream(stream).dataobj.reshape((*self.grid.shape, self.volumes))
            for place, volume in enumerate(volumes):
                out[..., place] = proxy[..., int(volume)]
                release(out)
            # gzip verifies its checksum only at the end.
            while stream.read(1 << 20):
                pass
        return out


def is_relabelling(matrix: np.ndarray, shape: tuple[int, ...], other_shape: tuple[int, ...]) -> bool:
    """Whether the matrix only reorders and reverses the axes of one grid to give the other."""
    whole = matrix.round()
    corners = np.c_[list(product(*((0, size - 1) for size in shape))), np.ones(8)].T
    if np.abs((matrix - whole) @ corners).max() > 0.05 or np.abs(whole[:3, :3]).sum() != 3:
        return False
    moved = (whole @ corners)[:3]
    return not moved.min(axis=1).any() and tuple(moved.max(axis=1) + 1) == other_shape


def write_image(path: Path, data: np.ndarray, grid: Grid) -> None:
    with path.open("wb") as file, igzip.IGzipFile("", "wb", 1, file, mtime=0) as stream:
        _placed(data, grid).to_stream(stream)


def mask_header(grid: Grid) -> bytes:
    """What comes before the voxels in the file of a mask with a byte for each."""
    return _placed(np.zeros(grid.shape, np.uint8), grid).to_bytes()[: -math.prod(grid.shape)]


def _placed(data: np.ndarray, grid: Grid) -> Any:
    image: Any = nib.Nifti1Image(data, None)
    if grid.header is None:
        image.set_sform(grid.affine, "scanner")
        image.set_qform(grid.affine, "scanner")
        image.header.set_xyzt_units("mm", "sec")
    else:
        for name in (name for name in image.header if name.startswith(_PLACEMENT_FIELDS)):
            image.header[name] = grid.header[name]
        image.header["pixdim"][:4] = grid.header["pixdim"][:4]
        image.header.set_xyzt_units(int(grid.header["xyzt_units"]) % 8 if grid.mm_per_unit else "mm", "sec")
    return image


@contextmanager
def _reading(path: Path) -> Iterator[None]:
    try:
        yield
    except (OSError, EOFError, ValueError, zlib.error, _DAMAGED_GZIP, ImageFileError, HeaderDataError) as error:
        cause = " ".join(str(error).split())
        raise InputError(f"{path}: is truncated or not a NIfTI image ({cause}). Copy or convert it again.") from error
