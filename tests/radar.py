"""Made-up radar files, written from the formats' descriptions, and a small task that can be learnt."""

import hashlib

import numpy as np
import torch
from scipy.io import savemat


def magnitudes(rows=6, columns=5, seed=0):
    return np.random.default_rng(seed).uniform(0, 3, (rows, columns)).astype(np.float32)


def phoenix_bytes(magnitude, target="t72_tank", serial="132", depression=17, **more):
    blocks = magnitude.astype(">f4").tobytes() + np.full(magnitude.shape, 6, ">f4").tobytes()
    fields = {
        "native_header_length": 0,
        "Chip_MD5_CheckSum": hashlib.md5(blocks).hexdigest(),
        "NumberOfColumns": magnitude.shape[1],
        "NumberOfRows": magnitude.shape[0],
        "TargetType": target,
        "TargetSerNum": serial,
        "DesiredDepression": depression,
    } | more
    body = "".join(f"{key}= {value}\n" for key, value in fields.items() if value is not None)
    header = f"\n[PhoenixHeaderVer01.04]\nPhoenixHeaderLength= ?????\n{body}[EndofPhoenixHeader]\n"
    return header.replace("?????", f"{len(header):05d}").encode() + blocks


def write_chip(path, magnitude=None, **header):
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_bytes(phoenix_bytes(magnitudes() if magnitude is None else magnitude, **header))
    return path


def write_sample(path, magnitude, **variables):
    path.parent.mkdir(parents=True, exist_ok=True)
    savemat(path, {"complex_img": magnitude * np.exp(1j * 0.7), **variables})
    return path


def bars(count=60, shape=(1, 16, 16), seed=0):
    """Dark noise with a horizontal bar (class 0) or a vertical one (class 1), on the 8-bit grid."""
    levels = torch.randint(0, 30, (count, *shape), generator=torch.Generator().manual_seed(seed))
    labels = torch.arange(count) % 2
    row, column = shape[1] // 2, shape[2] // 2
    levels[0::2, :, row, 2:-2] += 120
    levels[1::2, :, 2:-2, column] += 120
    return levels / 255, labels
