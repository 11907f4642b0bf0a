"""Each module of a crate imports only those before it in docs/architecture.md."""

import re

import pytest

from ranks import ROOT


def documented_order(crate):
    page = (ROOT / "docs/architecture.md").read_text()
    table = page.split(f"| Module of `{crate}` |")[1].split("\n\n")[0]
    return re.findall(r"`(\w+)`", " ".join(re.findall(r"^\|(.*?)\|", table, re.M)))


def code_of(text):
    """Without comments, and without the tests that follow, which may use anything."""
    text = re.split(r"^#\[test\]|^#\[cfg\(test\)\]\nmod \w+ \{", text, flags=re.M)[0]
    return re.sub(r"//.*", "", text)


def names_from_root(code, depth):
    """The first name of each path from the crate's root, in a file `depth` modules below it."""
    for path in re.finditer(rf"\bcrate::|(?<!::)\b(?:super::){{{depth}}}(?!super|\*)", code):
        rest = code[path.end() :]
        if rest.startswith("{"):
            rest = rest[1 : rest.index(";")]
            while inner := re.search(r"\{[^{}]*\}", rest):
                rest = rest.replace(inner[0], "")
            yield from re.findall(r"(?:^|,)\s*(\w+)", rest)
        else:
            yield re.match(r"\w*", rest)[0]


def imports(source, modules):
    """Each module, with another that it uses."""
    homes = {module: module for module in modules}
    for module, names in re.findall(
        r"^pub use (\w+)::(.*?);", (source / "lib.rs").read_text(), re.M | re.S
    ):
        homes |= dict.fromkeys(re.findall(r"\w+", names), module)
    for file in source.rglob("*.rs"):
        parts = [part for part in file.relative_to(source).with_suffix("").parts if part != "mod"]
        if not {"lib", "tests", "fuzz", "golden", "simulation"}.intersection(parts):
            for name in names_from_root(code_of(file.read_text()), len(parts)):
                if homes[name] in modules:
                    yield parts[0], homes[name]


@pytest.mark.parametrize("crate", ["hcomm", "hccl"])
def test_modules_import_one_way(crate):
    source, order = ROOT / "crates" / crate / "src", documented_order(crate)
    assert sorted(order) == sorted({it.stem for it in source.iterdir()} - {"lib"})
    upward = {(a, b) for a, b in imports(source, order) if order.index(a) < order.index(b)}
    assert not upward, __doc__


def test_every_way_of_importing_is_seen():
    code = """
        use crate::{a::{b, c::{d}}, E, f::G};
        use super::super::h; use super::near;
        fn f() -> crate::i::J {} // crate::remark
    """
    assert list(names_from_root(code_of(code), 2)) == ["a", "E", "f", "h", "i"]


def test_only_sys_calls_linux():
    """The names of error numbers, such as `libc::ENOSYS`, call nothing."""
    source = ROOT / "crates/hcomm/src"
    linux = re.compile(r'\b(libc::(?!E[A-Z]+\b)|(rustix|socket2|mio|if_addrs)::)|"/(proc|sys)\b')
    for file in source.rglob("*.rs"):
        if not {"sys", "tests"}.intersection(file.relative_to(source).with_suffix("").parts):
            assert not linux.search(code_of(file.read_text())), file
