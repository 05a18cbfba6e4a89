"""A patient's examination as a Philips-like scanner would export it, with identifiers in every field that takes one."""

import numpy as np
from oracle import PROSTATE
from pydicom.dataset import Dataset, FileMetaDataset
from pydicom.uid import ExplicitVRLittleEndian, MRImageStorage, generate_uid

IDENTIFIERS = {
    "PatientName": "Zzyzx^Quillon",
    "PatientID": "QX77194413",
    "PatientBirthDate": "19570314",
    "StudyDate": "20260917",
    "SeriesDate": "20260917",
    "AcquisitionDate": "20260917",
    "AcquisitionTime": "142537",
    "AccessionNumber": "ACC5519027",
    "InstitutionName": "Vexborough",
    "ReferringPhysicianName": "Wrexford^Ilse",
    "StationName": "STN88213",
    "DeviceSerialNumber": "SN9931742",
    "StudyDescription": "Zzyzx prostate",
    "ImageComments": "Zzyzx QX77194413",
    "ProtocolName": "Zzyzx",
}


class Examination:
    def __init__(self, folder, **fields):
        self.folder, self.count = folder, 0
        uids = {
            key: generate_uid(entropy_srcs=[str(folder), key]) for key in ("StudyInstanceUID", "FrameOfReferenceUID")
        }
        self.fields = IDENTIFIERS | uids | fields

    def add(self, description, data, table=None, kind="ORIGINAL/PRIMARY/DIFFUSION/NONE", pixel=2.0, **fields):
        """`data` is (columns, rows, slices, volumes), and `table` has a row for each volume."""
        self.count += 1
        (folder := self.folder / f"{self.count:03}").mkdir(parents=True)
        shared = self.fields | {
            "SOPClassUID": MRImageStorage,
            "Modality": "MR",
            "Manufacturer": "Philips",
            "PatientPosition": "HFS",
            "MRAcquisitionType": "2D",
            "ScanningSequence": "SE" if table is None else "EP",
            "ImageType": kind.split("/"),
            "SeriesInstanceUID": generate_uid(entropy_srcs=[str(folder)]),
            "SeriesNumber": self.count,
            "SeriesDescription": f"{description} Zzyzx",
            "EchoTime": 100 if table is None else table[0, 6],
            "RepetitionTime": 3000,
            "ImageOrientationPatient": [1, 0, 0, 0, 1, 0],
            "PixelSpacing": [pixel, pixel],
            "SliceThickness": 3,
            "Rows": data.shape[1],
            "Columns": data.shape[0],
            "SamplesPerPixel": 1,
            "PhotometricInterpretation": "MONOCHROME2",
            **{"BitsAllocated": 16, "BitsStored": 16, "HighBit": 15, "PixelRepresentation": 1},
        }
        for number, (volume, level) in enumerate(np.ndindex(data.shape[3], data.shape[2]), start=1):
            image = Dataset()
            image.update(shared | fields | {"InstanceNumber": number, "ImagePositionPatient": [-10, -20, 3 * level]})
            image.SOPInstanceUID = generate_uid(entropy_srcs=[str(folder), str(number)])
            if table is not None:
                image.DiffusionBValue = float(table[volume, 0])
                image.DiffusionGradientOrientation = table[volume, 1:4].tolist()
            image.PixelData = data[:, :, level, volume].T.round().astype("<i2").tobytes()
            image.file_meta = FileMetaDataset()
            image.file_meta.TransferSyntaxUID = ExplicitVRLittleEndian
            image.save_as(folder / f"IM{number:04}", enforce_file_format=True)

    def add_verdict(self, signals):
        """Five series in a clinic's order, each with the scanner's trace and ADC."""
        for own in np.arange(20).reshape(5, 4)[::-1]:
            data, table = signals[..., own], PROSTATE[own]
            self.add(f"VERDICT b{table[1, 0]:.0f}", data, table)
            trace = np.stack([data[..., 0], data[..., 1:].prod(axis=3) ** (1 / 3)], axis=3)
            self.add("TRACEW", trace, table[:2] * [1, 0, 0, 0, 1, 1, 1], "DERIVED/PRIMARY/DIFFUSION/TRACEW")
            self.add("ADC", data[..., :1] * 0 + 900, None, "DERIVED/PRIMARY/DIFFUSION/ADC", EchoTime=table[0, 6])
        return self
