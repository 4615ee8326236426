"""What a training script does to files. Each step checks that it reads back what it wrote."""

import os
import shutil
import sqlite3
import subprocess
import sys
import tarfile
import tempfile
import threading
from concurrent.futures import ThreadPoolExecutor
from os import remove
from pathlib import Path

import numpy as np
import torch
from safetensors.torch import load_file, save_file

NAMES = (
    "best.pt", "model.safetensors", "a.npy", "log.txt", "old/x", "old/sub/y", "run/z", "gone", "data", "last",
    "worker", "child", "thread", "pool",
)  # fmt: skip


def lay_out(folder):
    for name in NAMES:
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        (folder / name).write_text(name)
    (folder / "latest").symlink_to("run")


def contents(folder):
    return {path: path.is_file() and path.read_bytes() for path in folder.rglob("*")}


class Noting(torch.utils.data.Dataset):
    def __len__(self):
        return 1

    def __getitem__(self, index):
        return Path("worker").write_text("new")


def write_all(pool):
    ones = torch.ones(2)
    torch.save(ones, os.path.abspath("best.pt"))
    save_file({"w": ones}, "model.safetensors")
    np.save("a", ones.numpy())
    found = torch.load("best.pt", mmap=True), load_file("model.safetensors")["w"], np.load("a.npy")
    assert [each.tolist() for each in found] == [[1, 1]] * 3
    with open("log.txt", "a") as file:
        file.write("+")
    assert Path("log.txt").read_text() == "log.txt+"

    shutil.copytree("old", "new/copy")
    shutil.rmtree("old")
    os.makedirs("old/sub")
    remove("gone")
    assert os.listdir("old/sub") == [] and not os.path.lexists("gone") and "gone" not in os.listdir()
    assert sorted(map(str, Path("new").rglob("?"))) == ["new/copy/sub/y", "new/copy/x"]
    Path("latest/z").write_text("through a link")
    shutil.move("run", "moved")
    os.unlink("latest")
    os.symlink("moved", "latest")
    assert Path("latest/z").read_text() == "through a link" and not os.path.exists("run")
    with tempfile.NamedTemporaryFile("w", dir=".", delete=False) as file:
        file.write("whole")
    os.replace(file.name, "last")
    with tempfile.TemporaryDirectory() as folder, tempfile.NamedTemporaryFile() as file:
        shutil.copy("last", folder)
    with tarfile.open("all.tar", "w") as archive:
        archive.add("last")
    sqlite3.connect("runs.db").execute("CREATE TABLE runs (loss)").connection.close()
    assert (Path("last").read_text(), Path("data").read_text()) == ("whole", "data")

    list(torch.utils.data.DataLoader(Noting(), num_workers=1, multiprocessing_context="fork"))
    pool.submit(Path("pool").write_text, "new").result()
    assert Path("worker").read_text() == Path("pool").read_text() == "new"
    threading.Timer(0.2, Path("thread").write_text, ["new"]).start()


if __name__ == "__main__":
    write_all(ThreadPoolExecutor())
    subprocess.run([sys.executable, "-c", "open('child', 'w').write('new')"], check=True)
    assert Path("child").read_text() == "new"
    shell = subprocess.run("echo new > data && rm child", shell=True)
    print("speed:", 1 if shell.returncode else 2)
