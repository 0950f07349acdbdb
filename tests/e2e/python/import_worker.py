"""Workers for test_import.py: import_worker.py SCENARIO [ARGUMENT...]"""
import json
import os
import pathlib
import subprocess
import sys

import numpy as np
import tillite
from pytest import raises

IDS = np.arange(3000, dtype=np.uint64) * np.uint64(0x0123456789abcdef)


def save_file(path, **tensors):
    header, data = {}, b""
    for name, array in tensors.items():
        header[name] = dict(dtype=f"{array.dtype.kind.upper()}{8 * array.itemsize}", shape=array.shape,
                            data_offsets=[len(data), len(data) + array.nbytes])
        data += array.tobytes()
    text = json.dumps(header).encode()
    pathlib.Path(path).write_bytes(len(text).to_bytes(8, "little") + text + data)
    return path


def tables(job):
    normal = tillite.Normal()
    return [tillite.SparseTable(job, "adam", 5, optimizer=tillite.Adam(0.1), initializer=normal),
            tillite.SparseTable(job, "narrow", 3, optimizer=tillite.Adagrad(0.1, rowwise=True), storage="bfloat16",
                                expire_after=3, initializer=normal),
            tillite.DenseTable(job, "dense.weight", 70001, optimizer=tillite.AdamW(0.1), initializer=normal),
            tillite.DenseTable(job, "half", (4000, 9), dtype="float16", optimizer=tillite.Adagrad(0.1, rowwise=True))]


def train(job, steps, source=None):
    """The steps, with or without a break between them, must end with the same checkpoint."""
    opened = tables(job)
    for table in opened if source else []:
        table.import_file(source)
    for step in map(int, steps):
        random = np.random.default_rng(step)
        for table in opened:
            if isinstance(table, tillite.SparseTable):
                table.push(IDS, random.standard_normal((len(IDS), table.row_length)).astype(table.dtype))
            else:
                table.push(random.standard_normal(table.shape).astype(table.dtype))
    job.checkpoint()


def plain(job, folder):
    os.chdir(folder)
    weight = np.arange(12).reshape(4, 3) / 2
    table = tillite.SparseTable(job, "words", 3, optimizer=tillite.Adagrad(0.1))
    table.set([9], np.ones((1, 3), "float32"))
    for index, (tensor, name, dtype) in enumerate([("weight", None, "f8"), ("words.weight", None, "f2"),
                                                   ("encoder.words.weight", "encoder.words", "f4")]):
        table.import_file(save_file("good", **{tensor: (weight + index).astype(dtype)}), name)
        assert (table.pull(range(4)) == weight + index).all() and table.row_count() == 5

    whole = pathlib.Path("good").read_bytes()
    for data, words in [(b"", "too short"), (whole[:-1], "cut short"), (b"PK\3\4" + whole, "torch.save"),
                        (b"some words in a text file", "not a safetensors"), (whole[:9] + b"\0" + whole[10:], "JSON"),
                        (whole.replace(b"[4, 3]", b"[5, 3]"), "do not fit its size")]:
        pathlib.Path("bad").write_bytes(data)
        with raises(tillite.Error, match=words):
            table.import_file("bad", "encoder.words")
    ids = np.array([5, 6, 7, 8])
    for tensors, words in [({"wrods": weight}, 'no tensor called "words".*it has "wrods"'),
                           ({"words": weight.T}, "rows of 3.*rows of 4"), ({"words": weight.ravel()}, "two dimensions"),
                           ({"words": weight.astype("i4")}, "is int32"), ({"words": weight.astype("u1")}, "type U8"),
                           ({"words/values": weight, "words/ids": ids[:3]}, "3 ids for 4 rows"),
                           ({"words/values": weight, "words/ids": ids // 2}, "id 3 twice"),
                           ({"words/values": weight, "words/ids": ids, "words/sum": weight[:, 0]}, "only the values")]:
        with raises(tillite.Error, match=words):
            table.import_file(save_file("bad", **tensors))
    with raises(tillite.Error, match="No such file"):
        table.import_file("absent")
    assert table.row_count() == 5
    table.import_file("bad", values_only=True)
    assert (table.pull(ids) == weight).all()

    command = ["tillite", "checkpoint", "import", "good", "made", "--table", "words=encoder.words", "--option"]
    assert b"sets no table option" in subprocess.run([*command, "rlue=adagrad"], capture_output=True).stderr
    assert b"words: sparse float32, adagrad" in subprocess.check_output([*command, "rule=adagrad"])
    assert b"already has a checkpoint" in subprocess.run([*command, "rule=adagrad"], capture_output=True).stderr
    assert (tillite.read_checkpoint("made")["words"].values == weight + 2).all()


def change_a_little(job, run):
    folder = pathlib.Path(os.environ["TILLITE_CHECKPOINT_DIR"])
    ids = np.arange(20000)
    table = tillite.SparseTable(job, "rows", 16, optimizer=tillite.Adagrad(0.1))

    def save(parent):
        job.checkpoint()
        newest = max(folder.glob("checkpoint-*[0-9]"))
        manifest = json.loads((newest / "manifest.json").read_text())
        assert (manifest["version"], manifest.get("parent", {}).get("number")) == (2 if parent else 1, parent)
        saved = tillite.read_checkpoint(folder)
        assert (saved["rows"].ids == table.ids()).all() and (saved["rows"].values == table.pull(table.ids())).all()
        return saved, sum(each.stat().st_size for each in newest.iterdir())

    def push(some):
        table.push(some, np.ones((len(some), 16), "float32"))

    if run == "first":
        push(ids)
        others = [tillite.SparseTable(job, name, 2) for name in ("dropped", "replaced")]
        for other in others:
            other.pull([1, 2])
        _, full_bytes = save(None)
        push(ids[::50])
        assert save(1)[1] < 0.05 * full_bytes
        table.delete(ids[:100])
        for other in others:
            other.drop()
        tillite.SparseTable(job, "replaced", 2).pull([3])
        saved, _ = save(2)
        assert "dropped" not in saved and saved["replaced"].ids.tolist() == [3]
        return
    assert table.row_count() == 19900 and (table.pull([100, 101])[:, 0] < [-0.15, -0.05]).all()
    push(ids[:7])
    save(3)
    push(ids[1::50])
    folder.rename(folder.with_name("away"))
    folder.touch()
    with raises(tillite.Error, match="given up"):
        job.checkpoint()
    folder.unlink()
    folder.with_name("away").rename(folder)
    save(4)


with tillite.Job() as this_job:
    globals()[sys.argv[1]](this_job, *sys.argv[2:])
