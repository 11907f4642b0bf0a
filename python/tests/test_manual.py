"""The manual's examples in Python and for the shell. Cargo's tests run those in Rust and C."""

import os
import re
import subprocess
import sys

import pytest

from ranks import ROOT, output_of

PAGES = {page.stem: page for page in [ROOT / "README.md", *ROOT.glob("docs/*.md")]}


def examples(page, language):
    return re.findall(rf"^```{language}\n(.*?)^```", PAGES[page].read_text(), re.M | re.S)


def run_ranks_of(script):
    return output_of("hccl", "run", "-n", "2", sys.executable, "-c", script)


@pytest.mark.parametrize(
    ("language", "pages"),
    [
        ("rust", "README custom-operators graphs"),
        ("c", "compatibility custom-operators graphs"),
        ("python", "README graphs jax python pytorch settings tensorflow"),
    ],
)
def test_no_page_has_examples_that_the_tests_do_not_know(language, pages):
    assert sorted(page for page in PAGES if examples(page, language)) == pages.split()


def test_arrays_and_graphs():
    first, new_arrays, objects, recovering = examples("python", "python")
    (graph,) = examples("graphs", "python")
    (readme,) = examples("README", "python")
    run_ranks_of(f"""{readme}
assert (gradients == 2).all()
{first}
world, gradients = hccl.Communicator.from_env(), numpy.ones((3, 4), "float32")
{graph}
assert (gradients == 2).all()
{new_arrays}
assert (table.shape, total.min(), offset) == ((4, 3), 1, 2 * world.rank)
{objects}
assert (settings["rate"], names) == (0.1, ["rank 0", "rank 1"])
if world.rank == 1:
    raise SystemExit
{recovering}
assert world.size == 1
""")


def test_logging():
    (example,) = examples("settings", "python")
    script = f"{example}\nimport hccl\nhccl.Communicator(hccl.root_info(), 0, 1).close()"
    verbose = os.environ | {"ASCEND_GLOBAL_LOG_LEVEL": "1"}
    assert "INFO:hccl:rank 0 of 1: opened" in output_of(sys.executable, "-c", script, env=verbose)


def test_pytorch():
    end = "assert torch.distributed.get_backend() == 'hccl'\n"
    end += "torch.distributed.destroy_process_group()\n"
    start = """import accelerate, torch
from torch.nn.parallel import DistributedDataParallel
STEPS, net, catch_up = 2, torch.nn.Linear(1, 1), int
train = lambda model, step: model(torch.ones(1)).backward()
"""
    # pytorch/test_membership.py runs the one that needs a lost rank.
    starts = [it for it in examples("pytorch", "python") if not it.startswith("def recover")]
    script = start + end.join([*starts, ""])
    alone = {"RANK": "0", "WORLD_SIZE": "1", "MASTER_ADDR": "127.0.0.1", "MASTER_PORT": "0"}
    output_of(sys.executable, "-c", script, env=os.environ | alone)


def test_tensorflow():
    (example,) = examples("tensorflow", "python")
    start = "import os, tensorflow\ngradient = tensorflow.constant(float(os.environ['RANK']))"
    run_ranks_of(f"{start}\n{example}\nassert average == 0.5")


def test_jax():
    (example,) = examples("jax", "python")
    assert "process 0 of 1" in output_of(sys.executable, "-c", example)


def test_a_plan_is_as_shown():
    (example,) = examples("algorithms", "console")
    command, shown = example.removeprefix("$ ").split("\n", 1)
    assert output_of(*command.split()) == shown


@pytest.mark.parametrize("index", [0, 1])
def test_the_algorithm_variable(index):
    setting = examples("algorithms", "sh")[0].splitlines()[index].split("#")[0]
    assert "success" in output_of("sh", "-c", f"{setting} hccl test all-gather -e 1K")


def test_starting_from_a_rank_table(tmp_path):
    (table,), (commands,) = examples("rank-tables", "json"), examples("rank-tables", "sh")
    # Jobs with equal tables are one job.
    (tmp_path / "ranks.json").write_text(table.replace("here", f"here-{os.getpid()}"))
    assert "success" in output_of("sh", "-c", commands.replace("test", "test -e 1K"), cwd=tmp_path)

    (tmp_path / "ranks.json").write_text(table.replace('"rank_id": "1"', '"rank_id": "0"'))
    assert examples("rank-tables", "text")[0] in output_of("sh", "-c", commands, cwd=tmp_path)


def test_every_flag_in_a_command_exists():
    """The other commands need a cluster, or build for minutes."""
    shell = "".join(it for page in PAGES for it in examples(page, "(?:sh|console)"))
    commands = re.findall(r"\b(hccl|cargo xtask) ([a-z][\w-]+)([^#&\n]*)", shell)
    assert len(commands) > 20
    for program, command, rest in commands:
        asking = [*program.split(), "help", command]
        if command == "bench":
            asking = [sys.executable, "-m", "bench", "--help"]
        usage = subprocess.run(asking, capture_output=True, check=True, text=True, cwd=ROOT).stdout
        for flag in re.findall(r" (--?[a-z][\w-]*)", rest.split(" -- ")[0]):
            assert re.search(rf" {flag}\b", usage), f"{program} {command} has no {flag}"


def test_every_link_leads_somewhere():
    for page in PAGES.values():
        for path, anchor in re.findall(r"\]\((?!http)([^)#]*)#?([^)]*)\)", page.read_text()):
            target = page.parent / path if path else page
            assert target.exists(), f"{page.name} links to {path}"
            if anchor:
                headings = re.findall(r"^#+ (.*)", target.read_text().lower(), re.M)
                anchors = [re.sub(r"[^\w -]", "", it).replace(" ", "-") for it in headings]
                assert anchor in anchors, f"{page.name} links to {path}#{anchor}"
