"""The package as a user gets it: built by pip from a git URL, and used outside the checkout."""

import os
import shutil
import sys
import sysconfig
import zipfile
from functools import partial
from pathlib import Path

import pytest

import ranks
from ranks import LONG_DEADLINE, ROOT

output_of = partial(ranks.output_of, deadline=LONG_DEADLINE)

JOB = """
import torch, torch.distributed as dist
dist.init_process_group("hccl", store=dist.HashStore(), rank=0, world_size=1)
dist.all_gather_single(out := torch.zeros(1), torch.ones(1))
import hccl
print(out.item(), hccl.__file__)
"""


def commit_copy(repository):
    """The checkout may have changes, or not be a repository."""
    shutil.copytree(ROOT, repository, ignore=shutil.ignore_patterns(".git", "target", "*.so"))
    git = ["git", "-C", repository, "-c", "user.name=test", "-c", "user.email=test@example.com"]
    for words in (["init"], ["add", "."], ["commit", "--no-gpg-sign", "--no-verify", "-m", "Copy"]):
        output_of(*git, *words)


@pytest.mark.compiles
def test_it_installs_from_a_git_url_and_works_elsewhere(tmp_path):
    commit_copy(tmp_path / "repository")
    quick_build = os.environ | {
        "CARGO_TARGET_DIR": str(ROOT / "target/wheel"),
        "CARGO_INCREMENTAL": "0",
        "CARGO_PROFILE_DEV_OPT_LEVEL": "0",
        "CARGO_PROFILE_DEV_DEBUG": "0",
        "HOST_CFLAGS": "-O0",
        "MATURIN_PEP517_ARGS": "--profile dev",
    }
    pip, url = [sys.executable, "-m", "pip"], f"git+file://{tmp_path}/repository"
    offline = ["--no-index", "--no-deps", "--no-cache-dir", "--no-build-isolation"]
    output_of(*pip, "wheel", *offline, url, cwd=tmp_path, env=quick_build)
    (wheel,) = tmp_path.glob("hccl_rs-*-cp311-abi3-*.whl")
    files = zipfile.ZipFile(wheel).namelist()
    assert {"hccl/py.typed", "hccl/_native.pyi", "npu_bridge/npu_init.py"} <= set(files)
    assert "_hccl_autoload/__init__.py" in files
    assert {"npu_device/py.typed", "npu_device/train/optimizer.py"} <= set(files)
    assert "hccl_rs_jax.pth" in files
    assert not [file for file in files if "tests/" in file]

    home = tmp_path / "home"
    output_of(sys.executable, "-m", "venv", "--without-pip", home)
    output_of(*pip, "--python", home / "bin/python", "install", *offline, wheel)
    assert "success" in output_of(home / "bin/hccl", "test", "--ranks=2", "-e", "64K", cwd=home)

    is_ready = [home / "bin/python", "-c", "import sys; print('hccl.jax' in sys.modules)"]
    assert output_of(*is_ready, cwd=home) == "False\n"
    assert output_of(home / "bin/hccl", "run", "-n1", "--jax", *is_ready, cwd=home) == "True\n"

    # Lend it PyTorch. What it has itself comes first.
    packages = Path(sysconfig.get_path("platlib", vars={"platbase": home}))
    (packages / "lent.pth").write_text(sysconfig.get_path("platlib"))
    assert f"1.0 {packages}/hccl/__init__.py" in output_of(home / "bin/python", "-c", JOB, cwd=home)
