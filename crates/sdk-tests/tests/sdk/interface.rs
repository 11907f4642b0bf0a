//! What the headers declare and the libraries export.

use std::collections::BTreeSet;
use std::fs;

use crate::support::{Run, command, compiler, files, sdk, source, workshop};

const LANGUAGES: [&str; 3] = ["-x c -std=c11", "-x c++ -std=c++11", "-x c++ -std=c++17"];

fn checks(language: &str) -> std::process::Command {
    compiler("gcc", &format!("{language} -pedantic -fsyntax-only"))
}

#[test]
fn each_header_compiles_alone_and_twice() {
    let headers = "hccl/hccl_types.h hccl/hccl.h hccl/hccl_comm.h hccl/hccl_rs.h \
                   hccl/hccl_rank_graph.h hccl/hccl_res.h hccl/hcomm_primitives.h \
                   hccl/hccl_sym_win.h acl/acl_base.h acl/acl_rt.h acl/acl.h acl/acl_prof.h \
                   acl/acl_op.h acl/acl_op_compiler.h";
    let folder = tempfile::tempdir().unwrap();
    for (index, header) in headers.split_whitespace().enumerate() {
        let text = format!("#include <{header}>\n#include \"{header}\"\n");
        fs::write(folder.path().join(format!("{index}.c")), text).unwrap();
    }
    for language in LANGUAGES {
        checks(language).args(files(folder.path(), "c")).prints();
    }
}

#[test]
fn hccl_h_is_found_without_its_folder_s_name() {
    let file = workshop("bare.c");
    fs::write(&file, "#include <hccl.h>\nHcclComm c; aclrtStream s; aclrtDrvMemHandle h;\n")
        .unwrap();
    command("gcc", "-fsyntax-only -I").arg(sdk().join("include/hccl")).arg(file).prints();
}

#[test]
fn values_and_layouts_are_those_of_hccl() {
    for language in LANGUAGES {
        checks(language).args(["values.c", "layouts.c"]).current_dir(source("interface")).prints();
    }
}

#[test]
fn the_tester_s_own_names_and_idioms_compile() {
    checks("-std=c++11").arg(source("interface/tester_names.cpp")).prints();
}

#[test]
fn every_function_has_its_prototype_and_links_under_every_name() {
    for library in ["hccl", "hcomm", "ascendcl", "acl_rt", "msprofiler"] {
        let mut gxx = compiler("g++", "-std=c++11 -Wl,-z,now");
        let program = workshop(&format!("prototypes-{library}"));
        gxx.arg(source("interface/prototypes.cpp"))
            .args(["-l", library, "-o"])
            .arg(&program)
            .prints();
        command(program, "").prints();
    }
}

#[test]
fn nothing_else_is_exported() {
    let listed = fs::read_to_string(source("interface/functions.inc")).unwrap();
    let listed: BTreeSet<_> = (listed.lines())
        .filter_map(|line| line.strip_prefix("FUNCTION(")?.split(", ").nth(1))
        .collect();
    let mut nm = command("nm", "--dynamic --defined-only --format=just-symbols");
    let exported = nm.arg(sdk().join("lib64/libhccl.so")).prints();
    let exported: BTreeSet<_> = exported.lines().collect();
    let unmatched: Vec<_> = exported.symmetric_difference(&listed).collect();
    assert!(unmatched.is_empty(), "exported or listed, but not both: {unmatched:?}");
}

#[test]
fn libraries_opened_by_name_share_one_runtime() {
    let program = workshop("load");
    let mut gcc = compiler("gcc", "-std=c11");
    gcc.arg(source("interface/load.c")).args(["-ldl", "-o"]).arg(&program).prints();
    assert_eq!(command(program, "").prints(), "shared\n");
}
