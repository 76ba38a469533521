"""Seeded mutation fuzzing of the parsers: every input gives points or one InputError.

The long run takes OPENGF_FUZZ_SECONDS (600) per parser, and starts at OPENGF_FUZZ_SEED (0):

    pytest tests/io/test_fuzz.py -m slow -n 5 -rP

The input that fails, or that kills the process, stays in the test's temporary directory.
"""

import io
import itertools
import json
import os
import random
import re
import resource
import struct
import sys
import time
from contextlib import contextmanager

import laspy
import numpy as np
import psutil
import pyproj
import pytest
from laspy.vlrs.vlrlist import VLRList

from opengf_lib.errors import InputError
from opengf_lib.io import open_points
from opengf_lib.io.las import read_las
from opengf_lib.io.potree import read_node

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="needs RLIMIT_AS")

MEMORY_HEADROOM = 2**31
MAX_CPU_SECONDS_PER_INPUT = 10
XYZ = np.random.default_rng(0).uniform(1000, 1100, (12, 3)).round(2)
TOKENS = [
    *(b"", b"0", b"-1", b"4294967295", b"9" * 30, b"9" * 5000, b"1e999", b"nan", b"inf", b"True", b"null", b"[]"),
    *(b'"', b'""', b",", b";", b"\t", b" ", b"\n", b"\r", b"\0", b"\x0c", b"\x1a", b"\x85", b"\xa0", b"\xff\xfe", b"#"),
    *(b"x", b"z", b"class", b"ft", b"(mm)", b"lon", b"list", b"element", b"property", b"O", b"U", b"F", b"ascii"),
    *("\u0663".encode(), "\u2028".encode(), b"1 234,5", b"02", b"16", b"2"),
]
BINARY_VALUES = [
    *(struct.pack("<H", value) for value in (0, 1, 2**16 - 1)),
    *(struct.pack("<I", value) for value in (0, 1, 2**24, 2**31, 2**32 - 1)),
    *(struct.pack("<q", value) for value in (-1, 0, 2**40)),
    *(struct.pack("<d", value) for value in (np.nan, np.inf, 1e308)),
]


def format_rows(template):
    return "".join(template.format(*row) + "\n" for row in XYZ)


def build_text_samples():
    texts = [
        format_rows("{} {} {}"),
        format_rows("{} {} {} 02"),
        "title\nx,y,z,class,note\nm,m,ft,,\n" + format_rows('{},{},{},2,"a, b"'),
        "E (ft);N (ft);H\n" + format_rows("{:_};{:_};{:_}").replace("_", " ").replace(".", ","),
        "12\n" + format_rows("{}\t{}\t{}\t-5"),
    ]
    return [(".csv", text.encode()) for text in texts] + [(".csv", texts[2].encode("utf-16"))]


def build_ply_samples():
    header = "ply\nformat {} 1.0\nelement vertex 12\nproperty double x\nproperty double y\nproperty double z\n"
    header += "{}element face 1\nproperty list uchar int vertex_indices\nend_header\n"
    text = header.format("ascii", "property uchar class\n") + format_rows("{} {} {} 2") + "3 0 1 2\n"
    binary = header.format("binary_little_endian", "").encode() + XYZ.tobytes() + struct.pack("<B3i", 3, 0, 1, 2)
    return [(".ply", text.encode()), (".ply", binary)]


def build_pcd_samples():
    header = b"FIELDS x y z\nSIZE 8 8 8\nTYPE F F F\nCOUNT 1 1 1\nWIDTH 12\nHEIGHT 1\nPOINTS 12\nDATA "
    # Six literal runs of 32 bytes, then a back reference that repeats the 96 bytes of y as z.
    lzf = b"".join(b"\x1f" + XYZ.T.tobytes()[i : i + 32] for i in range(0, 192, 32)) + bytes([224, 87, 95])
    bodies = [b"ascii\n" + format_rows("{} {} {}").encode(), b"binary\n" + XYZ.tobytes()]
    return [(".pcd", header + body) for body in [*bodies, b"binary_compressed\n" + struct.pack("<II", 201, 288) + lzf]]


def build_potree_samples():
    """Return cloud.js on the first line, followed by a node's bytes."""
    sizes = {"POSITION_CARTESIAN": 12, "classification": 1, "intensity": 2}
    metadata = {"pointAttributes": [{"name": name, "size": size} for name, size in sizes.items()], "scale": 0.001}
    metadata["boundingBox"] = {"lx": 0, "ly": 0, "lz": 0, "ux": 100, "uy": 100, "uz": 100}
    node = b"".join(struct.pack("<3IBH", *(row * 10).astype(int), 2, 7) for row in XYZ)
    return [(".bin", json.dumps(metadata).encode() + b"\n" + node)]


def build_las_samples():
    samples = []
    for (version, point_format), compress in itertools.product([("1.2", 1), ("1.3", 4), ("1.4", 6)], [False, True]):
        las = laspy.LasData(laspy.LasHeader(version=version, point_format=point_format))
        las.x, las.y, las.z = XYZ.T
        if version == "1.2":
            las.header.add_crs(pyproj.CRS("EPSG:25832"))
        if version == "1.4":
            las.evlrs = VLRList([laspy.VLR("test", 1, "", b"payload")])
        las.write(stream := io.BytesIO(), do_compress=compress)
        samples.append((".las", stream.getvalue()))
    return samples


SAMPLE_BUILDERS = {
    "text": build_text_samples,
    "ply": build_ply_samples,
    "pcd": build_pcd_samples,
    "potree": build_potree_samples,
    "las": build_las_samples,
}


def mutate_bytes(content, rng):
    """Return `content` after one to three random edits."""
    data = bytearray(content)
    for _ in range(rng.choice([1, 1, 2, 3])):
        offset, length = rng.randrange(len(data) + 1), rng.randrange(1, 40)
        match rng.randrange(8):
            case 0:
                data[offset : offset + 1] = rng.randbytes(1)
            case 1:
                value = rng.choice(BINARY_VALUES)
                data[offset : offset + len(value)] = value
            case 2:
                del data[offset : offset + rng.choice([length, len(data)])]
            case 3:
                data[offset:offset] = data[offset : offset + length] * rng.choice([1, 2, 50])
            case 4:
                data[offset:offset] = rng.choice(TOKENS)
            case _ if words := list(re.finditer(rb"[\w.]+", bytes(data))):
                data[slice(*rng.choice(words).span())] = rng.choice(TOKENS)
    return bytes(data)


def mutate_las_header(content, rng):
    """Overwrite bytes of the header, VLRs, chunk table or EVLRs, or change the file's length.

    The compressed points stay intact, since lazrs parses those.
    """
    data, header_end = bytearray(content), struct.unpack_from("<I", content, 96)[0] + 8
    for _ in range(rng.choice([1, 1, 2, 3])):
        offset = rng.choice([rng.randrange(header_end), rng.randrange(94, 131), len(data) - rng.randrange(1, 14)])
        value = rng.choice([rng.randbytes(1), bytes([data[offset] ^ 1 << rng.randrange(8)]), rng.choice(BINARY_VALUES)])
        data[offset : offset + len(value)] = value
    return rng.choice([data] * 8 + [data[: rng.randrange(len(data))], data + rng.randbytes(rng.randrange(99))])


def parse_file(path):
    """Read `path` as the commands do, and copy it."""
    if path.suffix == ".bin":
        metadata_line, _, node = path.read_bytes().partition(b"\n")
        try:
            metadata = json.loads(metadata_line)
        except ValueError as error:  # read_node takes parsed JSON
            raise InputError(str(error)) from error
        (node_path := path.with_name("r07.bin")).write_bytes(node)
        xyz, classes = read_node(node_path, metadata, (-np.inf, -np.inf, np.inf, np.inf))
        assert np.isfinite(xyz).all()
        assert xyz.shape == (len(classes), 3)
        return
    file = open_points(path)
    file.read_sample()
    chunks = list(file.iterate_chunks())
    assert all(np.isfinite(chunk.xyz).all() and chunk.xyz.shape == (len(chunk.classes), 3) for chunk in chunks)
    if path.suffix != ".csv":
        assert sum(len(chunk.xyz) for chunk in chunks) == file.point_count
    if path.suffix == ".las":
        assert len(read_las(path)) == file.point_count
    else:
        file.write_copy(io.BytesIO(), path.suffix, lambda _, classes: np.full_like(classes, 2), None)


@contextmanager
def limit_address_space():
    soft, hard = resource.getrlimit(resource.RLIMIT_AS)
    resource.setrlimit(resource.RLIMIT_AS, (psutil.Process().memory_info().vms + MEMORY_HEADROOM, hard))
    try:
        yield
    finally:
        resource.setrlimit(resource.RLIMIT_AS, (soft, hard))


def run_fuzzer(parser, directory, seeds):
    """Parse one mutated sample per seed, and return the counts of inputs and of those that gave points."""
    samples, input_count, accepted_count = SAMPLE_BUILDERS[parser](), 0, 0
    for suffix, content in samples:  # also compiles kernels and starts threads before the limit is set
        (path := directory / f"input{suffix}").write_bytes(content)
        parse_file(path)
    with limit_address_space():
        for seed in seeds:
            rng, start_time = random.Random(seed), time.process_time()
            path.write_bytes((mutate_las_header if parser == "las" else mutate_bytes)(rng.choice(samples)[1], rng))
            try:
                parse_file(path)
                accepted_count += 1
            except InputError as error:
                assert "Panic" not in type(error.__cause__).__name__, f"{seed=}"  # lazrs prints a panic on stderr
            except Exception as error:
                error.add_note(f"{seed=}, {path=}")
                raise
            assert time.process_time() - start_time < MAX_CPU_SECONDS_PER_INPUT, f"{seed=}"
            input_count += 1
    return input_count, accepted_count


@pytest.mark.parametrize("parser", SAMPLE_BUILDERS)
def test_parsers_return_points_or_raise_input_error_for_mutated_input(parser, tmp_path):
    input_count, accepted_count = run_fuzzer(parser, tmp_path, range(150))
    assert 0 < accepted_count < input_count


@pytest.mark.slow
@pytest.mark.parametrize("parser", SAMPLE_BUILDERS)
def test_parsers_pass_long_fuzzing_run(parser, tmp_path):
    duration, first_seed = float(os.getenv("OPENGF_FUZZ_SECONDS", "600")), int(os.getenv("OPENGF_FUZZ_SEED", "0"))
    wall_start, cpu_start = time.monotonic(), time.process_time()
    seeds = itertools.takewhile(lambda _: time.monotonic() - wall_start < duration, itertools.count(first_seed))
    input_count, accepted_count = run_fuzzer(parser, tmp_path, seeds)
    wall_seconds, cpu_seconds = time.monotonic() - wall_start, time.process_time() - cpu_start
    print(f"{parser}: {input_count=}, {accepted_count=}, {wall_seconds=:.0f}, {cpu_seconds=:.0f}")
