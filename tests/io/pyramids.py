"""Helpers that generate synthetic tissue, OpenSlide-compatible pyramids and a labeled cohort."""

import csv
import json

import cv2
import numpy as np
import tifffile
from openslide import OpenSlide

GLASS_COLOR = (243, 243, 243)
EOSIN_COLOR = (225, 130, 175)
HEMATOXYLIN_COLOR = (85, 50, 130)
TILE_SIZE = 256


def create_glass_image(height, width, color=GLASS_COLOR, seed=0):
    """Return a uniform RGB background with sensor noise."""
    noise = np.random.default_rng(seed).integers(-2, 3, (height, width, 3), dtype=np.int16)
    return np.clip(noise + np.int16(color), 0, 255).astype(np.uint8)


def create_synthetic_tissue(
    height=1344, width=1344, seed=0, *, stroma_color=EOSIN_COLOR, nucleus_color=HEMATOXYLIN_COLOR
):
    """Return an RGB image filled with H&E-like stroma and nuclei, at 0.5 microns per pixel."""
    rng = np.random.default_rng(seed)
    coarse_noise = rng.random((height // 16 + 2, width // 24 + 2), np.float32)
    smooth_noise = cv2.resize(coarse_noise, (width, height), interpolation=cv2.INTER_CUBIC)
    density = np.clip(1.6 * smooth_noise, 0, 1)[..., None]
    image = (GLASS_COLOR + density * np.subtract(stroma_color, GLASS_COLOR)).astype(np.uint8)
    _draw_nuclei(image, rng, spacing=45, color=nucleus_color)
    return image


def read_real_tissue(data_directory):
    """Return level 0 of the public Aperio slide, at 0.499 microns per pixel."""
    with OpenSlide(data_directory / "slides" / "cmu-1-small-region.svs") as slide:
        return np.asarray(slide.read_region((0, 0), 0, slide.dimensions).convert("RGB"))


def write_pyramid(path, image, mpp=0.5, *, level_count=3, compression="jpeg"):
    """Write an RGB or RGBA `image` as a tiled TIFF with 2× downsampling. `mpp` may be None."""
    path.parent.mkdir(parents=True, exist_ok=True)
    with tifffile.TiffWriter(path) as tiff:
        for level, pixels in enumerate(_generate_levels(image, level_count)):
            pixels_per_cm = None if mpp is None else (1e4 / mpp / 2**level,) * 2
            tiff.write(
                pixels,
                tile=(TILE_SIZE, TILE_SIZE),
                photometric="rgb",
                compression=compression,
                subfiletype=int(level > 0),
                resolution=pixels_per_cm,
                resolutionunit="CENTIMETER" if pixels_per_cm else None,
                metadata=None,
            )
    return path


def write_bounded_slide(path, image, offset, mpp=0.5):
    """Write a Leica slide whose bounds start at `offset` in a transparent canvas, as in MIRAX."""
    height, width = image.shape[:2]
    x_nm, y_nm, width_nm, height_nm = (
        round(pixels * mpp * 1000) for pixels in (*offset, width, height)
    )
    levels = list(_generate_levels(image, 2))
    dimensions = "".join(
        f'<dimension sizeX="{pixels.shape[1]}" sizeY="{pixels.shape[0]}" '
        f'r="{level}" ifd="{level}"/>'
        for level, pixels in enumerate(levels)
    )
    description = (
        '<?xml version="1.0"?><scn xmlns="http://www.leica-microsystems.com/scn/2010/10/01">'
        f'<collection sizeX="{2 * x_nm + width_nm}" sizeY="{2 * y_nm + height_nm}"><image>'
        f'<pixels sizeX="{width}" sizeY="{height}">{dimensions}</pixels>'
        f'<view sizeX="{width_nm}" sizeY="{height_nm}" offsetX="{x_nm}" offsetY="{y_nm}"/>'
        "<scanSettings><objectiveSettings><objective>20</objective></objectiveSettings>"
        "<illuminationSettings><illuminationSource>brightfield</illuminationSource>"
        "</illuminationSettings></scanSettings></image></collection></scn>"
    )
    path.parent.mkdir(parents=True, exist_ok=True)
    with tifffile.TiffWriter(path, bigtiff=True) as tiff:
        for level, pixels in enumerate(levels):
            tiff.write(
                pixels,
                tile=(TILE_SIZE, TILE_SIZE),
                compression="jpeg",
                description=description,
                resolution=(1e4 / mpp / 2**level,) * 2,
                resolutionunit="CENTIMETER",
                metadata=None,
            )
    return path


def write_repeated_tile_slide(path, tile, tiles_per_side, mpp=0.5, *, level_count=1):
    """Write a large square slide that repeats a (256, 256, 3) `tile`, without allocating it."""
    with tifffile.TiffWriter(path, bigtiff=True) as tiff:
        for level in range(level_count):
            downsample = 4**level
            level_tiles = tiles_per_side // downsample
            downsampled_size = (TILE_SIZE // downsample,) * 2
            downsampled_tile = cv2.resize(tile, downsampled_size, interpolation=cv2.INTER_AREA)
            bgr = np.tile(downsampled_tile, (downsample, downsample, 1))[..., ::-1]
            jpeg = cv2.imencode(".jpg", bgr, [cv2.IMWRITE_JPEG_QUALITY, 70])[1].tobytes()
            tiff.write(
                iter([jpeg] * level_tiles**2),
                shape=(level_tiles * TILE_SIZE, level_tiles * TILE_SIZE, 3),
                dtype=np.uint8,
                tile=(TILE_SIZE, TILE_SIZE),
                compression="jpeg",
                subfiletype=int(level > 0),
                resolution=(1e4 / mpp / downsample,) * 2,
                resolutionunit="CENTIMETER",
                metadata=None,
            )
    return path


def corrupt_tile(path, tile_index, level=0):
    """Overwrite the TIFF tile at the row-major `tile_index` with zeros."""
    with tifffile.TiffFile(path) as tiff:
        page = tiff.pages[level]
        offset, byte_count = page.dataoffsets[tile_index], page.databytecounts[tile_index]
    with path.open("r+b") as file:
        file.seek(offset)
        file.write(bytes(byte_count))


def write_slide_cohort(directory, tissue, slide_count=20, seed=0, *, crop_size=896):
    """Write `slides/`, `outlines/` and `labels.csv` (slide_id, case_id, lesion) in `directory`.

    Each slide is a rotated crop of `tissue`, an RGB array at 0.5 microns per pixel, with a
    background margin. Odd-indexed slides have a circular lesion of dense nuclei. Each patient has
    two slides.
    """
    rng = np.random.default_rng(seed)
    (directory / "outlines").mkdir(parents=True)
    margin = 224
    radius = crop_size // 4
    rows = [("slide_id", "case_id", "lesion")]
    for index in range(slide_count):
        slide_id = f"slide-{index:03}"
        crop = _sample_crop(tissue, crop_size, rng)
        if index % 2:
            center = rng.integers(radius, crop_size - radius, 2)
            _add_lesion(crop, center, radius, rng)
            annotation = _create_circle_annotation(center + margin, radius, "lesion")
            (directory / "outlines" / f"{slide_id}.geojson").write_text(json.dumps(annotation))
        image = create_glass_image(crop_size + 2 * margin, crop_size + 2 * margin, seed=index)
        image[margin:-margin, margin:-margin] = crop
        write_pyramid(directory / "slides" / f"{slide_id}.tiff", image)
        rows.append((slide_id, f"patient-{index // 4 * 2 + index % 2:03}", index % 2))
    with (directory / "labels.csv").open("w", newline="") as file:
        csv.writer(file).writerows(rows)
    return directory


def _generate_levels(image, level_count):
    for _ in range(level_count):
        yield image
        next_size = (image.shape[1] // 2, image.shape[0] // 2)
        image = cv2.resize(image, next_size, interpolation=cv2.INTER_AREA)


def _draw_nuclei(image, rng, *, spacing, color):
    height, width = image.shape[:2]
    nucleus_count = height * width // spacing**2
    ellipses = rng.integers((0, 0, 6, 4, 0), (width, height, 11, 7, 180), (nucleus_count, 5))
    for x, y, major_axis, minor_axis, angle in ellipses.tolist():
        cv2.ellipse(image, (x, y), (major_axis, minor_axis), angle, 0, 360, color, -1)


def _sample_crop(tissue, size, rng):
    """Return the random crop with the highest tissue coverage, randomly rotated."""
    corners = rng.integers(0, np.subtract(tissue.shape[:2], size - 1), (12, 2))
    crops = [tissue[y : y + size, x : x + size] for y, x in corners]
    best_crop = max(crops, key=lambda crop: (crop[::16, ::16, 1] < 200).mean())
    return np.rot90(best_crop, rng.integers(4)).copy()


def _add_lesion(image, center, radius, rng):
    lesion = (0.4 * image + 0.6 * np.array((190, 140, 200))).astype(np.uint8)
    _draw_nuclei(lesion, rng, spacing=17, color=(65, 30, 110))
    mask = cv2.circle(np.zeros(image.shape[:2], np.uint8), center.tolist(), radius, 1, -1) > 0
    image[mask] = lesion[mask]


def _create_circle_annotation(center, radius, class_name):
    angles = np.linspace(0, 2 * np.pi, 32, endpoint=False)
    ring = (center + radius * np.column_stack([np.cos(angles), np.sin(angles)])).round().tolist()
    feature = {
        "type": "Feature",
        "geometry": {"type": "Polygon", "coordinates": [[*ring, ring[0]]]},
        "properties": {"objectType": "annotation", "classification": {"name": class_name}},
    }
    return {"type": "FeatureCollection", "features": [feature]}
