"""Runs a script with the GPUs of `stand_in_gpu.cc`, and reads their log in that script."""

import ctypes
import hashlib
import os
import subprocess
import sys
from pathlib import Path

import tensorflow as tf
from private import environment

SOURCE = Path(__file__).with_suffix(".cc")


def build(folder):
    """The library, which is kept in `folder` for as long as its source and TensorFlow stay the same."""
    digest = hashlib.sha256(f"{tf.__file__} {tf.__version__} {SOURCE.read_text()}".encode()).hexdigest()
    library = Path(folder) / f"{digest[:16]}.so"
    if not library.exists():
        flags = [*tf.sysconfig.get_compile_flags(), *tf.sysconfig.get_link_flags()]
        flags += [f"-Wl,-rpath,{tf.sysconfig.get_lib()}", "-w", "-shared", "-fPIC", "-DNDEBUG", "-O1"]
        partial = library.with_suffix(f".{os.getpid()}")
        subprocess.run(["g++", SOURCE, *flags, "-o", partial], check=True)
        partial.rename(library)
    return library


def run(library, *arguments):
    settings = {"STAND_IN_GPU": str(library), "LD_PRELOAD": str(library), "TF_ENABLE_ONEDNN_OPTS": "0"}
    command = [sys.executable, *arguments]
    result = subprocess.run(
        command, env=environment() | settings, capture_output=True, text=True, timeout=600
    )
    assert result.returncode == 0, result.stderr[-5000:]


def events():
    """Those since the last call: `["SYNC"]`, or a copy's direction and bytes, as `["D2H", 4]`."""
    take = ctypes.CDLL(os.environ["STAND_IN_GPU"]).take_events
    take.restype = ctypes.c_char_p
    lines = map(str.split, take().decode().splitlines())
    return [[kind, *map(int, rest[:1])] for kind, *rest in lines if kind != "NOCPU"]
