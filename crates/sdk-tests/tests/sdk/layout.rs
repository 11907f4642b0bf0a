//! The files, folders and variables that build scripts look for.

use std::env::consts::ARCH;
use std::fs;

use crate::support::{Run, command, lacks, sdk};

#[test]
fn the_architecture_s_folder_has_the_headers_and_libraries() {
    let platform = sdk().join(format!("{ARCH}-linux"));
    for path in ["include/hccl/hccl.h", "include/acl/acl.h", "lib64/libascendcl.so"] {
        let found = platform.join(path).canonicalize().unwrap();
        assert_eq!(found, sdk().join(path).canonicalize().unwrap());
    }
}

#[test]
fn the_licence_comes_along() {
    assert!(fs::read_to_string(sdk().join("LICENSE")).unwrap().contains("Apache License"));
}

#[test]
fn set_env_finds_the_sdk_from_any_shell_and_folder() {
    let script = r#"set -eu; unset LD_LIBRARY_PATH; cd "$1"; . ../set_env.sh; cd /
        printenv ASCEND_HOME_PATH ASCEND_TOOLKIT_HOME ASCEND_HOME LD_LIBRARY_PATH
        command -v hccl"#;
    let home = sdk().display();
    for shell in ["bash", "sh"] {
        let printed = command(shell, "-c").args([script, shell]).arg(sdk().join("bin")).prints();
        assert_eq!(printed, format!("{home}\n{home}\n{home}\n{home}/lib64\n{home}/bin/hccl\n"));
    }
}

#[test]
fn pkg_config_knows_the_version() {
    if lacks("pkg-config --version") {
        return;
    }
    let mut query = command("pkg-config", "--modversion hccl");
    let version = query.env("PKG_CONFIG_PATH", sdk().join("lib64/pkgconfig")).prints();
    assert_eq!(version.trim(), env!("CARGO_PKG_VERSION"));
}
