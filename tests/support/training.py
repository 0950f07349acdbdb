"""Data sets and results for the tests of tillite-train and of checkpoints."""
import functools
import gzip
import json
import math
import pathlib
import re
import struct
import subprocess

import numpy as np

FASHION = pathlib.Path("/usr/share/datasets/fashion-mnist")
IDX_NAMES = ["train-images-idx3-ubyte", "train-labels-idx1-ubyte", "t10k-images-idx3-ubyte", "t10k-labels-idx1-ubyte"]
IDX_TYPES = {"u1": 0x08, "i1": 0x09, "i2": 0x0b, "i4": 0x0c, "f4": 0x0d, "f8": 0x0e}


@functools.cache
def fashion():
    """Training images and labels, then test images and labels."""
    files = [gzip.decompress((FASHION / f"{name}.gz").read_bytes()) for name in IDX_NAMES]
    return [np.frombuffer(data, "u1", offset=8) if index % 2
            else np.frombuffer(data, "u1", offset=16).reshape(-1, 28, 28) for index, data in enumerate(files)]


def idx_bytes(array):
    kind = array.dtype.str[1:]
    header = struct.pack(f">HBB{array.ndim}I", 0, IDX_TYPES[kind], array.ndim, *array.shape)
    return header + array.astype(f">{kind}").tobytes()


def write_idx(folder, train_count, test_count):
    """The first examples of Fashion-MNIST, as four plain files."""
    folder.mkdir(exist_ok=True)
    for name, array, count in zip(IDX_NAMES, fashion(), [train_count, train_count, test_count, test_count]):
        (folder / name).write_bytes(idx_bytes(array[:count]))
    return folder


def write_libsvm(folder, classes, train_count=None, brightest=1):
    """Some classes of Fashion-MNIST with their non-zero pixels as features. Returns the two files."""
    indices = np.array([f" {index + 1}:" for index in range(28 * 28)], dtype=object)
    values = np.array([f"{value / 255 * brightest:.3g}" for value in range(256)], dtype=object)
    paths = [folder / "train.svm", folder / "test.svm"]
    for path, images, labels, count in zip(paths, fashion()[::2], fashion()[1::2], [train_count, None]):
        with open(path, "w") as file:
            for place in np.flatnonzero(np.isin(labels, classes))[:count]:
                pixels = images[place].ravel()
                file.write(f"{labels[place]}{''.join(indices[pixels != 0] + values[pixels[pixels != 0]])}\n")
    return paths


def accuracy(output):
    match = re.search(r"^accuracy (\d\.\d{4})$", output, re.MULTILINE)
    assert match, f"the output has no accuracy:\n{output}"
    return float(match[1])


def read_safetensors(path):
    """The tensors of a file, which must keep every rule of the format."""
    data = pathlib.Path(path).read_bytes()
    start = 8 + int.from_bytes(data[:8], "little")
    header = json.loads(data[8:start])
    assert data[8:9] == b"{" and all(isinstance(text, str) for text in header.pop("__metadata__", {}).values())
    tensors, covered = {}, 0
    for name, entry in sorted(header.items(), key=lambda item: item[1]["data_offsets"]):
        dtype = np.dtype({"F32": "<f4", "F64": "<f8", "I32": "<i4", "I64": "<i8"}[entry["dtype"]])
        count = math.prod(entry["shape"])
        assert entry["data_offsets"] == [covered, covered + count * dtype.itemsize], f"{name} leaves a gap or overlaps"
        tensors[name] = np.frombuffer(data, dtype, count, start + covered).reshape(entry["shape"])
        covered += count * dtype.itemsize
    assert start + covered == len(data), "bytes follow the last tensor"
    return tensors


def exported(checkpoints, *flags):
    """The tensors of the newest checkpoint, with a sparse table's rows sorted by id."""
    path = checkpoints.with_suffix(".safetensors")
    subprocess.check_output(["tillite", "checkpoint", "export", checkpoints, path, *flags])
    tensors = read_safetensors(path)
    orders = {name.removesuffix("/ids"): np.argsort(ids) for name, ids in tensors.items() if name.endswith("/ids")}
    return {name: tensor[orders.get(name.rpartition("/")[0], ...)] for name, tensor in tensors.items()}
