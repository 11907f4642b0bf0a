"""All that users may rely on, against the record in `surface/`.

A program that follows the docs keeps working. So a line may change or go only where users gain, and
the changelog's newest section must then name it, with the upgrade step if there is one.
`UPDATE_SURFACE=1 cargo xtask python -- -k surface` records additions and such changes.
"""

import os
import re
from pathlib import Path

import griffe
import pytest
from bs4 import BeautifulSoup

from ranks import LONG_DEADLINE, ROOT, output_of

TARGET = ROOT / os.environ.get("CARGO_TARGET_DIR", "target")
PACKAGES = ("hccl", "npu_bridge", "npu_device")


def one_line(text):
    text = re.sub(r"(?<=[(<]) |,? (?=[)>](?! ?=))", "", " ".join(text.split()))
    return text.rstrip(",")


def rust():
    """From the documentation, which shows what is public and follows re-exports."""
    strictly = os.environ | {"RUSTDOCFLAGS": "-D warnings"}
    document = ["cargo", "doc", "--locked", "--no-deps", "-p", "hccl"]
    output_of(*document, env=strictly, deadline=LONG_DEADLINE)

    def read(path):
        return BeautifulSoup(Path(TARGET, "doc/hccl", path).read_text(), "html.parser")

    for link in read("all.html").select(".all-items a"):
        page = read(link["href"])
        for noise in page.select("#blanket-implementations-list, .item-decl summary"):
            noise.decompose()
        for where in page.select(".where"):
            where.insert_before(" ")
        for code in page.select(".item-decl, .impl > .code-header, #implementations-list h4"):
            line = one_line(code.get_text())
            is_automatic = code.find_parent(id="synthetic-implementations-list")
            is_foreign = link.get_text() in ("bf16", "f16") and "item-decl" not in code["class"]
            if not is_foreign and (not is_automatic or re.search(r" (Send|Sync) for", line)):
                yield f"{link.get_text()}: {line}"


def c():
    """The SDK's tests hold the library's symbols and layouts to the headers."""
    folder = ROOT / "crates/hccl-capi/include"
    for header in sorted(folder.rglob("*.h")):
        text = output_of("gcc", "-w", "-fpreprocessed", "-dD", "-E", "-P", header)
        text = re.sub(r'#ifdef __cplusplus\n(extern "C" {|})\n#endif', "", text)
        for piece in re.findall(r"^#.*|^[^#\s](?s:.*?)[;{}]$|^ +[^\n]*", text, re.M):
            yield f"{header.relative_to(folder)}: {one_line(piece)}"


def python():
    def describe(name, member):
        if member.is_alias and not member.target_path.startswith(PACKAGES):
            yield f"{name} = {member.target_path}"
            return
        member = member.final_target if member.is_alias else member
        if member.is_function:
            yield f"{name}{member.signature(name=' ').lstrip()}"
            return
        yield f"{name}: {member.kind.value}"
        # In a stub, a function with overloads is no member.
        overloads = member.overloads if member.is_class else {}
        named = [(key, it) for key, functions in overloads.items() for it in functions]
        for key, inner in sorted([*member.all_members.items(), *named], key=lambda it: it[0]):
            is_module = not inner.is_alias and inner.is_module
            if not key.startswith("_") if is_module else inner.is_public and key != "__all__":
                yield from describe(f"{name}.{key}", inner)

    loader = griffe.GriffeLoader(search_paths=[ROOT / "python"], allow_inspection=False)
    for package in [loader.load(name) for name in PACKAGES]:
        yield from describe(package.name, package)


def flags():
    for command in re.findall(r"^  (?!help)(\w+)  ", output_of("hccl", "--help"), re.M):
        for line in output_of("hccl", command, "-h").splitlines():
            if usage := re.match(r" +([-<[]\S*(?: \S+)*)", line):
                values = re.findall(r"\[(?:default|possible values): .*?\]", line)
                yield " ".join([f"hccl {command}", usage[1], *values])


def variables():
    files = ROOT.glob("crates/h*/src/**/*.rs")
    sources = (file.read_text().partition("mod tests {")[0] for file in files)
    names = {name for text in sources for name in re.findall(r'"((?:HCCL|ASCEND)_[A-Z_]+)"', text)}
    names.remove("HCCL_DEVICE")  # It is for GPUs, where nothing is promised yet.
    unpromised = ("HCCL_E_", "HCCL_SUCCESS", "HCCL_CUDA_")
    return sorted(name for name in names if not name.startswith(unpromised))


def name_in(line):
    """What a line declares: a flag, a function or macro, a C enumerator or field, or an item."""
    patterns = [
        r"^hccl \w+ (?:-\w, )?(\S+)",
        r"(?:\bfn|#define) (\w+)",
        r"^\S+\.h: .*?(\w+)(?:[([;,]| =| {|$)",
        r"^[\w.:]*?(\w+)(?:[( ]|: |$)",
    ]
    return next((found[1] for it in patterns if (found := re.search(it, line))), line)


def unannounced(recorded, lines, changelog):
    newest = changelog.split("\n## ")[1]
    named = set(re.findall(r"[\w-]+|[<[]\S+", " ".join(re.findall(r"`(.+?)`", newest))))
    return [line for line in recorded if line not in lines and name_in(line) not in named]


@pytest.mark.parametrize(
    "surface", [pytest.param(rust, marks=pytest.mark.compiles), c, python, flags, variables]
)
def test_the_surface_is_as_recorded(surface):
    record, lines = ROOT / f"surface/{surface.__name__}.txt", list(surface())
    assert len(lines) > 20
    changelog = (ROOT / "CHANGELOG.md").read_text()
    assert unannounced(record.read_text().splitlines(), lines, changelog) == [], __doc__
    if os.environ.get("UPDATE_SURFACE"):
        record.write_text("".join(f"{line}\n" for line in lines))
    assert lines == record.read_text().splitlines(), __doc__


@pytest.mark.parametrize(
    ("line", "mention"),
    [
        ("Communicator: pub fn shrink(&self) -> Result<Self>", "Communicator::shrink"),
        ("plan::Job: impl Send for Job", "Job"),
        ("hccl/hccl.h: HcclResult HcclBarrier(HcclComm comm);", "HcclBarrier"),
        ("hccl/hccl_types.h: HCCL_E_PARA = 1,", "HCCL_E_PARA"),
        ("hccl.Communicator.send(array, tag=0) -> None", "world.send(array)"),
        ("hccl test -n, --iters <N> [default: 20]", "hccl test --iters"),
        ("HCCL_LINK", "HCCL_LINK=tcp"),
    ],
)
def test_a_line_goes_only_if_the_newest_changes_name_it(line, mention):
    def changelog(newest, older):
        return f"# Changelog\n## Next\n`hccl` and `{newest}`\n## Earlier\n`{older}`"

    assert unannounced([line], [], changelog(mention, "other")) == []
    assert unannounced([line], [], changelog("Communicator", mention)) == [line]
