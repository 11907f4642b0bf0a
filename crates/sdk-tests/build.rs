//! Makes a Rust test of each `TEST(name)` in `c/scenarios`, so that none can be forgotten.

use std::path::PathBuf;
use std::{env, fs, io};

fn main() -> io::Result<()> {
    println!("cargo::rerun-if-changed=c/scenarios");
    let mut modules = String::new();
    for file in fs::read_dir("c/scenarios")? {
        let path = file?.path();
        let source = fs::read_to_string(&path)?;
        let named = |prefix| {
            source
                .lines()
                .filter_map(move |line| Some(line.strip_prefix(prefix)?.split_once(')')?.0))
        };
        let test = |name, suffix| {
            format!("#[test] fn {name}{suffix}() {{ super::passes{suffix}({name:?}) }}\n")
        };
        let spread = || named("TEST_ON_SERVERS_TOO(");
        let tests: String = (named("TEST(").chain(spread()).map(|name| test(name, "")))
            .chain(spread().chain(named("TEST_ON_SERVERS(")).map(|name| test(name, "_on_servers")))
            .collect();
        let module = path.file_stem().unwrap_or_default().display();
        modules += &format!("mod {module} {{\n{tests}}}\n");
    }
    let folder = PathBuf::from(env::var_os("OUT_DIR").unwrap_or_default());
    fs::write(folder.join("scenarios.rs"), modules)
}
