"""One case's evidence as an HDF5 file."""

import json
from pathlib import Path

import h5py
import numpy as np

from heedmap.data.geometry import Geometry
from heedmap.data.prediction import Evidence, TopInstance
from heedmap.storage.hdf5 import create_hdf5, open_hdf5, write_array
from heedmap.storage.keys import EVIDENCE_DATASETS
from heedmap.storage.schemas.geometry import deserialize_geometry, serialize_geometry
from heedmap.utils.errors import translate_corruption_errors
from heedmap.utils.files import build_safe_path


def get_evidence_path(case_id: str) -> str:
    """Return the path of a case's evidence file, relative to the results directory."""
    return f"evidence/{build_safe_path(case_id, '.h5')}"


def write_evidence(path: Path, evidence: Evidence, findings: tuple[str, ...]) -> None:
    with create_hdf5(path) as file:
        for name, key in EVIDENCE_DATASETS.items():
            if (values := getattr(evidence, name)) is not None:
                write_array(file, key, values)
        file.attrs["findings"] = list(findings)
        file.attrs["bias"] = evidence.bias
        file.attrs["logit"] = evidence.logit
        if evidence.terms:
            file.attrs["covariates"] = list(evidence.terms)
            file["terms"] = list(evidence.terms.values())
        file.attrs["geometry"] = json.dumps(
            [serialize_geometry(geometry) for geometry in evidence.geometry]
        )
        for index, top_instance in enumerate(evidence.closeups):
            group = file.create_group(f"closeups/{index}")
            group.attrs.update(finding=top_instance.finding, instance=top_instance.instance)
            if top_instance.map is not None:
                group["map"] = top_instance.map
            if top_instance.picture is not None:
                group["picture"] = np.frombuffer(top_instance.picture, np.uint8)


def read_evidence(path: Path) -> Evidence:
    with translate_corruption_errors(path), open_hdf5(path) as file:
        groups = file.get("closeups", {})
        return Evidence(
            **{name: file[key][()] for name, key in EVIDENCE_DATASETS.items() if key in file},
            geometry=_read_geometries(file),
            bias=file.attrs["bias"],
            logit=file.attrs["logit"],
            terms=dict(zip(file.attrs.get("covariates", ()), file.get("terms", ()), strict=True)),
            closeups=tuple(_read_top_instance(groups[name]) for name in sorted(groups, key=int)),
        )


def read_geometry(path: Path) -> tuple[Geometry, ...]:
    with translate_corruption_errors(path), open_hdf5(path) as file:
        return _read_geometries(file)


def _read_geometries(file: h5py.File) -> tuple[Geometry, ...]:
    return tuple(map(deserialize_geometry, json.loads(file.attrs["geometry"])))


def _read_top_instance(group: h5py.Group) -> TopInstance:
    return TopInstance(
        finding=int(group.attrs["finding"]),
        instance=int(group.attrs["instance"]),
        map=group["map"][()] if "map" in group else None,
        picture=group["picture"][()].tobytes() if "picture" in group else None,
    )
