"""Small synthetic datasets with the table formats and directory layouts of public ones.

Each builder takes an empty directory and returns the input directory and the label table's path. A
finding is a bright square, or for features an offset in a few rows, so that a model can learn it.
"""

import csv

import h5py
import numpy as np
import pytest
from PIL import Image
from pydicom.dataset import Dataset, FileMetaDataset
from pydicom.uid import CTImageStorage, ExplicitVRLittleEndian, generate_uid

IMAGE_SIZE = 32
FEATURE_DIM = 16
CHEXPERT_FINDINGS = ["No Finding", "Cardiomegaly", "Edema", "Pleural Effusion", "Support Devices"]
RSNA_FINDINGS = [
    "epidural",
    "intraparenchymal",
    "intraventricular",
    "subarachnoid",
    "subdural",
    "any",
]


def write_chestxray14(root, patient_count=24):
    """Write two radiographs per patient, and also `test_list.txt` and `BBox_List_2017.csv`."""
    rows, boxes = [], []
    for patient in range(1, patient_count + 1):
        for visit in range(2):
            name = f"{patient:08}_{visit:03}.png"
            presence = [patient % 2 == 0, (patient + visit) % 3 == 0]
            _write_image(
                root / "images" / f"images_{patient % 2 + 1:03}" / "images" / name, presence
            )
            names = "|".join(np.compress(presence, ["Effusion", "Mass"])) or "No Finding"
            view = ["PA", "AP"][visit]
            metadata = [40 + patient, "MF"[patient % 2], view, 2500, 2048, 0.14, 0.14]
            rows.append([name, names, visit, patient, *metadata, ""])
            if presence[0]:
                boxes.append([name, "Effusion", 4, 4, 8, 8])
    _write_lines(
        root / "test_list.txt", [row[0] for row in rows if row[3] > patient_count * 3 // 4]
    )
    _write_lines(
        root / "train_val_list.txt", [row[0] for row in rows if row[3] <= patient_count * 3 // 4]
    )
    _write_table(root / "BBox_List_2017.csv", "Image Index,Finding Label,Bbox [x,y,w,h],,,", boxes)
    header = (
        "Image Index,Finding Labels,Follow-up #,Patient ID,Patient Age,Patient Gender,"
        "View Position,OriginalImage[Width,Height],OriginalImagePixelSpacing[x,y],"
    )
    return root / "images", _write_table(root / "Data_Entry_2017.csv", header, rows)


def write_chexpert(root, patient_count=24):
    """Write a frontal radiograph per patient and a lateral for every second one, a row each."""
    rows = []
    for patient in range(1, patient_count + 1):
        presence, cells = _create_report_labels(patient)
        for view in ["view1_frontal", "view2_lateral"][: 1 + patient % 2]:
            path = f"CheXpert-v1.0-small/train/patient{patient:05}/study1/{view}.jpg"
            _write_image(root / path, presence)
            views = ["Frontal", "AP"] if "frontal" in view else ["Lateral", ""]
            rows.append([path, ["Male", "Female"][patient % 2], 40 + patient, *views, *cells])
    header = ",".join(["Path,Sex,Age,Frontal/Lateral,AP/PA", *CHEXPERT_FINDINGS])
    directory = root / "CheXpert-v1.0-small"
    return directory / "train", _write_table(directory / "train.csv", header, rows)


def write_mimic_cxr(root, patient_count=24):
    """Write one row and one or two views per study, and `mimic-cxr-2.0.0-split.csv`."""
    rows, splits = [], []
    for patient in range(patient_count):
        subject = 10000032 + patient
        subset = ["train", "validate", "test"][max(0, patient * 6 // patient_count - 3)]
        for visit in range(1 + (patient % 4 == 0)):
            study = 50414267 + 10 * patient + visit
            presence, cells = _create_report_labels(patient + visit)
            rows.append([subject, study, *cells])
            for view in range(1 + patient % 2):
                name = f"{study:08x}-bde948dd-0e5f2c1b-{view:08x}-427c4014"
                _write_image(root / f"files/p10/p{subject}/s{study}/{name}.jpg", presence)
                splits.append([name, study, subject, subset])
    _write_table(root / "mimic-cxr-2.0.0-split.csv", "dicom_id,study_id,subject_id,split", splits)
    header = ",".join(["subject_id,study_id", *CHEXPERT_FINDINGS])
    return root / "files", _write_table(root / "mimic-cxr-2.0.0-chexpert.csv", header, rows)


def write_rsna_hemorrhage(root, patient_count=16, slice_count=4):
    """Write one directory of CT slices, and six rows per slice. All bleeds are subdural."""
    rows = []
    for patient in range(patient_count):
        for position in range(slice_count):
            serial = patient * slice_count + position + 1
            name = f"ID_{serial * 2654435761 % 16**9:09x}"
            has_bleed = patient % 2 == 1 and position == 1
            _write_ct_slice(root / "stage_2_train" / f"{name}.dcm", patient, position, has_bleed)
            rows += [
                [f"{name}_{finding}", int(has_bleed and finding in ("subdural", "any"))]
                for finding in RSNA_FINDINGS
            ]
    table = _write_table(root / "stage_2_train.csv", "ID,Label", rows + rows[:6])
    return root / "stage_2_train", table


def write_clam_dataset(root, patient_count=24):
    """Write two slides per patient, and three splits with overlapping test sets in `splits/`."""
    rows = []
    for patient in range(patient_count):
        for slide in (2 * patient, 2 * patient + 1):
            with _create_feature_file(root / "h5_files" / f"slide_{slide}.h5") as file:
                file["features"], file["coords"] = _create_tile_features(
                    slide, patient % 2, step=256
                )
            label = ["normal_tissue", "tumor_tissue"][patient % 2]
            rows.append([f"patient_{patient}", f"slide_{slide}", label])
    for fold in range(3):
        names = list(np.roll([row[1] for row in rows], 4 * fold))
        ids_by_subset = {"train": names[16:], "val": names[8:16], "test": names[:8]}
        id_rows = [
            [index, *(ids[index] if index < len(ids) else "" for ids in ids_by_subset.values())]
            for index in range(max(map(len, ids_by_subset.values())))
        ]
        flag_rows = [[name, *(name in ids for ids in ids_by_subset.values())] for name in names]
        _write_table(root / "splits" / f"splits_{fold}.csv", ",train,val,test", id_rows)
        _write_table(root / "splits" / f"splits_{fold}_bool.csv", ",train,val,test", flag_rows)
    table = _write_table(root / "tumor_vs_normal.csv", "case_id,slide_id,label", rows)
    return root / "h5_files", table


def write_stamp_dataset(root, patient_count=24):
    """Write labels per patient, and `slide_table.csv` for `--patients`."""
    rows, slides = [], []
    for patient in range(patient_count):
        barcode = f"TCGA-A6-{2670 + patient}"
        rows.append([barcode, ["MSS", "MSIH"][patient % 2], 50 + patient, "MF"[patient % 3 % 2]])
        for slide in range(1 + (patient % 3 == 0)):
            name = f"{barcode}-01Z-00-DX{slide + 1}.{patient:08x}-81f2.h5"
            features, coords = _create_tile_features(2 * patient + slide, patient % 2, step=256.0)
            with _create_feature_file(root / "features" / name) as file:
                file["feats"], file["coords"] = features.astype(np.float16), coords
                file.attrs.update(unit="um", tile_size_um=256.0, tile_size_px=224, extractor="toy")
            slides.append([barcode, name])
    _write_table(root / "slide_table.csv", "PATIENT,FILENAME", slides)
    return root / "features", _write_table(root / "clini_table.csv", "PATIENT,isMSIH,AGE,SEX", rows)


def _create_report_labels(seed):
    """Return each finding's presence, and the mostly empty cells of a report labeler."""
    presence = [seed % 3 == 0, seed % 4 == 1, seed % 4 == 2, seed % 4 == 0]
    cells = ["1.0" if is_present else "" for is_present in presence]
    if seed % 7 == 0:
        cells[cells.index("")] = ["0.0", "-1.0"][seed % 2]
    return presence, ["" if any(presence) else "1.0", *cells]


def _create_pixels(name, presence):
    pixels = np.random.default_rng(list(name.encode())).integers(40, 90, (IMAGE_SIZE, IMAGE_SIZE))
    for index in np.flatnonzero(presence):
        row, column = 4 + 16 * (index // 2), 4 + 16 * (index % 2)
        pixels[row : row + 8, column : column + 8] = 250 - 30 * index
    return pixels


def _write_image(path, presence):
    path.parent.mkdir(parents=True, exist_ok=True)
    Image.fromarray(_create_pixels("/".join(path.parts[-3:]), presence).astype(np.uint8)).save(path)


def _write_ct_slice(path, patient, position, has_bleed):
    hounsfield_units = np.pad(
        _create_pixels(path.name, [has_bleed])[2:-2, 2:-2] // 3, 2, constant_values=-1000
    )
    dataset = Dataset()
    dataset.file_meta = FileMetaDataset()
    dataset.file_meta.TransferSyntaxUID = ExplicitVRLittleEndian
    dataset.SOPClassUID = CTImageStorage
    dataset.Modality = "CT"
    dataset.PatientID = f"ID_p{patient:07x}"
    dataset.StudyInstanceUID = generate_uid(entropy_srcs=["study", str(patient)])
    dataset.SeriesInstanceUID = generate_uid(entropy_srcs=["series", str(patient)])
    dataset.set_pixel_data((hounsfield_units + 1024).astype(np.int16), "MONOCHROME2", 16)
    dataset.SOPInstanceUID = generate_uid(entropy_srcs=[path.name])
    dataset.ImagePositionPatient = [0, 0, 5 * position]
    dataset.ImageOrientationPatient, dataset.PixelSpacing = [1, 0, 0, 0, 1, 0], [0.5, 0.5]
    dataset.RescaleIntercept, dataset.RescaleSlope = -1024, 1
    dataset.WindowCenter, dataset.WindowWidth = 40, 80
    path.parent.mkdir(parents=True, exist_ok=True)
    dataset.save_as(path, enforce_file_format=True)


def _create_tile_features(seed, is_positive, step):
    features = np.random.default_rng(seed).normal(size=(12, FEATURE_DIM)).astype(np.float32)
    features[:3, :4] += 4 * is_positive
    return features, np.array([(x, y) for y in range(3) for x in range(4)]) * step


def _create_feature_file(path):
    path.parent.mkdir(parents=True, exist_ok=True)
    return h5py.File(path, "w")


def _write_lines(path, lines):
    path.write_text("\n".join(lines))


def _write_table(path, header, rows):
    path.parent.mkdir(parents=True, exist_ok=True)
    with path.open("w", newline="") as file:
        csv.writer(file).writerows([header.split(","), *rows])
    return path


parametrize_public_layouts = pytest.mark.parametrize(
    ("layout", "options"),
    [
        (write_chestxray14, {"splits": "test_list.txt"}),
        (write_chexpert, {}),
        (write_mimic_cxr, {}),
        (write_rsna_hemorrhage, {}),
        (write_clam_dataset, {"splits": "splits"}),
        (write_stamp_dataset, {"patients": "slide_table.csv"}),
    ],
    ids=lambda value: getattr(value, "__name__", ""),
)
